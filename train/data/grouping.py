"""Groups of rows that must be in the same split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mmedge.runtime.arrays import Array
from mmedge.runtime.row_matching.hashing import mix_hashes

NO_KEY = np.uint64(np.iinfo(np.uint64).max)
# Keys name their groups if there are at most this many per row.
_MAX_NAMING_KEYS_PER_ROW = 0.9


@dataclass(frozen=True)
class GroupConstraint:
    """Rows with the same key, a 64-bit hash, must be in the same split. NO_KEY joins no rows."""

    description: str
    keys: Array
    is_required: bool = False

    def count_unique_keys(self) -> int:
        return len(np.unique(self.keys[self.keys != NO_KEY], return_counts=True)[1])

    def count_keyed_rows(self) -> int:
        return int((self.keys != NO_KEY).sum())

    def select_rows(self, rows: Array) -> Self:
        return replace(self, keys=self.keys[rows])

    def restrict_to_splits(self, splits: Array) -> Self:
        """Return a constraint that joins rows only within one split."""
        keys = np.where(self.keys == NO_KEY, NO_KEY, self.keys + mix_hashes(splits))
        return replace(self, keys=keys)


def compute_groups(constraints: Sequence[GroupConstraint], row_count: int) -> Array:
    """Return each row's connected component under all `constraints`, numbered from 0."""
    edges = [np.empty((2, 0), np.intp)]
    for constraint in constraints:
        rows = np.flatnonzero(constraint.keys != NO_KEY)
        rows = rows[np.argsort(constraint.keys[rows])]
        neighbors = np.stack([rows[:-1], rows[1:]])
        edges.append(neighbors[:, np.equal(*constraint.keys[neighbors])])
    sources, targets = np.concatenate(edges, axis=1)
    graph = sparse.coo_array((np.ones(len(sources)), (sources, targets)), (row_count, row_count))
    groups: Array = connected_components(graph, directed=False)[1].astype(np.int64)
    return groups


def compute_group_minimums(values: Array, groups: Array) -> Array:
    minimums = np.full(groups.max() + 1, values.max())
    np.minimum.at(minimums, groups, values)
    return minimums


def hash_groups(groups: Array, constraints: Sequence[GroupConstraint], row_hashes: Array) -> Array:
    """A hash for each group that does not depend on row order, and rarely on added rows.

    It is the group's least key under the first constraint that has one, or else its least row hash.
    """
    hashes = compute_group_minimums(row_hashes, groups)
    for constraint in reversed(constraints):
        # Otherwise the first appended duplicate in a column of unique ids would change every hash.
        max_key_count = _MAX_NAMING_KEYS_PER_ROW * constraint.count_keyed_rows()
        if constraint.count_unique_keys() <= max_key_count:
            keys = compute_group_minimums(constraint.keys, groups)
            hashes = np.where(keys == NO_KEY, hashes, keys)
    return hashes
