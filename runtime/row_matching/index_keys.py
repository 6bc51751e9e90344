"""What each index of a training table hashes. Together they tolerate the usual edits of a table."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.row_matching.hashing import combine_hashes, hash_numbers
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch

UNROUNDED = -1
_ROUNDED_DECIMALS = range(4)
_MAX_OMITTED_COLUMN_SETS = 8


class IndexKey(NamedTuple):
    """The columns that are hashed, and the decimal places that their numbers are rounded to."""

    column_mask: Array
    decimals: int = UNROUNDED

    def hash_rows(
        self, batch: RowBatch, columns: Sequence[ColumnSpec], cell_hashes: Array
    ) -> Array:
        """`cell_hashes` are those of `columns` in `batch`."""
        if self.decimals != UNROUNDED:
            indices = [index for index, column in enumerate(columns) if column.kind == "number"]
            numbers = np.array([batch.columns[columns[index].name] for index in indices], float)
            cell_hashes = cell_hashes.copy()
            with np.errstate(over="ignore"):
                rounded = numbers.round(self.decimals).astype(np.float32)
            cell_hashes[:, indices] = hash_numbers(rounded).T
        return combine_hashes(cell_hashes[:, self.column_mask])


def list_subset_keys(column_count: int) -> list[IndexKey]:
    """One for every non-empty set of columns, starting with all of them."""
    masks = product([True, False], repeat=column_count)
    return [IndexKey(np.array(mask)) for mask in masks if any(mask)]


def list_index_keys(columns: Sequence[ColumnSpec]) -> list[IndexKey]:
    """All columns, exact and then rounded; all but each, or each eighth; all but the numbers."""
    if columns[0].optional:
        return list_subset_keys(len(columns))
    kinds = np.array([column.kind for column in columns])
    all_decimals = [UNROUNDED, *(_ROUNDED_DECIMALS if "number" in kinds else ())]
    column_sets = np.arange(len(columns)) % _MAX_OMITTED_COLUMN_SETS
    masks = [*(column_sets != index for index in np.unique(column_sets)), kinds != "number"]
    # Dates alone identify no table: another log of the same period has them too.
    masks = [mask for mask in masks if (kinds[mask] != "date").any()]
    return [IndexKey(np.ones(len(columns), bool), decimals) for decimals in all_decimals] + [
        IndexKey(mask) for mask in masks
    ]
