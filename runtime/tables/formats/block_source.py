"""What every table format provides: a header, and the requested columns in blocks of rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from mmedge.runtime.tables.column_arrays import convert_cells
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.value_parsing import is_empty

MAX_BLOCK_BYTES = 1 << 23  # Of decoded cells. A block has at least one row.
MAX_BLOCK_ROWS = 8192

type Projection = Mapping[str, int]  # The index in the header of each column to read, by name.


class Block(NamedTuple):
    rows: RowBatch
    byte_count: int = 0  # The memory that reading it allocated, approximately.


@dataclass(frozen=True)
class BlockSource:
    header: Sequence[Any]
    read_blocks: Callable[[Projection], Iterator[Block]]  # Each call restarts from the first row.
    # The type of a column, by its index. None if it has to be inferred from the cells.
    get_arrow_type: Callable[[int], pa.DataType | None] = lambda index: None
    row_count: int | None = None  # If it is known without reading the rows.
    separator: str = ","
    is_spreadsheet: bool = False  # Whether people edit it by hand, so that it may end with totals.
    non_input_columns: Sequence[str] | None = None  # Set by a dataset that has a `split` column.


def is_blank_row(row: Sequence[Any]) -> bool:
    return all(map(is_empty, row))


def transpose_rows(rows: list[Sequence[Any]], width: int, projection: Projection) -> RowBatch:
    """A row with fewer than `width` cells, or with content past them, gets an error."""
    errors = {}
    for i, row in enumerate(rows):
        if len(row) != width:
            if len(row) < width or not is_blank_row(row[width:]):
                errors[i] = f"the row has {len(row)} cells and the header has {width}"
            rows[i] = [*row, *[None] * width][:width]
    columns = {
        name: convert_cells([row[index] for row in rows]) for name, index in projection.items()
    }
    return RowBatch(len(rows), columns, errors)
