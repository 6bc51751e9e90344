"""Streaming record batches to standard output, or to a file in the format of its extension."""

import gzip
import io
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.atomic_files import atomic_write
from mmedge.runtime.system.console import escape_lines
from mmedge.runtime.tables.column_arrays import STRING_TYPE, ArrowColumn, is_string_type
from mmedge.runtime.tables.formats.selection import get_format_suffix
from mmedge.runtime.tables.list_cells import get_list_separator
from mmedge.runtime.tables.number_parsing import parse_number_candidates

log = logging.getLogger(__name__)

type BatchWriter = Callable[[pa.RecordBatch], object]

_MAX_ROW_GROUP_ROWS = 16384
_MAX_ROW_GROUP_BYTES = 1 << 25
# Any common separator, since a spreadsheet may import the file with another one.
_QUOTING_PATTERN = '["\r\n,;\t]'
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str)
_FORMULA_PATTERN = r"(?s)^[-=+@\t\r]."


@contextmanager
def open_table_writer(path: Path | None, schema: pa.Schema) -> Iterator[BatchWriter]:
    """Write `path` atomically. If it is None, write CSV to standard output."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):  # The same bytes as a file, in any locale.
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        with _open_delimited_writer(sys.stdout, schema, ",") as write_batch:
            yield write_batch
        return
    suffix, is_gzip = get_format_suffix(path), path.suffix.lower() == ".gz"
    if suffix not in (".csv", ".tsv", ".jsonl", ".parquet") or (is_gzip and suffix == ".parquet"):
        raise MmedgeError(
            f"Cannot write {path}: expected .csv, .tsv or .jsonl (plain or .gz), or .parquet."
        )
    with atomic_write(path) as temporary_path:
        if suffix == ".parquet":
            with _open_parquet_writer(temporary_path, schema) as write_batch:
                yield write_batch
            return
        open_file = gzip.open if is_gzip else open
        with open_file(temporary_path, "wt", encoding="utf-8", newline="") as file:
            if suffix == ".jsonl":
                yield lambda batch: file.writelines(_format_json_lines(batch))
            else:
                separator = "\t" if suffix == ".tsv" else ","
                with _open_delimited_writer(file, schema, separator) as write_batch:
                    yield write_batch


@contextmanager
def _open_parquet_writer(path: Path, schema: pa.Schema) -> Iterator[BatchWriter]:
    import pyarrow.parquet as pq

    # Dictionary encoding and compression do not shrink embeddings, and slow their I/O.
    flat_columns = [field.name for field in schema if not pa.types.is_nested(field.type)]
    compression = dict.fromkeys(flat_columns, "snappy")
    pending_batches: list[pa.RecordBatch] = []
    row_count = byte_count = 0
    with pq.ParquetWriter(
        path, schema, use_dictionary=flat_columns, compression=compression
    ) as file:

        def write_batch(batch: pa.RecordBatch) -> None:
            nonlocal row_count, byte_count
            pending_batches.append(batch)
            row_count, byte_count = row_count + len(batch), byte_count + batch.nbytes
            if row_count >= _MAX_ROW_GROUP_ROWS or byte_count >= _MAX_ROW_GROUP_BYTES:
                file.write_table(pa.Table.from_batches(pending_batches))
                pending_batches.clear()
                row_count = byte_count = 0

        yield write_batch
        file.write_table(pa.Table.from_batches(pending_batches, schema))


def _format_json_lines(batch: pa.RecordBatch) -> Iterator[str]:
    # The cast through a string keeps a float32 0.1 from being written as 0.10000000149011612.
    columns = (
        column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
        for column in batch.columns
    )
    names = batch.schema.names
    for row in zip(*map(ArrowColumn, columns), strict=True):
        record = dict(zip(names, row, strict=True))
        try:
            yield _JSON_ENCODER.encode(record) + "\n"
        except ValueError:
            yield _JSON_ENCODER.encode(_replace_non_finite(record)) + "\n"


def _replace_non_finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_replace_non_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def _open_delimited_writer(
    file: IO[str], schema: pa.Schema, separator: str
) -> Iterator[BatchWriter]:
    """Arrow formats whole columns. Its CSV writer is not used because it quotes every string."""
    sanitize = escape_lines if file.isatty() else str
    escaped_count = 0

    def format_column(column: pa.Array, field: pa.Field | None = None) -> pa.Array:
        nonlocal escaped_count
        if field is not None and (list_separator := get_list_separator(field)) is not None:
            column = pc.binary_join(column.cast(pa.list_(pa.string())), list_separator)
        if column.null_count == len(column):
            return pa.nulls(len(column), STRING_TYPE)
        if column.type == pa.float32() or pa.types.is_integer(column.type):
            return column.cast(STRING_TYPE)
        if not is_string_type(column.type):
            cells = ArrowColumn(column)
            column = pa.array([None if cell is None else str(cell) for cell in cells], STRING_TYPE)
        else:
            column, count = _escape_formulas(column.cast(STRING_TYPE))
            escaped_count += count
        return _quote_cells(column)

    def write_batch(batch: pa.RecordBatch) -> None:
        lines = _join_strings([*map(format_column, batch.columns, schema)], separator)
        file.write(sanitize("\n".join([*lines.to_pylist(), ""])))

    file.write(sanitize(separator.join(format_column(pa.array(schema.names)).to_pylist())) + "\n")
    yield write_batch
    if escaped_count:
        log.warning(
            f"{escaped_count:,} cells start with an added apostrophe, so that a spreadsheet does "
            "not run them as formulas. A .parquet or .jsonl output keeps them unchanged."
        )


def _join_strings(parts: Sequence[pa.Array | str], separator: str = "") -> pa.Array:
    """Concatenate element-wise. A null is an empty string."""
    arguments = (
        pa.scalar(part, STRING_TYPE) if isinstance(part, str) else part
        for part in (*parts, separator)
    )
    return pc.binary_join_element_wise(*arguments, null_handling="replace")


def _quote_cells(column: pa.Array) -> pa.Array:
    needs_quotes = pc.match_substring_regex(column, _QUOTING_PATTERN)
    if not needs_quotes.true_count:
        return column
    quoted = _join_strings(['"', pc.replace_substring(column, '"', '""'), '"'])
    return pc.if_else(needs_quotes, quoted, column)


def _escape_formulas(column: pa.Array) -> tuple[pa.Array, int]:
    """Prevent CSV injection: prefix an apostrophe to text that a spreadsheet would evaluate."""
    suspects = column.filter(pc.match_substring_regex(column, _FORMULA_PATTERN))
    formulas = [text for text in suspects.unique().to_pylist() if not parse_number_candidates(text)]
    if not formulas:
        return column, 0
    is_formula = pc.is_in(column, pa.array(formulas, STRING_TYPE))
    return pc.if_else(is_formula, _join_strings(["'", column]), column), is_formula.true_count
