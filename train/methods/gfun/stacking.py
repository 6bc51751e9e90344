"""Fitting the meta-classifier on the views' out-of-fold posteriors."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.privacy import MIN_SHARING_ROWS
from mmedge.runtime.system.console import format_table
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.batches import sample_shuffled_batches
from mmedge.train.data.stratification import count_independent_rows
from mmedge.train.methods.gfun.context import StackingContext
from mmedge.train.methods.gfun.folds import Folds
from mmedge.train.methods.gfun.meta_classifier import MetaClassifier
from mmedge.train.methods.gfun.model import GFun
from mmedge.train.methods.gfun.probes import split_into_chunks
from mmedge.train.stage import HEAD

log = logging.getLogger(__name__)

# Precisions of Gaussian priors, relative to the loss summed over independent rows.
_MIXING_PRECISION, _TRUST_PRECISION = 200.0, 4.0
_MIN_LOSS_REDUCTION = 0.01  # As a fraction of the validation loss of the prior.


def fit_meta_classifier(
    model: GFun, posteriors: Array, context: StackingContext, is_cross_validated: bool
) -> PredictionTask:
    """Return the task with its decision rule.

    `posteriors` are [held-out rows, views, width], and NaN where a view has no prediction.
    `is_cross_validated` says whether every view predicted the held-out training rows.
    """
    head, folds = model.stages[HEAD], context.folds
    assert isinstance(head, MetaClassifier)
    head.frequencies.copy_(folds.loss.to_outputs(folds.prior))
    targets, validation = folds.targets[folds.held_out_rows], np.flatnonzero(folds.is_validation)
    training = validation
    if is_cross_validated and _has_enough_fold_rows(folds):
        training = np.flatnonzero(~folds.is_validation)
    report_rows = [
        (branch.modality, *_format_score(folds, targets[validation], posteriors[validation, index]))
        for index, branch in enumerate(model.branches)
    ]
    strata = folds.loss.task.compute_strata(targets[training])
    groups = context.run.dataset.groups[folds.held_out_rows[training]]
    task = _StackingTask(
        head,
        posteriors,
        targets,
        folds.prior,
        splits=(training, validation),
        independent_row_count=count_independent_rows(strata, groups),
        batch_size=context.linear_settings.batch_size,
        view_dropout=context.settings.view_dropout,
    )
    context.fit_linear_module(head, task, HEAD)
    logits = task.predict_validation_rows()
    scale, shift = folds.loss.fit_calibration(logits, targets[validation], folds.prior)
    head.scale.copy_(scale)
    head.shift.copy_(shift)
    outputs = folds.loss.to_outputs(logits * scale + shift).numpy()
    report_rows.append(("all views", *_format_score(folds, targets[validation], outputs)))
    log.info(format_table(("view", "validation rows", folds.loss.task.metric), report_rows))
    _warn_if_uninformative(folds, logits, targets[validation])
    return _fit_decision_rule(folds, targets[validation], outputs)


def _warn_if_uninformative(folds: Folds, relative_logits: Tensor, targets: Array) -> None:
    loss, prior_loss = (
        folds.loss.compute_loss(logits + folds.prior, targets).item()
        for logits in (relative_logits, torch.zeros_like(relative_logits))
    )
    if prior_loss - loss < _MIN_LOSS_REDUCTION * abs(prior_loss):
        log.warning(
            f"The views predict the validation rows no better than a constant: a loss of "
            f"{loss:.3f}, against {prior_loss:.3f}. Add rows or views. The word views use only "
            f"terms that are in at least {MIN_SHARING_ROWS} training rows."
        )


def _has_enough_fold_rows(folds: Folds) -> bool:
    """Few training rows have a fold if most of each class is a single group."""
    validation_count = int(folds.is_validation.sum())
    fold_row_count = len(folds.held_out_rows) - validation_count
    return fold_row_count >= min(len(folds.training_rows), validation_count) / 2


def _fit_decision_rule(folds: Folds, targets: Array, outputs: Array) -> PredictionTask:
    return folds.loss.task.fit_decision_rule(outputs, targets, folds.targets[folds.training_rows])


def _format_score(folds: Folds, targets: Array, outputs: Array) -> tuple[str, str]:
    """The number of rows that have `outputs`, and their score under a rule of their own."""
    if not (has_outputs := ~np.isnan(outputs[:, 0])).any():
        return "0", "-"
    targets, outputs = targets[has_outputs], outputs[has_outputs]
    score = _fit_decision_rule(folds, targets, outputs).compute_score(outputs, targets)
    return f"{len(targets):,}", f"{score:.4f}"


class _StackingTask:
    metric = "log-likelihood"

    def __init__(
        self,
        head: MetaClassifier,
        posteriors: Array,
        targets: Array,
        prior: Tensor,
        splits: tuple[Array, Array],
        independent_row_count: int,
        batch_size: int,
        view_dropout: float,
    ) -> None:
        """`splits` are the training and validation indices into `posteriors` and `targets`.

        The NaNs in `posteriors` are replaced in place.
        """
        self.head, self.targets, self.prior = head, targets, prior
        self.view_mask = torch.tensor(~np.isnan(posteriors[..., 0])).float()
        self.posteriors = torch.from_numpy(posteriors).nan_to_num_()
        self.training_rows, self.validation_rows = splits
        self.independent_row_count, self.batch_size = independent_row_count, batch_size
        self.view_dropout = view_dropout

    def sample_epoch(self, rng: np.random.Generator) -> Sequence[Array]:
        return sample_shuffled_batches(self.training_rows, self.batch_size, rng)

    def prepare_batch(self, rows: Array, rng: np.random.Generator) -> tuple[Array, Tensor]:
        keep_mask = rng.random((len(rows), self.view_mask.shape[1])) >= self.view_dropout
        return rows, self.view_mask[rows] * torch.tensor(keep_mask)

    def compute_loss(self, batch: tuple[Array, Tensor]) -> Tensor:
        head, (rows, view_mask) = self.head, batch
        logits = head.compute_logits(self.posteriors[rows], view_mask) + self.prior
        squared_norm = sum(parameter.square().sum() for parameter in (head.trust, head.bias))
        penalty = _MIXING_PRECISION * head.mixing.square().sum() + _TRUST_PRECISION * squared_norm
        loss = head.loss.compute_loss(logits, self.targets[rows])
        return loss + penalty / 2 / self.independent_row_count

    def validate(self) -> tuple[float, float]:
        logits = self.predict_validation_rows() + self.prior
        loss = self.head.loss.compute_loss(logits, self.targets[self.validation_rows]).item()
        return -loss, loss

    @torch.no_grad()
    def predict_validation_rows(self) -> Tensor:
        """Their relative logits."""
        logits = [
            self.head.compute_logits(self.posteriors[rows], self.view_mask[rows])
            for rows in split_into_chunks(self.validation_rows)
        ]
        return torch.cat(logits)
