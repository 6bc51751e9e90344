"""Running one branch on a row sample: its output vectors, and the time per row."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mmedge.export.budget.row_sample import BATCH_SIZE, RowSample
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.preprocessing.buckets import BucketLimit, PreparedBranch
from mmedge.runtime.tables.row_batch import select_rows

type HeadInput = tuple[Tensor, Tensor]  # One branch's vectors and index.


@dataclass(frozen=True, eq=False)
class BranchOutputs:
    vectors: Array
    index: Array  # Each row's 1-based index into `vectors`; 0 if the row has no input.
    seconds_per_row: float  # Assuming that no two rows share an input.

    def gather_rows(self, row_indices: Array, drop_mask: Array | None = None) -> HeadInput:
        """Rows where `drop_mask` is true are given to the head as having no input."""
        index = self.index[row_indices]
        if drop_mask is not None:
            index = np.where(drop_mask, 0, index)
        is_present = index > 0
        vectors = self.vectors[index[is_present] - 1]
        return torch.tensor(vectors), torch.tensor(is_present.cumsum(dtype=np.int32) * is_present)


def gather_head_inputs(branch_outputs: Iterable[BranchOutputs]) -> list[Tensor]:
    """Return a head's positional inputs for all rows."""
    return [
        tensor
        for outputs in branch_outputs
        for tensor in outputs.gather_rows(np.arange(len(outputs.index)))
    ]


def _prepare_batches(
    branch: Branch, model_directory: Path, rows: RowSample, limit: BucketLimit
) -> Iterator[tuple[Array, PreparedBranch]]:
    """Preprocess each distinct input once. Yield each batch with its row indices."""
    preprocessor = branch.recipe.load_preprocessor(model_directory)
    first_rows, _ = rows.find_distinct_inputs(branch)
    for start in range(0, len(first_rows), BATCH_SIZE):
        row_indices = first_rows[start : start + BATCH_SIZE]
        yield (
            row_indices,
            preprocessor.prepare_inputs(select_rows(rows.batch, row_indices.tolist()), limit),
        )


def prepare_buckets(
    branch: Branch, model_directory: Path, rows: RowSample, limit: BucketLimit
) -> list[Arrays]:
    batches = _prepare_batches(branch, model_directory, rows, limit)
    return [bucket for _, prepared in batches for bucket in prepared.buckets]


def compute_branch_outputs(
    branch: Branch, model_directory: Path, backend: Backend, rows: RowSample
) -> BranchOutputs:
    """On a GPU backend the vectors stay in device memory, so only the timing is valid."""
    vectors, vector_count = [np.zeros((0, branch.width), np.float32)], 0
    index = np.zeros(len(rows), np.int32)
    start_time = time.perf_counter()
    for row_indices, prepared in _prepare_batches(
        branch, model_directory, rows, backend.bucket_limit
    ):
        index[row_indices] = np.where(prepared.index, prepared.index + vector_count, 0)
        vector_count += int(prepared.index.max())
        if prepared.buckets:
            with backend.open_session() as session:
                output = session.encode(branch.stages, prepared.buckets)
            vectors += [output] if isinstance(output, np.ndarray) else []
    elapsed = time.perf_counter() - start_time
    first_rows, input_indices = rows.find_distinct_inputs(branch)
    index = index[first_rows[input_indices]]
    seconds_per_row = elapsed / max(vector_count, 1) * (index > 0).sum() / max(len(rows), 1)
    return BranchOutputs(np.concatenate(vectors), index, seconds_per_row)
