"""A batch of rows in column-major form, and the operations that slice and concatenate batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.row_warnings import RowWarnings, collect_warnings, concat_warnings
from mmedge.runtime.tables.column_arrays import Column, concat_columns, slice_column, take_cells


@dataclass
class RowBatch:
    """Raw or parsed cells by column name. `errors` maps a failed row's index to its message."""

    row_count: int
    columns: dict[str, Column]
    errors: dict[int, str] = field(default_factory=dict)
    warnings: RowWarnings = field(default_factory=dict)
    row_offset: int = 0  # For raw cells, the index of the first row in its table.


def select_rows(batch: RowBatch, row_indices: Sequence[int] | Array) -> RowBatch:
    indices = np.asarray(row_indices, np.intp)
    columns = {name: take_cells(cells, indices) for name, cells in batch.columns.items()}
    rows = enumerate(indices.tolist() if batch.errors else ())
    errors = {i: batch.errors[row] for i, row in rows if row in batch.errors}
    masks = {warning: np.isin(indices, rows) for warning, rows in batch.warnings.items()}
    return RowBatch(len(indices), columns, errors, collect_warnings(masks))


def slice_rows(batch: RowBatch, start: int, stop: int) -> RowBatch:
    stop = min(stop, batch.row_count)
    if stop - start == batch.row_count:
        return batch
    columns = {name: slice_column(cells, start, stop) for name, cells in batch.columns.items()}
    rows = range(start, stop) if batch.errors else ()
    errors = {row - start: batch.errors[row] for row in rows if row in batch.errors}
    warnings = {
        warning: indices - start
        for warning, all_indices in batch.warnings.items()
        if len(indices := all_indices[(start <= all_indices) & (all_indices < stop)])
    }
    return RowBatch(stop - start, columns, errors, warnings, batch.row_offset + start)


def iter_row_batches(batch: RowBatch, batch_size: int) -> Iterator[RowBatch]:
    starts = range(0, batch.row_count, batch_size)
    return (slice_rows(batch, start, start + batch_size) for start in starts)


def concat_row_batches(batches: Sequence[RowBatch]) -> RowBatch:
    """Concatenate one or more batches that have the same columns."""
    if len(batches) == 1:
        return batches[0]
    *offsets, row_count = accumulate((batch.row_count for batch in batches), initial=0)
    columns = {
        name: concat_columns([batch.columns[name] for batch in batches])
        for name in batches[0].columns
    }
    errors = {
        offset + row: error
        for batch, offset in zip(batches, offsets, strict=True)
        for row, error in batch.errors.items()
    }
    warnings = concat_warnings((batch.warnings for batch in batches), offsets)
    return RowBatch(row_count, columns, errors, warnings, batches[0].row_offset)
