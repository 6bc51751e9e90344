"""A column parses to the same values through Arrow as cell by cell."""

from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pytest

from mmedge.runtime.row_warnings import WarningCause
from mmedge.runtime.tables.column_arrays import convert_arrow_array
from mmedge.runtime.tables.column_parsing import build_column_parser
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.date_parsing import is_date_like

NUMBER_CELLS = ["1", "-2.50", "3,5", "1,250", "1.250", "", "NA", "x", "1e3", " 7 ", "$4", "9" * 101]
NAIVE_CELLS = ["2024-03-25", "2024-03-25 10:30", "2024-03-25T10:30:00.25", ""]
ZONED_CELLS = ["2024-03-25T10:30:00Z", "2024-03-25T10:30:00+05:30", ""]
MARCH_25 = datetime(2024, 3, 25, tzinfo=UTC).timestamp()


def parse_cells(cells, kind, convention=None, name="a", **fields):
    return build_column_parser(ColumnSpec(name=name, kind=kind, **fields), convention, None)(cells)


@pytest.mark.parametrize(
    ("kind", "convention", "vocabulary"),
    [
        *(("number", mark, NUMBER_CELLS) for mark in (None, "point", "comma", "ambiguous")),
        ("number", None, ["1", "-2.50"]),
        ("number", None, [2**62, -1]),
        ("number", None, [True, False]),
        ("number", None, [timedelta(hours=26), timedelta(seconds=0.5)]),
        ("date", None, NAIVE_CELLS),
        ("date", None, ZONED_CELLS),
        ("date", "dmy", [*NAIVE_CELLS, *ZONED_CELLS, "01/02/2024", "2024-02-30", "#REF!"]),
        ("date", None, [date(1969, 3, 25), date(9999, 12, 31)]),
        ("date", None, [datetime(2024, 3, 25, 1, tzinfo=UTC)]),
        ("category", None, ["A", " a", "1.0", "", "é"]),
        ("category", None, [1.0, 2.5, float("nan")]),
    ],
)
def test_vectorized_parsing_equals_scalar_parsing(kind, convention, vocabulary):
    indices = np.random.default_rng(0).integers(len(vocabulary) + 1, size=200).tolist()
    cells = [[*vocabulary, None][index] for index in indices]
    column = convert_arrow_array(pa.array(cells * 2)[200:])
    actual = parse_cells(column, kind, convention, has_time_zone=False)
    expected = [parse_cells([cell], kind, convention, has_time_zone=False) for cell in cells]
    np.testing.assert_equal(list(actual.cells), [row.cells[0] for row in expected])
    assert actual.errors == {i: row.errors[0] for i, row in enumerate(expected) if row.errors}
    warned_rows = actual.warning[1].tolist() if actual.warning else []
    assert warned_rows == [i for i, row in enumerate(expected) if row.warning]


@pytest.mark.parametrize(
    ("cell", "fields", "expected"),
    [
        ("₹4,705.18", {}, 4705.18),
        ("Rs. 12,34,567", {"unit": "₹"}, 1234567),
        ("R$ -3,50", {}, -3.5),
        ("1'234.50 CHF", {}, 1234.5),
        ("$ (1,200.50)", {}, -1200.5),
        ("$ -", {}, 0),
        ("- €", {}, 0),
        ("$12/mo", {"unit": "$ /mo"}, 12),
        ("3 kg CO2", {"unit": "kgco²"}, 3),
        ("1:01.5", {"unit": "h:mm:ss"}, 61.5),
        ("-1:30:00", {"unit": "h:mm:ss"}, -5400),
        ("8.8kg", {"unit": "kg"}, 8.8),
        ("8.8 KG", {"name": "Weight (kg)"}, 8.8),
        ("3 days", {"unit": "day"}, 3),
        ("35%", {"ignores_percent_sign": True}, 35),
        ("Yes", {"is_boolean": True}, 1),
        ("1 day, 2:00:00", {"unit": "h:mm:ss"}, 93600),
        ("PT1H30M", {"unit": "h:mm:ss"}, 5400),
        (np.timedelta64(90, "m"), {"unit": "h:mm:ss"}, 5400),
        (time(1, 30), {"unit": "h:mm:ss"}, 5400),
    ],
)
def test_a_number_in_the_columns_unit_is_read(cell, fields, expected):
    assert list(parse_cells([cell], "number", "point", **fields).cells) == [expected]


