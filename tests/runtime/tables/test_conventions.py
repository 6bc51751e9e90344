"""An ambiguous number or date gets its true value or an error, whatever the other rows hold."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas
import pytest

from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import concat_row_batches
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader

NUMBERS = [ColumnSpec(name=name, kind="number", decimal="point") for name in ("weight", "price")]
DAY = [ColumnSpec(name="day", kind="date")]


@pytest.fixture(params=["file", "frame", "dicts"])
def parse(request, tmp_path):
    def parse_cells(cells, columns, **options):
        frame = pandas.DataFrame(cells)
        frame.to_csv(tmp_path / "t.csv", index=False)
        source = {"file": tmp_path / "t.csv", "frame": frame, "dicts": frame.to_dict("records")}
        table = TableReader(source[request.param], ReadOptions(**options))
        return concat_row_batches([batch for _, batch in iter_parsed_batches(table, columns, 100)])

    return parse_cells


def generate_days(count, seed=0):
    offsets = np.random.default_rng(seed).integers(365, size=count).tolist()
    return [date(2024, 1, 1) + timedelta(offset) for offset in offsets]


def find_wrong_rows(batch, days):
    expected = [datetime(*day.timetuple()[:3], tzinfo=UTC).timestamp() for day in days]
    return set(np.flatnonzero(batch.columns["day"] != expected).tolist()) - batch.errors.keys()


@pytest.mark.parametrize("row_count", [12, 300])
@pytest.mark.parametrize("odd_column", ["weight", "price"])
def test_one_odd_number_changes_no_other_row(parse, odd_column, row_count):
    cells = {"weight": ["17"] * row_count, "price": [f"1,{i:03}" for i in range(row_count)]}
    cells[odd_column][-1] = "2,5"
    batch = parse(cells, NUMBERS)
    assert (
        list(batch.errors) == [row_count - 1] and "--decimal point" in batch.errors[row_count - 1]
    )
    assert list(batch.columns["price"][:-1]) == [1000 + i for i in range(row_count - 1)]


def test_a_few_odd_numbers_do_not_switch_another_column(parse):
    batch = parse({"weight": ["17"] * 47 + ["2,5"] * 3, "price": ["1,250"] * 50}, NUMBERS)
    assert all("--decimal" in batch.errors[row] for row in range(50))


def test_a_file_with_decimal_commas_overrides_the_training_mark(tmp_path):
    (tmp_path / "t.csv").write_text("weight;price\n" + "2,5;1.250\n0,125;3\n" * 40)
    _, batch = next(iter_parsed_batches(TableReader(tmp_path / "t.csv"), NUMBERS, 80))
    assert list(batch.columns["weight"]) == [2.5, 0.125] * 40 and not batch.errors
    assert list(batch.columns["price"]) == [1250, 3] * 40


def test_a_decimal_mark_that_changes_is_never_guessed(parse):
    cells = ["1.25", "1.250"] * 600 + ["1,25", "1.250"] * 20
    batch = parse({"weight": cells, "price": ["1"] * len(cells)}, NUMBERS)
    assert batch.errors.keys() >= set(range(1200, 1240)) and min(batch.errors) > 1100


@pytest.mark.parametrize("options", [{}, {"date_order": "mdy"}])
@pytest.mark.parametrize(("start", "stop"), [(1100, 1400), (0, 60), (700, 712), (1394, 1400)])
def test_a_date_order_that_changes_is_never_guessed(parse, start, stop, options):
    days = generate_days(1400, start)
    cells = [
        f"{day:%d/%m/%Y}" if start <= i < stop else f"{day:%m/%d/%Y}" for i, day in enumerate(days)
    ]
    batch = parse({"day": cells}, DAY, **options)
    assert not find_wrong_rows(batch, days)
    assert all(start - 100 < row < stop + 100 for row in batch.errors)


@pytest.mark.parametrize(
    ("cells", "columns", "options"),
    [
        ({"day": ["25/03/2024"]}, DAY, {"date_order": "mdy"}),
        ({"weight": ["2.5"], "price": ["1"]}, NUMBERS, {"decimal": "comma"}),
    ],
)
def test_a_cell_that_contradicts_an_option_is_an_error(parse, cells, columns, options):
    assert "contradicts" in parse(cells, columns, **options).errors[0]


@pytest.mark.parametrize("training_order", [None, "dmy", "mdy"])
@pytest.mark.parametrize("separator", "-/.")
def test_two_digit_year_first_asks_for_the_order(parse, separator, training_order):
    days, columns = generate_days(40), [DAY[0].model_copy(update={"date_order": training_order})]
    cells = {"day": [f"{day:%y-%m-%d}".replace("-", separator) for day in days]}
    batch = parse(cells, columns)
    assert not find_wrong_rows(batch, days) and "--date-order ymd" in batch.errors[0]
    batch = parse(cells, columns, date_order="ymd")
    assert not find_wrong_rows(batch, days) and not batch.errors


@pytest.mark.parametrize(
    "pattern", ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d/%m/%Y %H:%M", "%Y%m%d"]
)
def test_consistent_dates_need_no_option(parse, pattern):
    days = generate_days(40)
    batch = parse({"day": [day.strftime(pattern) for day in days]}, DAY)
    assert not find_wrong_rows(batch, days) and not batch.errors
