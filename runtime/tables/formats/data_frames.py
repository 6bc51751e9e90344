"""In-memory columnar tables: pandas frames, and Arrow tables such as Polars frames."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.column_arrays import (
    Column,
    convert_arrow_array,
    convert_cells,
    is_string_type,
)
from mmedge.runtime.tables.formats.block_source import (
    MAX_BLOCK_BYTES,
    MAX_BLOCK_ROWS,
    Block,
    BlockSource,
    Projection,
)
from mmedge.runtime.tables.row_batch import RowBatch

type _FrameColumn = pa.ChunkedArray | pa.Array | list[Any]


def open_arrow_table(source: Any) -> BlockSource:
    try:
        table = pa.table(source)
    except pa.ArrowException as error:  # A single column, such as a Polars series.
        raise MmedgeError(f"Cannot read rows from a {type(source).__name__}: {error}") from error

    def read_blocks(projection: Projection) -> Iterator[Block]:
        columns = {name: table.column(index) for name, index in projection.items()}
        return _iter_blocks(columns, len(table))

    return BlockSource(table.column_names, read_blocks, table.schema.types.__getitem__, len(table))


def open_pandas_frame(frame: Any) -> BlockSource:
    """A named index is a column, as it is in a file that the frame is saved to."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)

    @cache
    def convert_column(index: int) -> _FrameColumn:
        series = frame.iloc[:, index]
        if series.dtype != object:  # Which may hold mixed types, or cells such as PIL images.
            with suppress(pa.ArrowException, TypeError):
                array = pa.array(series, from_pandas=True)
                if not isinstance(array.type, pa.ExtensionType):
                    return array
                series = series.astype(str).where(series.notna())  # A period or an interval.
        return series.astype(object).where(series.notna(), None).tolist()

    def read_blocks(projection: Projection) -> Iterator[Block]:
        columns = {name: convert_column(index) for name, index in projection.items()}
        return _iter_blocks(columns, len(frame))

    return BlockSource(
        list(frame.columns),
        read_blocks,
        lambda index: getattr(convert_column(index), "type", None),
        len(frame),
    )


def _iter_blocks(columns: dict[str, _FrameColumn], row_count: int) -> Iterator[Block]:
    row_bytes = 0
    if row_count > 1:
        for array in (column for column in columns.values() if not isinstance(column, list)):
            chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
            row_bytes += sum(map(_count_bytes, chunks)) // row_count
            row_bytes += max(map(get_max_value_bytes, chunks))
    block_size = compute_block_size(row_bytes)
    for start in range(0, row_count, block_size):
        size = min(block_size, row_count - start)
        cells = {
            name: _convert_slice(column if size == row_count else column[start : start + size])
            for name, column in columns.items()
        }
        yield Block(RowBatch(size, cells), size * row_bytes)


def _count_bytes(array: pa.Array) -> int:
    """Views may share their values, which decoding copies."""
    if len(array) and array.type in (pa.string_view(), pa.binary_view()):
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * (array.offset + len(array)))
        return 8 * len(array) + int(views[4 * array.offset :: 4].sum())  # Each starts with a size.
    return int(array.nbytes)


def _convert_slice(column: _FrameColumn) -> Column:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return convert_cells(column) if isinstance(column, list) else convert_arrow_array(column)


def compute_block_size(row_bytes: int) -> int:
    return max(1, min(MAX_BLOCK_ROWS, MAX_BLOCK_BYTES // max(1, row_bytes)))


def get_max_value_bytes(array: pa.Array) -> int:
    """Bound the size that a row gains when the array's dictionaries are decoded."""
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        if values.type == pa.string_view():
            values = values.cast(pa.large_string())
        if is_string_type(values.type) or values.type in (pa.binary(), pa.large_binary()):
            return int(pc.max(pc.binary_length(values)).as_py() or 0)
    if pa.types.is_struct(array.type):
        return sum(map(get_max_value_bytes, array.flatten()))
    if pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        return get_max_value_bytes(array.values)
    return 0
