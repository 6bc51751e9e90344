"""A cache of media vectors, so that a file repeated across one call's batches is encoded once."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.media.references import InMemoryImage, Media, compute_content_hash
from mmedge.runtime.tables.row_batch import RowBatch

_MAX_ELEMENT_COUNT = 1 << 22  # 16 MB. There is no eviction: a full cache accepts no new entries.


@dataclass(frozen=True)
class CacheLookup:
    keys: list[Hashable | None]  # By row.
    vectors: dict[int, Array]  # The cache hits, by row.

    def merge_index(self, miss_index: Array) -> Array:
        """The batch's index, with the cached vectors appended to the newly encoded ones."""
        index = miss_index.copy()
        index[list(self.vectors)] = miss_index.max() + 1 + np.arange(len(self.vectors))
        return index


class MediaCache:
    def __init__(self) -> None:
        self._vectors: dict[Hashable, Array] = {}
        self._element_count = 0

    def split_batch(
        self, branch_name: str, column: str, row_batch: RowBatch
    ) -> tuple[RowBatch, CacheLookup]:
        """The column with each cache hit replaced by None, and the hits."""
        cells = row_batch.columns[column]
        keys = [_get_cache_key(branch_name, cell) for cell in cells]
        hits = {row: self._vectors[key] for row, key in enumerate(keys) if key in self._vectors}
        misses = [None if row in hits else cell for row, cell in enumerate(cells)]
        return RowBatch(row_batch.row_count, {column: misses}), CacheLookup(keys, hits)

    def store_vectors(self, lookup: CacheLookup, vectors: Array, index: Array) -> None:
        if self._element_count < _MAX_ELEMENT_COUNT:
            for key, vector_index in zip(lookup.keys, index.tolist(), strict=True):
                if key and vector_index and key not in self._vectors:
                    self._vectors[key] = vectors[vector_index - 1].copy()
                    self._element_count += max(256, vectors.shape[1])


def _get_cache_key(branch_name: str, cell: Media | None) -> Hashable | None:
    if cell is None or isinstance(cell, InMemoryImage):
        return None
    return branch_name, cell if isinstance(cell, Path) else compute_content_hash(cell)
