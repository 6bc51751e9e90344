"""Retrieval metrics: the rank of a row's target modality, queried by one or both of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Embedding

MISSING_RANK = -1  # The row has no query or no target.
_RECALL_CUTOFFS = (1, 5, 10)
_MAX_SCORES_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class RetrievalDirection:
    query: Embedding
    target: Embedding

    def __str__(self) -> str:
        return f"{self.query.name}->{self.target.name}"


def list_retrieval_directions(embeddings: Sequence[Embedding]) -> list[RetrievalDirection]:
    return [
        RetrievalDirection(query, target)
        for query in embeddings
        for target in embeddings
        if len(target.branches) == 1 and target.branches[0] not in query.branches
    ]


def compute_retrieval_ranks(queries: Array, targets: Array, target_keys: Array) -> Array:
    """Count the other targets that score at least as high as each row's correct target.

    Rows with equal `target_keys` share a target.
    """
    target_rows = np.flatnonzero(~np.isnan(targets[:, 0]))
    _, first_indices, gallery_indices = np.unique(
        target_keys[target_rows], return_index=True, return_inverse=True
    )
    gallery, ranks = targets[target_rows[first_indices]], np.full(len(queries), MISSING_RANK)
    chunk_size = max(1, _MAX_SCORES_PER_CHUNK // max(1, len(gallery)))
    for start in range(0, len(target_rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        row_indices = target_rows[chunk]
        scores = queries[row_indices] @ gallery.T
        correct_scores = scores[np.arange(len(row_indices)), gallery_indices[chunk]]
        # Every comparison with a NaN query is false, which gives MISSING_RANK.
        ranks[row_indices] = (scores >= correct_scores[:, None]).sum(axis=1) - 1
    return ranks


def compute_ranks_by_direction(
    embeddings: Sequence[Embedding], vectors: Mapping[str, Array], target_keys: Mapping[str, Array]
) -> dict[str, Array]:
    """Return the ranks by direction. `vectors` and `target_keys` are keyed by embedding name."""
    return {
        str(direction): compute_retrieval_ranks(
            vectors[direction.query.name],
            vectors[direction.target.name],
            target_keys[direction.target.name],
        )
        for direction in list_retrieval_directions(embeddings)
    }


def compute_recalls(ranks: Array) -> dict[str, Any]:
    ranks = ranks[ranks != MISSING_RANK]
    metrics = {f"r{k}": float((ranks < k).mean()) if len(ranks) else None for k in _RECALL_CUTOFFS}
    return {**metrics, "rows": len(ranks)}
