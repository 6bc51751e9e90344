"""Deciding whether a table is the training table, and which of its rows is which."""

from typing import NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import DataSplits
from mmedge.runtime.row_matching.hash_index import NO_ROW, IndexMatch

_MIN_PAIRED_FRACTION = 0.8  # Of an index's buckets, in a table that is the training table.
_MIN_RELIABLE_FRACTION = 0.5  # Below it, many of the paired buckets are so by chance.


class TableFingerprint(NamedTuple):
    """What a table is compared by. Each array has one entry per row."""

    hashes: Array  # [rows, indexes]
    target_hashes: Array  # They only order the rows whose inputs are equal.
    sketch_values: Array

    def select_rows(self, rows: Array | slice) -> "TableFingerprint":
        return TableFingerprint(*(array[rows] for array in self))


def find_row_indices(splits: DataSplits, table: TableFingerprint) -> Array:
    """Each row's index in the training table, or for a bundle that of a row in the same split.

    Unless `table` is the training table or a part of it, every index is NO_ROW.
    """
    row_count = len(splits.parts)
    prefix_indices = _match_whole_table(splits, table.select_rows(slice(row_count)))
    if prefix_indices is None:
        return _match_changed_table(splits, table)
    appended = table.select_rows(slice(row_count, None))
    if splits.indexes[0].is_subset(appended.hashes[:, 0]):  # They are copies.
        return np.concatenate([prefix_indices, find_row_indices(splits, appended)])
    return np.concatenate([prefix_indices, np.full(len(appended.hashes), NO_ROW)])


def _match_whole_table(splits: DataSplits, table: TableFingerprint) -> Array | None:
    """Return None unless `table` has exactly the training rows, though cells may differ."""
    if len(table.hashes) != len(splits.parts):
        return None
    best = _match_indexes(splits, table)[0]
    if best.paired_fraction == 1:
        return best.row_indices
    # The sketch would overlook a few moved rows.
    is_moved = best.is_paired & (splits.parts[best.row_indices] != splits.parts)
    if best.paired_fraction >= _MIN_PAIRED_FRACTION and is_moved.any():
        return None
    has_same_order = splits.sketch and splits.sketch.matches(table.sketch_values)
    return np.arange(len(splits.parts)) if has_same_order else None


def _match_changed_table(splits: DataSplits, table: TableFingerprint) -> Array:
    """For a table with added, removed or edited rows. A doubtful row counts as trained on."""
    matches, row_indices = _match_indexes(splits, table), np.full(len(table.hashes), NO_ROW)
    if matches[0].paired_fraction < _MIN_PAIRED_FRACTION:
        return next((match.row_indices for match in matches if match.is_subset), row_indices)
    # A row with an edited cell is paired only by an index that omits the cell's column.
    _assign_paired_rows(row_indices, np.arange(len(row_indices)), matches)
    # Added rows upset the counts of a bundle's wide buckets, but the exact index rules out most.
    exact_index, exact_hashes = splits.indexes[0], table.hashes[:, 0]
    rows = np.flatnonzero(exact_index.contains(exact_hashes))
    _assign_paired_rows(row_indices, rows, _match_indexes(splits, table.select_rows(rows)))
    is_assigned = row_indices != NO_ROW
    is_added = exact_index.is_bucket_filled(exact_hashes, exact_hashes[is_assigned])
    return np.where(is_assigned | is_added, row_indices, matches[0].row_indices)


def _match_indexes(splits: DataSplits, table: TableFingerprint) -> list[IndexMatch]:
    """Best first. The indexes after one that pairs every bucket are skipped."""
    matches = []
    for index, hashes in zip(splits.indexes, table.hashes.T, strict=True):
        matches.append(index.match_rows(hashes, table.target_hashes, splits.parts))
        if matches[-1].paired_fraction == 1:
            break
    return sorted(matches, key=lambda match: -match.paired_fraction)


def _assign_paired_rows(row_indices: Array, rows: Array, matches: list[IndexMatch]) -> None:
    """Fill the NO_ROW entries of `row_indices[rows]` from the first of `matches` that can."""
    for match in matches:
        if match.paired_fraction >= _MIN_RELIABLE_FRACTION:
            is_filled = match.is_paired & (row_indices[rows] == NO_ROW)
            row_indices[rows[is_filled]] = match.row_indices[is_filled]
