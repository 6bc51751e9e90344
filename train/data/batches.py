"""Sampling training batches, and preparing them with the runtime's preprocessors."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.buckets import (
    SINGLE_BUCKET,
    BucketLimit,
    PreparedBranch,
    deduplicate_keys,
)
from mmedge.runtime.tables.row_batch import RowBatch, select_rows

_MIN_STEPS_PER_EPOCH = 60
_SORT_POOL_BATCHES = 16  # The rows of this many batches are sorted by text length together.
_MAX_RUN_LENGTH = 4  # Up to this many rows with the same image are adjacent, to encode it once.


def sample_shuffled_batches(
    row_indices: Array, batch_size: int, rng: np.random.Generator
) -> list[Array]:
    """Sample an epoch for a cheap model. A small table repeats, to reach a minimum step count."""
    step_count = math.ceil(len(row_indices) / batch_size)
    return [
        batch
        for _ in range(math.ceil(_MIN_STEPS_PER_EPOCH / step_count))
        for batch in np.array_split(rng.permutation(row_indices), step_count)
    ]


def get_input_mask(rows: RowBatch, column_names: Sequence[str]) -> Array:
    """Return a mask of the rows that have a value in any of these text or media columns."""
    inputs = zip(*(rows.columns[name] for name in column_names), strict=True)
    return np.fromiter(map(any, inputs), bool, rows.row_count)


def find_unique_inputs(rows: RowBatch, column_names: Sequence[str]) -> tuple[Array, Array]:
    """Return the first row of each unique input and the inverse indices, as `np.unique` does."""
    inputs = zip(*(rows.columns[name] for name in column_names), strict=True)
    inverse = deduplicate_keys(inputs)[1] - 1
    return np.unique(inverse, return_index=True)[1], inverse


class BatchLoader:
    """Samples batches of row indices, and preprocesses their rows for each branch."""

    def __init__(
        self,
        rows: RowBatch,
        branches: Sequence[Branch],
        model_directory: Path,
        bucket_limit: BucketLimit = SINGLE_BUCKET,
    ) -> None:
        self._rows, self._bucket_limit = rows, bucket_limit
        self.preprocessors = {
            branch.name: branch.recipe.load_preprocessor(model_directory) for branch in branches
        }
        recipes = [branch.recipe for branch in branches]
        self._text_lengths = np.zeros(rows.row_count)
        for name in (
            name for recipe in recipes if recipe.kind == "text" for name in recipe.input_columns
        ):
            self._text_lengths += [len(cell) for cell in rows.columns[name]]
        image_columns = [
            recipe.input_columns[0] for recipe in recipes if recipe.kind in ("image", "video")
        ]
        self._images = rows.columns[image_columns[0]] if image_columns else [None] * rows.row_count

    def sample_epoch(
        self, row_indices: Sequence[int], batch_size: int, rng: np.random.Generator
    ) -> list[Array]:
        """Return shuffled batches that contain each row once, grouped by similar text length."""
        runs: list[list[int]] = []
        open_runs: dict[object, list[int]] = {}
        for row in rng.permutation(row_indices).tolist():
            image = self._images[row]
            if image is None or image not in open_runs or len(open_runs[image]) == _MAX_RUN_LENGTH:
                open_runs[image] = []
                runs.append(open_runs[image])
            open_runs[image].append(row)
        runs = [runs[i] for i in rng.permutation(len(runs))]
        pool_size = batch_size * _SORT_POOL_BATCHES
        pools = (runs[start : start + pool_size] for start in range(0, len(runs), pool_size))
        row_order = [
            row
            for pool in pools
            for run in sorted(pool, key=lambda run: self._text_lengths[run].max())
            for row in run
        ]
        batches = np.array_split(np.array(row_order), math.ceil(len(row_order) / batch_size))
        return [batches[i] for i in rng.permutation(len(batches))]

    def prepare_batch(
        self, row_indices: Array, drop_mask: Array | None = None
    ) -> dict[str, PreparedBranch]:
        """Preprocess rows by branch. `drop_mask[branch, row]` marks that input as missing."""
        batch = {}
        for i, (name, preprocessor) in enumerate(self.preprocessors.items()):
            keep_mask = np.ones(len(row_indices), bool) if drop_mask is None else ~drop_mask[i]
            kept_rows = select_rows(self._rows, row_indices[keep_mask].tolist())
            prepared = preprocessor.prepare_inputs(kept_rows, self._bucket_limit)
            if prepared.errors:
                error = min(prepared.errors.values())
                raise MmedgeError(f"A file changed during training: {error}")
            index = np.zeros(len(row_indices), np.int32)
            index[keep_mask] = prepared.index
            batch[name] = PreparedBranch(index, prepared.buckets)
        return batch
