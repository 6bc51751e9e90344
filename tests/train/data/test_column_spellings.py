"""A column as spreadsheets save it gives the clean column's values, or a message that names it."""

from datetime import date, timedelta

import numpy as np
import pandas
import pytest

from mmedge import MmedgeError
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.data.column_inference import infer_column_kind
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset
from mmedge.train.data.recipe_fitting import fit_tabular_recipe

ROW_COUNT = 120
RNG = np.random.default_rng(0)
AMOUNTS = RNG.integers(100, 900_000, ROW_COUNT) / 100
SECONDS = RNG.integers(200_000, size=ROW_COUNT).tolist()
DAY_NUMBERS = RNG.integers(45292, 45657, ROW_COUNT)
DAYS = [date(1899, 12, 30) + timedelta(int(number)) for number in DAY_NUMBERS]
TIMESTAMPS = (DAY_NUMBERS - 25569) * 86400
LABELS = RNG.integers(2, size=ROW_COUNT)


def read_frame(frame, **roles):
    return read_dataset(TableReader(frame), ColumnRoles("y", **roles), seed=0)


def read_column(name, cells, **roles):
    dataset = read_frame(pandas.DataFrame({name: cells, "y": LABELS}), **roles)
    return dataset.columns[0].kind, list(dataset.rows.columns[name])


def replace_every(step, cells, replacement):
    return [replacement if i % step == 0 else cell for i, cell in enumerate(cells)]


@pytest.mark.parametrize(
    ("name", "cells", "kind", "expected"),
    [
        (
            "a",
            replace_every(3, map(str, AMOUNTS), "#DIV/0!"),
            "number",
            replace_every(3, AMOUNTS, np.nan),
        ),
        ("a", [f"{amount}kg" for amount in AMOUNTS], "number", AMOUNTS),
        ("a", [f"₹{amount:,}" for amount in AMOUNTS], "number", AMOUNTS),
        ("a", [f"{amount} zł".replace(".", ",") for amount in AMOUNTS], "number", AMOUNTS),
        *(
            ("a", [pattern.format(amount) for amount in AMOUNTS], "number", AMOUNTS)
            for pattern in ("AED {:,}", "USD{}", "RM{}", "R {}", "{}m2", "{} sq. ft.", '{}"')
        ),
        ("a", [f"{amount}-" for amount in AMOUNTS], "number", -AMOUNTS),
        ("a", [f"{amount}{'%' * int(amount > 900)}" for amount in AMOUNTS], "number", AMOUNTS),
        (
            "a",
            [f"{i // 60}h {i % 60}m".removeprefix("0h ") for i in range(120)],
            "number",
            range(0, 7200, 60),
        ),
        ("a", ["12:05 AM", "12:05 PM", "1:30:01 p.m."] * 40, "number", [300, 43500, 48601] * 40),
        ("a", [f"{day:%d%m%Y}" for day in DAYS], "date", TIMESTAMPS),
        ("a", [int(f"{day:%m%d%Y}") for day in DAYS], "date", TIMESTAMPS),
        ("a", [f"{day.year}年{day.month}月{day.day}日" for day in DAYS], "date", TIMESTAMPS),
        ("a", pandas.to_timedelta(SECONDS, "s"), "number", SECONDS),
        ("a", [str(timedelta(seconds=seconds)) for seconds in SECONDS], "number", SECONDS),
        ("a", [f"{day:%Y%m%d}" for day in DAYS], "date", TIMESTAMPS),
        ("a", [int(f"{day:%Y%m%d}") for day in DAYS], "date", TIMESTAMPS),
        ("shipped", DAY_NUMBERS, "date", TIMESTAMPS),
        ("OrderDate", DAY_NUMBERS.astype(str), "date", TIMESTAMPS),
        ("created_at", TIMESTAMPS * 1000, "date", TIMESTAMPS),
        ("salary", DAY_NUMBERS, "number", DAY_NUMBERS),
        ("a", ["Y", "no", "1", "TRUE"] * 30, "category", ["true", "false", "true", "true"] * 30),
        *(
            ("a", cells, "category", cells)
            for cells in (
                ["f", "n", "t"] * 40,
                replace_every(15, ["0", "1", "2"] * 40, "3+"),
                replace_every(99, ["64gb", "128gb"] * 60, "1tb"),
                ["2d", "3d"] * 60,
            )
        ),
        ("a", ["N", "S", "T", "Y"] * 30, "category", ["n", "s", "t", "y"] * 30),
    ],
)
def test_a_spelled_column_equals_the_clean_one(name, cells, kind, expected):
    np.testing.assert_equal(read_column(name, cells), (kind, list(expected)))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (DAY_NUMBERS, "--number 'a' or --date 'a'"),
        (replace_every(3, [f"{amount}kg" for amount in AMOUNTS], "800 g"), "'800 g'.*'kg'"),
        (replace_every(3, [f"${amount}" for amount in AMOUNTS], "€5"), "'€5'"),
        (replace_every(4, map(str, AMOUNTS), "n.d."), "--category.*'n.d.' is not a number"),
        (replace_every(4, [f"{amount}k" for amount in AMOUNTS], "800"), "'800' and .*multiplier"),
        (replace_every(99, ["0", "1", "2"] * 40, "x"), "'x' is not a number"),
        (replace_every(3, [f"${amount}" for amount in AMOUNTS], "$5k"), "'.5k'"),
        (replace_every(4, map(str, DAYS), "pending"), "'pending' is not a date"),
    ],
)
def test_an_ambiguous_column_stops_training(cells, message):
    with pytest.raises(MmedgeError, match=f"(?s){message}"):
        read_column("a", cells)


