import gzip
import json
import math
from datetime import UTC, datetime

import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmedge import MmedgeError
from mmedge.runtime.errors import CellError
from mmedge.runtime.media.path_resolution import resolve_media_path
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.date_parsing import parse_datetime, to_timestamp
from mmedge.runtime.tables.number_parsing import NumberFormat, parse_number
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader

KINDS = {"note": "text", "unit price": "number", "zip": "category", "day": "date"}
COLUMNS = [ColumnSpec(name=name, kind=kind) for name, kind in KINDS.items()]
CLEAN_CSV = 'note,unit price,zip,day\nNA,1234.5,00123,2024-03-25\n"a\nb",2.25,x,2024-02-01\n'
TIMESTAMPS = [datetime(2024, *day, tzinfo=UTC).timestamp() for day in ((3, 25), (2, 1))]
EXPECTED = {
    "note": ["NA", "a\nb"],
    "unit price": [1234.5, 2.25],
    "zip": ["00123", "x"],
    "day": TIMESTAMPS,
}
ROWS = [
    {"note": "NA", "unit price": 1234.5, "zip": "00123", "day": "2024-03-25"},
    {"note": "a\nb", "unit price": 2.25, "zip": "x", "day": "2024-02-01"},
]


def read_parsed_batch(source, expected_columns=tuple(KINDS), **options):
    table = TableReader(source, ReadOptions(**options), expected_columns)
    batch = next(iter_parsed_batches(table, COLUMNS, 100))[1]
    batch.columns = {name: list(cells) for name, cells in batch.columns.items()}
    return batch


@pytest.mark.parametrize("expected_columns", [tuple(KINDS), ()])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", "\t"),
        "Prices, spring\n\n" + CLEAN_CSV + ",,,\n\n",
        "Prices,,,\n,,,\n" + CLEAN_CSV,
        'note;unit price;zip;day\nNA;1.234,5;00123;25.03.2024\n"a\nb";2,25;x;01.02.2024\n',
        'DAY, Zip ,Unit_Price,Note\n03/25/2024,00123,"$1,234.50",NA\n02/01/2024, X ,2.25,"a\nb"\n',
        'note,unit price,zip,day\nNA,1234.5,00123,25 Mar 2024\n"a\nb",2.25,x,"Feb 1, 2024"\n',
    ],
)
def test_csv_dialects_parse_to_the_same_values(text, expected_columns, tmp_path):
    (tmp_path / "t.CSV").write_bytes(text.encode())
    batch = read_parsed_batch(tmp_path / "t.CSV", expected_columns)
    assert (batch.columns, batch.errors) == (EXPECTED, {})


def test_all_formats_parse_to_the_same_values(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN_CSV.encode()))
    (tmp_path / "t.jsonl").write_text("\n\n".join(map(json.dumps, ROWS)))
    (tmp_path / "shards").mkdir()
    for i, row in enumerate(ROWS):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / "shards" / f"{i}.parquet")
    frames = [ROWS, pandas.DataFrame(ROWS), polars.DataFrame(ROWS), pa.Table.from_pylist(ROWS)]
    for source in [*tmp_path.iterdir(), *frames]:
        assert read_parsed_batch(source).columns == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (CLEAN_CSV.replace("NA", "é").encode("cp1252"), "--encoding"),
        (CLEAN_CSV.encode() + b'"open,1,x,2024-01-01\nb,1,x,2024-01-01\n', "line 5"),
        (CLEAN_CSV.replace("zip", "post").encode(), "no column 'zip'"),
        (CLEAN_CSV.replace("day", "day,zip").encode(), "2 columns named 'zip'"),
    ],
)
def test_unreadable_file_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(MmedgeError, match=message):
        read_parsed_batch(tmp_path / "t.csv")


@pytest.mark.parametrize("notes", [['"I said hi', "ok", 'size 5"'], ['"Great" product', "ok"]])
def test_quote_in_unquoted_tsv_is_literal(notes, tmp_path):
    lines = ["\t".join(KINDS), *(f"{note}\t1\tx\t2024-01-01" for note in notes)]
    (tmp_path / "t.tsv").write_text("\n".join(lines))
    assert read_parsed_batch(tmp_path / "t.tsv").columns["note"] == notes


def test_pandas_missing_values_are_missing_and_invalid_utc_offset_is_an_error():
    missing_row = {
        "note": pandas.NA,
        "unit price": pandas.NA,
        "zip": np.float32("nan"),
        "day": pandas.NaT,
    }
    batch = read_parsed_batch([missing_row, ROWS[0] | {"day": "2024-01-05T10:00:00+25:00"}])
    assert list(batch.errors) == [1]
    assert [str(cells[0]) for cells in batch.columns.values()] == ["", "nan", "", "nan"]


