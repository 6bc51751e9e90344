"""Exact nearest neighbors by inner product, over a gallery that is read in blocks."""

from collections.abc import Iterable

import numpy as np

from mmedge.runtime.arrays import Array

_SCORES_PER_MATMUL = 1 << 20  # Small enough to stay in the CPU cache.


def find_nearest_neighbors(queries: Array, gallery: Iterable[Array], k: int) -> tuple[Array, Array]:
    """The highest scores and their row indices, both [queries, k]. Ties are ordered by index.

    A row of NaN matches nothing. If there are fewer than `k` matches, the other indices are -1.
    """
    top_k = _TopKAccumulator(len(queries), k)
    chunk_size, block_start = max(256, _SCORES_PER_MATMUL // max(1, len(queries))), 0
    buffer = np.empty((chunk_size, len(queries)), np.float32)
    transposed_queries = np.ascontiguousarray(queries.T)
    for block in gallery:
        for offset in range(0, len(block), chunk_size):
            chunk = block[offset : offset + chunk_size]
            scores = np.matmul(chunk, transposed_queries, out=buffer[: len(chunk)])
            top_k.add_scores(scores, block_start + offset)
        block_start += len(block)
    top_k.merge_pending()
    return top_k.scores, top_k.indices


class _TopKAccumulator:
    """Few scores exceed a query's k-th best so far, so those are buffered and merged in bulk."""

    def __init__(self, query_count: int, k: int) -> None:
        self.scores = np.full((query_count, k), -np.inf, np.float32)
        self.indices = np.full((query_count, k), -1, np.int64)
        self._thresholds = self.scores[:, -1].copy()
        self._pending: list[tuple[Array, Array, Array]] = []

    def add_scores(self, scores: Array, first_row: int) -> None:
        """`scores` are [gallery rows, queries]."""
        k, is_candidate = self.scores.shape[1], scores > self._thresholds
        flat_indices = np.flatnonzero(is_candidate)
        if len(flat_indices) > 4 * self.scores.size:  # At the start, without thresholds.
            kth_scores = np.partition(np.where(is_candidate, scores, -np.inf), -k, axis=0)[-k]
            is_candidate &= scores >= kth_scores
            flat_indices = np.flatnonzero(is_candidate)
        row_indices, query_indices = np.divmod(flat_indices, scores.shape[1])
        self._pending.append((query_indices, row_indices + first_row, scores.ravel()[flat_indices]))
        if sum(len(candidates[0]) for candidates in self._pending) >= self.scores.size // 2:
            self.merge_pending()

    def merge_pending(self) -> None:
        query_count, k = self.scores.shape
        current = np.repeat(np.arange(query_count), k), self.indices.ravel(), self.scores.ravel()
        query_indices, row_indices, scores = map(
            np.concatenate, zip(current, *self._pending, strict=True)
        )
        order = np.lexsort((-scores, query_indices))  # Stable, and rows arrive in order.
        starts = np.searchsorted(query_indices[order], np.arange(query_count))
        selected = order[starts[:, None] + np.arange(k)]
        self.scores, self.indices, self._pending = scores[selected], row_indices[selected], []
        self._thresholds = self.scores[:, -1].copy()