@pytest.mark.parametrize(
    ("cell", "unit"),
    [("8 lb", "kg"), ("8 kg", None), ("€3", "$"), ("$3k", "$"), ("1:30", "h:mm:ss"), ("yes", None)],
)
def test_a_number_in_another_unit_is_an_error(cell, unit):
    assert repr(cell) in parse_cells([cell], "number", unit=unit).errors[0]


@pytest.mark.parametrize(
    "cell",
    [
        *("20240325", 20240325, 20240325.0, "20240325T000000", "45376", 45376.0, "2024.3.25"),
        *(
            MARCH_25,
            int(MARCH_25) * 1000,
            int(MARCH_25) * 10**9,
            np.datetime64("2024-03-25"),
            np.datetime64("2024-03-25", "ns"),
        ),
    ],
)
def test_date_spellings_are_equal(cell):
    assert list(parse_cells([cell], "date").cells) == [MARCH_25]


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-03-25 12:30 GMT+2", "Mon Mar 25 2024 05:30:00 GMT-0500 (Central Daylight Time)"),
        *("25/Mar/2024:11:30:00 +0100", "25MAR2024:10:30:00", "2024:03:25 10:30:00"),
        *("20240325 10:30:00", "20240325-103000", "2024_03_25_10-30-00", "25.03.2024 10.30"),
        *("2024. 3. 25. 10:30", "25. März 2024 10:30", "25 de marzo de 2024 10:30"),
    ],
)
def test_time_spellings_are_equal(cell):
    assert is_date_like(cell)
    assert list(parse_cells([cell], "date").cells) == [MARCH_25 + 10.5 * 3600]


@pytest.mark.parametrize("cell", ["2024", "2024-13-01", "20241301", "240325", "31/31/2024", True])
def test_an_incomplete_or_impossible_date_is_an_error(cell):
    assert parse_cells([cell], "date", "dmy").errors


@pytest.mark.parametrize(("cell", "order"), [("25-Mar-24", None), ("24-Mar-25", "ymd")])
def test_a_date_with_a_month_name_follows_the_order(cell, order):
    assert list(parse_cells([cell], "date", order).cells) == [MARCH_25]


def test_a_time_zone_that_differs_from_training_is_a_warning():
    cells = ["2024-03-25 10:00", "2024-03-25 10:00+02:00", ""]
    for has_time_zone, cause, rows in [
        (False, WarningCause.TIME_ZONE_ADDED, [1]),
        (True, WarningCause.TIME_ZONE_OMITTED, [0]),
    ]:
        warning = parse_cells(cells, "date", has_time_zone=has_time_zone).warning
        assert (warning[0], warning[1].tolist()) == (cause, rows)


@pytest.mark.parametrize("cell", ["#DIV/0!", "#VALUE!", " #N/A", "#WERT!", "Err:502"])
def test_a_spreadsheet_error_is_missing(cell):
    assert parse_cells([cell, "#WOW!", "NA"], "text").cells == ["", "#WOW!", "NA"]
    for kind in ("number", "date"):
        cells, errors, _ = parse_cells([cell], kind)
        assert np.isnan(cells[0]) and not errors


def test_boolean_spellings_are_one_category():
    cells = [True, "TRUE", "Yes", "y", 1, "1.0", False, "F", "no", 0, "maybe", None]
    expected = ["true"] * 6 + ["false"] * 4 + ["maybe", ""]
    assert parse_cells(cells, "category", is_boolean=True).cells == expected


@pytest.mark.parametrize("kind", ["text", "category"])
def test_a_cell_over_the_limit_is_its_rows_error(kind):
    assert "16,777,216" in parse_cells(["a", "a" * (1 + (1 << 24))], kind).errors[1]
