"""Recognizing a last row that totals the table."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.tables.column_parsing import parse_numbers
from mmedge.runtime.tables.number_parsing import NumberFormat
from mmedge.runtime.tables.row_batch import RowBatch, slice_rows
from mmedge.runtime.tables.value_parsing import is_missing

_TOTALS_MARKER = re.compile(
    r"(?i)\W*((grand |sub|column )?totals?|sum|summe|gesamt(summe|ergebnis)?|ergebnis"
    r"|total (général|general|geral)|totale|totaal|somme|suma|итого|合計|合计|总计)"
    r"( ?\([^)]{0,30}\))?\W*"
)
# These may be ordinary values, so they mark a row only if it holds a column's sum or mean.
_WEAK_MARKER = re.compile(r"(?i)\W*((grand )?totals?|sum|average|avg|mean|overall|all)( \w+)?\W*")
_MAX_MARKER_LENGTH = 60
_MAX_FOOTER_ROWS = 4
_RELATIVE_TOLERANCE = 1e-3  # The cells may have been rounded after they were summed.
_MIN_ADDEND_COUNT = 3


def has_totals_row(
    last_block: RowBatch,
    read_blocks: Callable[[], Iterable[RowBatch]],
    number_formats: Mapping[str, NumberFormat],
) -> bool:
    """Whether the last row is marked as a total, or holds the sums of the number columns.

    `read_blocks` yields the whole table. It is called only if the last row is suspect.
    """
    if last_block.row_offset + last_block.row_count <= 2:
        return False
    cells = _get_last_cells(last_block)
    markers = {
        name: cell
        for name, cell in cells.items()
        if _is_marker(cell) and sum(block.columns[name].count(cell) for block in read_blocks()) == 1
    }
    has_other_cells = bool(cells.keys() - number_formats.keys() - markers.keys())
    if not has_other_cells and any(map(_TOTALS_MARKER.fullmatch, markers.values())):
        return True
    formats = {name: item for name, item in number_formats.items() if name in cells}
    if not markers and not _has_extreme_last_row(last_block, formats):
        return False
    sum_count, mean_count = _count_aggregates(read_blocks(), formats)
    if markers:
        return sum_count > 0 or mean_count > len(formats.keys() - markers.keys()) / 2
    return sum_count >= 1 + has_other_cells


def find_totals_row(rows: RowBatch, number_formats: Mapping[str, NumberFormat]) -> int | None:
    """Return the index of a table's totals row, which a row of means or a note may follow."""
    totals_index = None
    for index in reversed(range(rows.row_count)[-_MAX_FOOTER_ROWS:]):
        head = slice_rows(rows, 0, index + 1)
        if has_totals_row(head, partial(list, [head]), number_formats):
            totals_index = index
        cells = _get_last_cells(head).values()
        is_note = len(cells) == 1 and len(rows.columns) > 2
        if not is_note and not any(map(_is_marker, cells)):
            break
    return totals_index


def _get_last_cells(rows: RowBatch) -> dict[str, Any]:
    """Return those that are not missing, by column name."""
    last_row = slice_rows(rows, rows.row_count - 1, rows.row_count).columns
    return {name: cell for name, (cell,) in last_row.items() if not is_missing(cell)}


def _is_marker(cell: object) -> bool:
    if not isinstance(cell, str) or len(cell) >= _MAX_MARKER_LENGTH:
        return False
    return bool(_TOTALS_MARKER.fullmatch(cell) or _WEAK_MARKER.fullmatch(cell))


def _has_extreme_last_row(block: RowBatch, formats: Mapping[str, NumberFormat]) -> bool:
    """Whether it has the largest magnitude in at least half of the columns."""
    extreme_count = 0
    for name, number_format in formats.items():
        values = np.abs(np.nan_to_num(parse_numbers(block.columns[name], number_format).cells))
        extreme_count += int(values[-1] > values[:-1].max(initial=0))
    return 2 * extreme_count >= max(1, len(formats))


def _count_aggregates(
    blocks: Iterable[RowBatch], formats: Mapping[str, NumberFormat]
) -> tuple[int, int]:
    """Count the columns whose last value is the sum, and the mean, of their other values."""
    sums, value_counts, nonzero_counts, last_values = np.zeros((4, len(formats)))
    for block in blocks:
        for index, (name, number_format) in enumerate(formats.items()):
            values = np.asarray(parse_numbers(block.columns[name], number_format).cells)
            last_values[index] = values[-1] if np.isfinite(values[-1]) else np.nan
            values = values[np.isfinite(values)]
            sums[index] += values.sum()
            value_counts[index] += len(values)
            nonzero_counts[index] += np.count_nonzero(values)
    sums -= last_values

    def count_matches(aggregates: Array) -> int:
        is_close = np.abs(aggregates - last_values) < _RELATIVE_TOLERANCE * np.abs(last_values)
        return int(np.count_nonzero(is_close & (nonzero_counts > _MIN_ADDEND_COUNT)))

    return count_matches(sums), count_matches(sums / np.maximum(1, value_counts - 1))