def test_ambiguous_or_ragged_row_error_names_the_fix(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('note,unit price,zip,day\na,"1,234",x,\nb,1,x,01/02/2024\nc,d,1,x,2024-01-01\n')
    errors = read_parsed_batch(path).errors
    assert "--decimal" in errors[0] and "--date-order" in errors[1] and "5 cells" in errors[2]
    batch = read_parsed_batch(path, decimal="comma", date_order="dmy")
    assert (batch.columns["unit price"][0], batch.columns["day"][1]) == (1.234, TIMESTAMPS[1])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 234,5", 1234.5),
        ("\u22123", -3),
        ("1E3", 1000),
        ("50%", 0.5),
        ("-inf", -math.inf),
        ("($1,234.50)", -1234.5),
        ("-€3", -3),
        ("$1,200", 1200),
        ("\uff11\uff0e\uff15", 1.5),
    ],
)
def test_parse_number(text, value):
    assert parse_number(text, NumberFormat()) == value


@pytest.mark.parametrize("text", ["1,2,3", "12 kg", ",", "e5", "1_000", "10²"])
def test_invalid_number_or_date_is_an_error(text):
    with pytest.raises(CellError):
        parse_number(text, NumberFormat("point"))
    with pytest.raises(CellError):
        parse_datetime("12", None)


@pytest.mark.parametrize("text", ["NULL", "\\N", "<NA>", "n.a.", "\N{EM DASH}", ".", " #N/A "])
def test_missing_value_marker_parses_to_nan(text):
    assert math.isnan(parse_number(text, NumberFormat()))


def test_keys_that_differ_in_case_are_merged_unless_a_row_has_both():
    mixed_case_rows = [ROWS[0], {name.upper(): cell for name, cell in ROWS[1].items()}]
    assert read_parsed_batch(mixed_case_rows).columns == EXPECTED
    assert read_parsed_batch([row | {"NOTE": "other"} for row in ROWS]).columns == EXPECTED


@pytest.mark.parametrize(
    ("cell", "is_resolved"),
    [
        ("photos\\a.jpg", True),
        (".\\Photos\\A.JPG", True),
        ('"C:\\Users\\me\\shop\\photos\\a.jpg"', True),
        ("D:/Shop/photos/a.jpg", True),
        ("\\\\server\\share\\shop\\photos\\a.jpg", True),
        ("C:\\other shop\\photos\\a.jpg", False),
    ],
)
def test_windows_path_resolves_only_under_a_matching_media_root(cell, is_resolved, tmp_path):
    file = tmp_path / "shop" / "photos" / "a.jpg"
    file.parent.mkdir(parents=True)
    file.touch()
    path = resolve_media_path(cell, tmp_path / "shop")
    assert path == file if is_resolved else not path.exists()


def test_date_order_is_detected_beyond_the_sample(tmp_path):
    lines = ["day", *["01/02/2024"] * 2500, "25/03/2024"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    training_columns = [ColumnSpec(name="day", kind="date", date_order="mdy")]
    _, batch = next(iter_parsed_batches(TableReader(tmp_path / "t.csv"), training_columns, 5))
    assert list(batch.columns["day"]) == [TIMESTAMPS[1]] * 5


@pytest.mark.parametrize(
    ("text", "expected_time"),
    [
        ("Wed, 03/04/2024", "2024-04-03"),
        ("3 4 2024", "2024-04-03"),
        ("01/02/60", "1960-02-01"),
        ("01/02/49", "2049-02-01"),
        ("2024-01-05 10:00 EST", "2024-01-05 15:00"),
        ("2024-01-05T10:00:00Z", "2024-01-05 10:00"),
    ],
)
def test_parse_timestamp(text, expected_time):
    assert (
        to_timestamp(parse_datetime(text, "dmy"))
        == pandas.Timestamp(expected_time, tz="UTC").timestamp()
    )


def test_unknown_time_zone_error_names_the_zone():
    with pytest.raises(CellError, match="zone 'IST'"):
        parse_datetime("2024-01-05 10:00 IST", None)


def test_hidden_parquet_subdirectories_are_skipped(tmp_path):
    for directory in (tmp_path / "year=1", tmp_path / "_temporary", tmp_path / ".copies"):
        directory.mkdir()
        pq.write_table(pa.Table.from_pylist(ROWS), directory / "0.parquet")
    assert read_parsed_batch(tmp_path).columns == EXPECTED
