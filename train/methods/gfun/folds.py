"""Cross-validation folds, from which the views make out-of-fold predictions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import TRAIN, VAL
from mmedge.train.data.dataset import Dataset
from mmedge.train.data.stratification import stratify_groups
from mmedge.train.tasks import TaskLoss, create_task_loss

FOLD_COUNT = 5
# The fold of the validation rows. Its model is fitted on all training rows, and is the one saved.
FINAL_FOLD = FOLD_COUNT
NO_FOLD = -1  # The fold of a training row that is never held out.
_MAX_HELD_OUT_ROWS = 50_000  # Applies to the training split and the validation split separately.


@dataclass(frozen=True)
class Folds:
    """Model `k` is fitted on the training rows outside fold `k`, and predicts the rows in it."""

    loss: TaskLoss
    targets: Array  # For each table row.
    fold_ids: Array  # [table rows]
    training_rows: Array
    held_out_rows: Array  # The training rows that have a fold, then the validation rows.
    prior: Tensor  # Of the training rows.

    @property
    def is_validation(self) -> Array:
        """A mask over `held_out_rows`."""
        mask: Array = self.fold_ids[self.held_out_rows] == FINAL_FOLD
        return mask

    def get_used_rows(self) -> Array:
        """The rows that a view is fitted on or predicts, in ascending order."""
        return np.union1d(self.training_rows, self.held_out_rows)

    def get_held_out_index(self) -> Array:
        """For each table row, its index in `held_out_rows`."""
        index = np.zeros(len(self.fold_ids), np.intp)
        index[self.held_out_rows] = np.arange(len(self.held_out_rows))
        return index

    def fit_calibration(self, logits: Array, rows: Array) -> tuple[Array, Array]:
        """The scale and shift that calibrate `logits`, fitted on the training rows in `rows`."""
        is_training = self.fold_ids[rows] != FINAL_FOLD
        training_logits, targets = (
            torch.tensor(logits[is_training]),
            self.targets[rows[is_training]],
        )
        scale, shift = self.loss.fit_calibration(training_logits, targets, self.prior)
        return scale.numpy(), shift.numpy()

    def to_outputs(self, logits: Array) -> Array:
        return self.loss.to_outputs(torch.from_numpy(logits)).numpy()


def build_folds(dataset: Dataset, seed: int) -> Folds:
    task, targets = dataset.require_label(), dataset.targets
    training_rows = np.array(dataset.get_split_indices(TRAIN))
    strata = np.unique(task.compute_strata(targets[training_rows]), return_inverse=True)[1]
    fold_ids = np.full(len(targets), FINAL_FOLD)
    fold_ids[training_rows] = _assign_folds(dataset.groups[training_rows], strata, seed)
    validation_rows = np.random.default_rng(seed).permutation(dataset.get_split_indices(VAL))
    validation_rows = np.sort(validation_rows[:_MAX_HELD_OUT_ROWS])
    held_out_rows = np.concatenate(
        [training_rows[fold_ids[training_rows] != NO_FOLD], validation_rows]
    )
    loss = create_task_loss(task)
    prior = loss.compute_prior(targets[training_rows])
    return Folds(loss, targets, fold_ids, training_rows, held_out_rows, prior)


def _assign_folds(groups: Array, labels: Array, seed: int) -> Array:
    held_out_fraction = min(1.0, _MAX_HELD_OUT_ROWS / len(labels))
    remainder = [1 - held_out_fraction] if held_out_fraction < 1 else []
    fractions = [*remainder, *[held_out_fraction / FOLD_COUNT] * FOLD_COUNT]
    fold_ids = stratify_groups(groups, labels, fractions, seed) - len(remainder)
    # If a fold held most of a class, its model would have almost no examples of that class.
    _, pair_index, pair_counts = np.unique(
        labels * (FOLD_COUNT + 1) + fold_ids, return_inverse=True, return_counts=True
    )
    return np.where(pair_counts[pair_index] > 0.75 * np.bincount(labels)[labels], NO_FOLD, fold_ids)
