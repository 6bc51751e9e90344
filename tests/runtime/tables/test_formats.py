"""Each format yields every row once, in bounded batches, and converts only the columns it reads."""

import csv
import io
import json
from datetime import UTC, datetime

import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmedge import MmedgeError
from mmedge.runtime.tables.column_arrays import build_typed_array
from mmedge.runtime.tables.formats import delimited, dict_rows
from mmedge.runtime.tables.row_batch import concat_row_batches
from mmedge.runtime.tables.row_cursor import MAX_BATCH_BYTES
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.runtime.tables.table_writer import open_table_writer


def read_columns(source, names=None):
    table = TableReader(source, None, names or ())
    batches = table.open_cursor(names or table.column_names).iter_batches(7)
    return {name: list(cells) for name, cells in concat_row_batches([*batches]).columns.items()}


@pytest.mark.parametrize("seed", range(12))
def test_csv_equals_the_standard_librarys_reader_at_any_chunk_size(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", int(rng.integers(1, 400)))
    pieces = ["a", "é", " ", ",", '"', "\n", "\r\n", "1"]
    rows = [
        [f"r{i}", *("".join(rng.choice(pieces, rng.integers(4))) for _ in "ab")] for i in range(60)
    ]
    text = io.StringIO()
    writer = csv.writer(text, quoting=[csv.QUOTE_MINIMAL, csv.QUOTE_ALL][seed % 2])
    for row in [["id", "a", "b"], *rows]:
        writer.writerow(row)
        text.write(rng.choice(["", "", "", "\n", ",,\r", "  \n"]))
    (tmp_path / "t.csv").write_bytes(text.getvalue().rstrip("\r\n").encode())
    columns = read_columns(tmp_path / "t.csv", ["id", "a", "b"])
    assert [*map(list, zip(*columns.values(), strict=True))] == rows


def test_two_stray_quotes_do_not_merge_rows(tmp_path):
    (tmp_path / "t.csv").write_text('a,b\n1,ok\n2,"Great product\n3,fine\n4,"Nice\n')
    with pytest.raises(MmedgeError, match="line 3 has an unclosed quote"):
        read_columns(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name,weight\n,kg\na,1\nb,2\n", ["1", "2"]),
        ("name,weight\n[-],[kg]\na,1\nb,2\n", ["1", "2"]),
        ("```csv\nname,weight\na,1\nb,2\n```\n", ["1", "2"]),
        ("name,weight\nz,kg\na,1\nb,2\n", ["kg", "1", "2"]),
        ("name,weight\n,\na,1\nb,2\n", ["1", "2"]),
        ('weight\n1\n\n""\n \n2\n', ["1", "", "2"]),
    ],
)
def test_only_blank_lines_units_and_fences_are_not_rows(text, expected, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    assert read_columns(tmp_path / "t.csv", ["weight"]) == {"weight": expected}


def test_a_null_row_is_a_row(tmp_path):
    rows = [{"a": 1.0}, {"a": None}, {"a": 3.0}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text('{"a": 1}\n{}\n\n{"a": 3}\n')
    for source in (*tmp_path.iterdir(), rows, pandas.DataFrame(rows), polars.DataFrame(rows)):
        assert read_columns(source) == {"a": [1, None, 3]}


def test_partition_columns_are_columns(tmp_path):
    table = pa.table({"x": [1, 2, 3], "region": ["a/b c", None, "east"], "zip": ["007"] * 3})
    pq.write_to_dataset(table, tmp_path, ["region", "zip"])
    assert pa.table(read_columns(tmp_path)).sort_by("x").to_pylist() == table.to_pylist()
    assert read_columns(tmp_path, ["zip"]) == {"zip": ["007"] * 3}


def test_a_time_past_datetimes_range_does_not_fail_the_table(tmp_path):
    end = datetime(9999, 12, 31, 23, 59, tzinfo=UTC)
    until = pa.array([end], pa.timestamp("ms", "UTC")).cast(pa.timestamp("ms", "Europe/Berlin"))
    pq.write_table(pa.table({"a": [1], "until": until}), tmp_path / "t.parquet")
    assert read_columns(tmp_path / "t.parquet")["a"] == [1]


def test_a_pandas_row_is_a_table():
    frame = pandas.DataFrame({"a": [1.5, 2.5], "b": ["x", "y"]})
    assert read_columns(frame.iloc[1]) == {"a": [2.5], "b": ["y"]}
    assert read_columns([row for _, row in frame.iterrows()]) == frame.to_dict("list")


def test_tensor_columns_are_arrays(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(9, 4, 5, 3), dtype=np.uint8)
    table = pa.table({"a": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    pq.write_table(table, tmp_path / "t.parquet")
    for source in (table, tmp_path / "t.parquet", polars.DataFrame({"a": images})):
        np.testing.assert_array_equal(read_columns(source)["a"], images, strict=True)


def test_json_keys_that_are_not_read_have_no_limit(tmp_path):
    lines = (json.dumps({"a": i, f"key{i}": 0}) for i in range(17_000))
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    assert read_columns(tmp_path / "t.jsonl", ["a"]) == {"a": [*range(17_000)]}


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_shared_large_cell_is_decoded_in_bounded_batches(is_nested, tmp_path):
    array = pa.DictionaryArray.from_arrays([0] * 10 + [1] * 90, ["a", "a" * 500_000])
    table = pa.table({"a": pa.StructArray.from_arrays([array], ["b"]) if is_nested else array})
    pq.write_table(table, tmp_path / "t.parquet", store_schema=False, compression="zstd")
    for source in (tmp_path / "t.parquet", table):
        batches = list(TableReader(source).open_cursor(["a"]).iter_batches(256))
        assert sum(batch.row_count for batch in batches) == 100
        assert max(batch.columns["a"].array.nbytes for batch in batches) < 1.1 * MAX_BATCH_BYTES


@pytest.mark.parametrize("encoding", ["dictionary", "view", "DELTA_BYTE_ARRAY"])
def test_a_batch_is_bounded_however_its_rows_share_a_value(encoding, tmp_path):
    source, text = tmp_path / "t.parquet", "a" * 500_000
    array = pa.DictionaryArray.from_arrays([0] * 50, [text])
    if encoding == "view":
        source = polars.DataFrame({"a": [text]}).select(polars.col("a").gather([0] * 50))
    elif encoding == "dictionary":
        pq.write_table(pa.table({"a": array}), source)
    else:
        table = pa.table({"a": array.dictionary_decode()})
        pq.write_table(table, source, use_dictionary=False, column_encoding=encoding)
    batch = next(TableReader(source).open_cursor(["a"]).iter_batches(256))
    assert batch.columns["a"].array.nbytes < 1.1 * MAX_BATCH_BYTES


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_every_string_encoding_is_read(encoding, tmp_path):
    columns = {"a": ["x", None, "y"], "a.b": ["z"] * 3, "c": [["u"], [], ["v"]]}
    options = {"use_dictionary": ["a.b", "c.list.element"], "column_encoding": {"a": encoding}}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", **options)
    assert read_columns(tmp_path / "t.parquet") == columns


def keep_column(source):
    table = TableReader(source)
    data_type, blocks = table.get_arrow_type("a"), table.iter_blocks(["a"])
    arrays = [build_typed_array(block.columns["a"], data_type) for block in blocks]
    return pa.concat_arrays(arrays).to_pylist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, 2.5], [1, 2.5]),
        ([None, 7], [None, 7]),
        ([7, "007"], ["7", "007"]),
        ([{"x": 1}, {"y": 2}], [{"x": 1, "y": None}, {"x": None, "y": 2}]),
    ],
)
def test_a_kept_columns_type_may_change_in_a_later_block(cells, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(dict_rows, "_CHUNK_CHARACTERS", 1)
    (tmp_path / "t.jsonl").write_text("".join(json.dumps({"a": cell}) + "\n" for cell in cells))
    for index, cell in enumerate(cells):
        pq.write_table(pa.table({"a": [cell]}), tmp_path / f"{index}.parquet")
    assert keep_column(tmp_path / "t.jsonl") == keep_column(tmp_path) == expected


def test_kept_tensors_and_missing_values_are_unchanged():
    images = np.arange(8).reshape(2, 2, 2)
    table = pa.table({"a": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    assert keep_column(table) == table["a"].to_pylist()
    assert keep_column(polars.DataFrame({"a": images})) == images.tolist()
    assert keep_column([{"a": " "}, {"a": np.nan}]) == [" ", None]


def test_a_named_index_is_a_column():
    index = pandas.PeriodIndex(["2024-03", None], freq="M", name="month")
    frame = pandas.DataFrame({"a": [1, 2]}, index)
    assert read_columns(frame) == {"month": ["2024-03", None], "a": [1, 2]}
    assert read_columns(frame.rename_axis("a")) == {"a": [1, 2]}


def test_json_output_is_valid_for_any_value(tmp_path):
    end = pa.array([253_402_300_740], pa.timestamp("s", "Europe/Berlin"))
    batch = pa.record_batch({"a": [np.nan], "b": [[1.5, np.inf]], "c": end})
    with open_table_writer(tmp_path / "t.jsonl", batch.schema) as write:
        write(batch)
    expected = {"a": None, "b": [1.5, None], "c": "10000-01-01 00:59:00+0100"}
    assert json.loads((tmp_path / "t.jsonl").read_text()) == expected


def test_parquet_row_groups_are_bounded_by_bytes(tmp_path):
    batch = pa.record_batch({"a": ["a" * 100_000] * 100})
    with open_table_writer(tmp_path / "t.parquet", batch.schema) as write:
        for _ in range(5):
            write(batch)
    assert pq.read_metadata(tmp_path / "t.parquet").row_group(0).num_rows == 400


def test_csv_output_stays_text_under_any_separator(tmp_path, caplog):
    batch = pa.record_batch({"=a": ["x;=1+1", "x\t=1", "-ve", "-1.5", "-", 'a"b', None]})
    with open_table_writer(tmp_path / "t.csv", batch.schema) as write:
        write(batch)
    expected = ["'=a", '"x;=1+1"', '"x\t=1"', "'-ve", "-1.5", "-", '"a""b"', ""]
    assert (tmp_path / "t.csv").read_text().splitlines() == expected
    assert "2 cells" in caplog.text and ".parquet" in caplog.text