@pytest.mark.parametrize("kind", ["number", "date"])
def test_a_given_kind_settles_serial_numbers(kind):
    expected = {"number": DAY_NUMBERS, "date": TIMESTAMPS}[kind]
    assert read_column("a", DAY_NUMBERS, kinds=[("a", kind)]) == (kind, list(expected))


@pytest.mark.parametrize(
    ("last_row", "is_total"),
    [
        ({"shop": "Total", "a": 1, "y": 7}, True),
        ({"a": "Grand total:"}, True),
        ({"a": AMOUNTS.sum().round(), "y": LABELS.sum()}, True),
        ({"shop": "All shops", "a": AMOUNTS.sum(), "b": sum(SECONDS), "y": 1}, True),
        ({"shop": "Total", "region": "east", "a": 1, "b": 2, "y": 1}, False),
        ({"a": 10 * AMOUNTS.max(), "y": 1}, False),
        ({"shop": "Total sales", "a": AMOUNTS.sum(), "y": 1}, True),
        ({"shop": "Mean", "a": AMOUNTS.mean().round(2), "b": np.mean(SECONDS), "y": 1}, True),
        ({"shop": "Average", "a": 1, "b": 2, "y": 1}, False),
    ],
)
def test_a_totals_row_is_excluded(last_row, is_total):
    frame = pandas.DataFrame(
        {"shop": ["x", "z"] * 60, "region": "east", "a": AMOUNTS, "b": SECONDS}
    )
    frame = pandas.concat([frame.assign(y=LABELS), pandas.DataFrame([last_row])])
    assert read_frame(frame).rows.row_count == ROW_COUNT + (not is_total)
    columns = [ColumnSpec(name=name, kind="category") for name in ("shop", "region")]
    columns += [ColumnSpec(name=name, kind="number") for name in "aby"]
    _, evaluated_rows = next(iter_parsed_batches(TableReader(frame), columns, 200))
    assert evaluated_rows.row_count == ROW_COUNT + (not is_total)


@pytest.mark.parametrize(
    ("footer", "row_count"),
    [
        ([{"shop": "Average", "a": AMOUNTS.mean(), "y": 0.5}, {"shop": "Source: ERP"}], ROW_COUNT),
        ([{"shop": "x", "a": 1, "y": 1}], ROW_COUNT + 2),
    ],
)
def test_only_a_footer_may_follow_a_totals_row(footer, row_count):
    frame = pandas.DataFrame({"shop": ["x", "z"] * 60, "a": AMOUNTS, "y": LABELS})
    total = {"shop": "Total", "a": AMOUNTS.sum(), "y": 1}
    frame = pandas.concat([frame, pandas.DataFrame([total, *footer])])
    assert read_frame(frame).rows.row_count == row_count


def test_a_spreadsheet_error_is_no_category():
    dataset = read_frame(pandas.DataFrame({"a": ["x", "None", "#N/A"] * 40, "y": LABELS}))
    assert fit_tabular_recipe(dataset, dataset.columns).vocabularies[0].values == ["none", "x"]


def test_many_measurements_in_two_units_are_no_categories():
    cells = [f"{i % 150 / 10}{'lb' if i % 5 == 0 else 'kg'}" for i in range(4000)]
    assert infer_column_kind("a", cells, None).kind == "number"
