"""Parsing a whole column of raw cells.

Arrow converts typed columns, plain numbers and ISO dates. Every other spelling goes through the
scalar parsers, once for each distinct value.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError, format_value
from mmedge.runtime.media.audio_decoding import parse_audio_cell
from mmedge.runtime.media.image_decoding import parse_image_cell
from mmedge.runtime.media.signal_decoding import parse_signal_cell
from mmedge.runtime.media.spool import SpooledBytes
from mmedge.runtime.row_warnings import WarningCause
from mmedge.runtime.tables.column_arrays import (
    ArrowColumn,
    Column,
    DictionaryColumn,
    encode_dictionary,
    get_string_array,
)
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.date_parsing import DateOrder, parse_datetime, to_timestamp
from mmedge.runtime.tables.number_parsing import InferredDecimalMark, NumberFormat, parse_number
from mmedge.runtime.tables.value_parsing import (
    MAX_VALUE_LENGTH,
    SPREADSHEET_ERRORS,
    check_cell_length,
    is_empty,
    normalize_boolean,
    normalize_category,
    normalize_language,
)

_MEDIA_PARSERS = {
    "image": parse_image_cell,
    "audio": parse_audio_cell,
    "video": parse_image_cell,  # A still image is a video of one frame.
    "signal": parse_signal_cell,
}
_PLAIN_NUMBER_PATTERNS = {".": r"^-?\d+(\.\d+)?$", ",": r"^-?\d+(,\d+)?$", "": r"^-?\d+$"}
_NUMERIC_CELL_TYPES = {float, int, type(None)}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


class ParsedColumn(NamedTuple):
    """An invalid cell becomes a missing value: "" for a string, NaN for a float, None for media."""

    cells: Column
    errors: Mapping[int, str] = {}
    warning: tuple[WarningCause, Array] | None = None  # With the indices of its rows.


type ColumnParser = Callable[[Column], ParsedColumn]


def build_column_parser(
    column: ColumnSpec, convention: Any, media_root: Path | None
) -> ColumnParser:
    """`convention` is a number column's decimal mark, or a date column's order."""
    match column.kind:
        case "text":
            return partial(_map_cells, parse_cell=_parse_text)
        case "number":
            return partial(parse_numbers, number_format=build_number_format(column, convention))
        case "date":
            return partial(_parse_dates, order=convention, has_time_zone=column.has_time_zone)
        case "category":
            return partial(_map_distinct_cells, parse_cell=partial(_parse_category, column))
        case "language":
            return partial(_map_distinct_cells, parse_cell=normalize_language)
        case kind:
            parse_cell = partial(
                _MEDIA_PARSERS[kind], media_root=media_root, path_template=column.path
            )
            return partial(_map_cells, parse_cell=parse_cell)


def build_number_format(column: ColumnSpec, decimal: InferredDecimalMark) -> NumberFormat:
    return NumberFormat(
        decimal, column.unit, column.name, column.is_boolean, column.ignores_percent_sign
    )


def _map_cells(cells: Column, parse_cell: Callable[[Any], Any]) -> ParsedColumn:
    values, errors = [], {}
    for index, cell in enumerate(cells):
        try:
            values.append(parse_cell(cell))
        except CellError as error:
            errors[index] = str(error)
            values.append(parse_cell(None))
    return ParsedColumn(values, errors)


def _map_distinct_cells(cells: Column, parse_cell: Callable[[Any], Any]) -> ParsedColumn:
    if not isinstance(encoded := encode_dictionary(cells), DictionaryColumn):
        return _map_cells(cells, parse_cell)
    values, errors, _ = _map_cells(encoded.values, parse_cell)
    if errors:
        failed_rows = np.flatnonzero(np.isin(encoded.indices, list(errors))).tolist()
        errors = {row: errors[encoded.indices[row]] for row in failed_rows}
    return ParsedColumn(DictionaryColumn(values, encoded.indices), errors)


def _to_float_array(cells: Column) -> Array:
    if isinstance(cells, DictionaryColumn):
        return cast(Array, np.array(cells.values, np.float64)[cells.indices])
    return np.array(cells, np.float64)


def _parse_text(cell: object) -> str:
    if is_empty(cell):
        return ""
    try:
        text = bytes(cell).decode() if isinstance(cell, bytes | SpooledBytes) else str(cell)
        check_cell_length(text)
        if not text.isascii():
            text.encode()  # A lone surrogate would fail the whole batch in the tokenizer.
    except UnicodeError:
        raise CellError(f"{format_value(cell)} is not Unicode text") from None
    if "\r" in (text := text.strip()):
        return text.replace("\r\n", "\n").replace("\r", "\n")
    return "" if len(text) < MAX_VALUE_LENGTH and text in SPREADSHEET_ERRORS else text


def _parse_category(column: ColumnSpec, cell: object) -> str:
    if isinstance(cell, str):
        check_cell_length(cell)
    key = normalize_category(cell, match_case=column.match_case)
    return normalize_boolean(key) if column.is_boolean else key


def parse_numbers(cells: Column, number_format: NumberFormat) -> ParsedColumn:
    """Return a float64 array."""
    if isinstance(cells, ArrowColumn) and _is_numeric_type(cells.array.type):
        return ParsedColumn(_cast_to_floats(cells.array))
    parse_cell = partial(parse_number, number_format=number_format)
    if (array := get_string_array(cells)) is None:
        if set(map(type, cells)) <= _NUMERIC_CELL_TYPES:
            with suppress(OverflowError):
                return ParsedColumn(cast(Column, np.array(cells, np.float64)))
        parsed_cells, errors, _ = _map_distinct_cells(cells, parse_cell)
        return ParsedColumn(cast(Column, _to_float_array(parsed_cells)), errors)
    mark = {"comma": ",", "ambiguous": ""}.get(number_format.decimal or "point", ".")
    is_plain = pc.match_substring_regex(array, _PLAIN_NUMBER_PATTERNS[mark])
    is_plain = pc.and_(is_plain, pc.less_equal(pc.binary_length(array), MAX_VALUE_LENGTH))
    plain_cells = pc.if_else(is_plain, array, None) if is_plain.false_count else array
    if mark == ",":
        plain_cells = pc.replace_substring(plain_cells, ",", ".")
    if not is_plain.false_count:
        return ParsedColumn(_cast_to_floats(plain_cells))
    values = np.array(_cast_to_floats(plain_cells))
    other_rows = pc.indices_nonzero(pc.invert(is_plain)).to_numpy()
    other_cells, errors, _ = _map_distinct_cells(ArrowColumn(array.take(other_rows)), parse_cell)
    values[other_rows] = _to_float_array(other_cells)
    errors = {int(other_rows[index]): error for index, error in errors.items()}
    return ParsedColumn(cast(Column, values), errors)


def _is_numeric_type(data_type: pa.DataType) -> bool:
    checks = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null
    return any(check(data_type) for check in checks)


def _cast_to_floats(array: pa.Array) -> Any:
    if array.type != pa.float64():
        array = array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def _parse_dates(
    cells: Column, order: DateOrder | None, has_time_zone: bool | None
) -> ParsedColumn:
    """Return Unix times in seconds, as a float64 array."""
    errors: Mapping[int, str] = {}
    is_zoned: Array | bool
    if (timestamps := _cast_to_timestamps(cells)) is not None:
        ticks = _cast_to_floats(timestamps.view(pa.int64()))
        seconds = ticks / _TICKS_PER_SECOND[timestamps.type.unit]
        is_zoned = timestamps.type.tz is not None
    else:
        pairs, errors, _ = _map_distinct_cells(cells, partial(_parse_timestamp, order))
        seconds, zone_flags = _to_float_array(pairs).reshape(-1, 2).T
        is_zoned = zone_flags > 0
    if has_time_zone is None:
        return ParsedColumn(seconds, errors)
    cause = WarningCause.TIME_ZONE_OMITTED if has_time_zone else WarningCause.TIME_ZONE_ADDED
    (warned_rows,) = ((is_zoned != has_time_zone) & (seconds == seconds)).nonzero()
    return ParsedColumn(seconds, errors, (cause, warned_rows) if len(warned_rows) else None)


def _parse_timestamp(order: DateOrder | None, cell: object) -> tuple[float, bool]:
    """Return the Unix time, and whether the cell has a time zone."""
    value = parse_datetime(cell, order)
    return (math.nan, False) if value is None else (to_timestamp(value), bool(value.tzinfo))


def _cast_to_timestamps(cells: Column) -> pa.Array | None:
    """Return None unless the cells are typed, or all ISO 8601 and all with or without a zone."""
    if isinstance(cells, ArrowColumn) and pa.types.is_timestamp(cells.array.type):
        return cells.array
    if isinstance(cells, ArrowColumn) and pa.types.is_date(cells.array.type):
        return cells.array.cast(pa.timestamp("ms"))
    if (array := get_string_array(cells)) is not None:
        array = pc.if_else(pc.equal(array, ""), None, array)
        for time_zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                array[:1].cast(pa.timestamp("us", time_zone))  # A failing cast is slow.
                return array.cast(pa.timestamp("us", time_zone))
    return None
