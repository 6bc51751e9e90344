"""A random sample of one split of the training table, held in memory."""

from dataclasses import dataclass

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.tables.row_batch import RowBatch, select_rows
from mmedge.train.data.batches import find_unique_inputs, get_input_mask

BATCH_SIZE = 256
MIN_INDEPENDENT_ROWS = 200  # With fewer, a drop is indistinguishable from sampling noise.


@dataclass(frozen=True)
class RowSample:
    """The rows are shuffled, so that every prefix is an unbiased sample."""

    batch: RowBatch
    targets: Array
    strata: Array
    groups: Array

    def __len__(self) -> int:
        return self.batch.row_count

    def take_first(self, row_count: int) -> "RowSample":
        return self.take(np.arange(min(row_count, len(self))))

    def take(self, row_indices: Array) -> "RowSample":
        batch = select_rows(self.batch, row_indices.tolist())
        arrays = self.targets, self.strata, self.groups
        return RowSample(batch, *(array[row_indices] for array in arrays))

    def count_sufficient_rows(self) -> int:
        """The length of the prefix with 2 * MIN_INDEPENDENT_ROWS independent rows, or of all."""
        pairs = np.stack([self.strata, self.groups], axis=1)
        first_rows = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
        required_count = 2 * MIN_INDEPENDENT_ROWS
        return int(first_rows[required_count]) if len(first_rows) > required_count else len(self)

    def take_distinct_inputs(self, branch: Branch, row_count: int) -> "RowSample":
        """Return the first `row_count` rows with distinct, non-empty inputs for `branch`."""
        first_rows = self.find_distinct_inputs(branch)[0]
        is_present = get_input_mask(self.batch, branch.recipe.input_columns)[first_rows]
        return self.take(first_rows[is_present][:row_count])

    def find_distinct_inputs(self, branch: Branch) -> tuple[Array, Array]:
        """Return the first row of each distinct input of `branch`, and each row's input index."""
        return find_unique_inputs(self.batch, branch.recipe.input_columns)
