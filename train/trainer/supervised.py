"""End-to-end training on a prediction task's targets, for the training loop."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmedge.runtime.arrays import Array
from mmedge.runtime.preprocessing.buckets import PreparedBranch
from mmedge.runtime.system.threads import prefetch_items
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.batches import BatchLoader
from mmedge.train.tasks import TaskLoss

log = logging.getLogger(__name__)

_MAX_INFORMATIVE_LOSS_RATIO = 0.98
_SELECTION_GAIN_ROWS = 5
_TOLERANCE_ROWS = 6  # Scores that differ by this many rows' share are tied.

type LabeledBatch = tuple[dict[str, PreparedBranch], Array]


class SupervisedTask:
    """`model` maps a batch to relative logits. The epoch that is best by the metric is kept."""

    def __init__(
        self,
        model: nn.Module,
        loss: TaskLoss,
        batches: BatchLoader,
        targets: Array,
        splits: tuple[Sequence[int], Sequence[int]],
        batch_size: int,
        modality_dropout: float = 0.0,
    ) -> None:
        """`splits` are the training and validation row indices, in ascending order."""
        self.model, self.loss, self.batches, self.targets = model, loss, batches, targets
        self.train_rows, self.validation_rows = splits
        self.training_targets, self.validation_targets = (targets[rows] for rows in splits)
        self.batch_size, self.modality_dropout = batch_size, modality_dropout
        self.metric = "negative " * loss.task.is_loss + loss.task.metric
        self.prior = loss.compute_prior(self.training_targets)

    def compute_score_tolerance(self) -> float:
        """A few rows dominate the squared error of a small split, and would pick an early epoch."""
        if self.loss.task.name != "regression":
            return 0.0
        row_count = len(self.validation_rows)
        constant_score = self.fit_decision_rule(self.prior.expand(row_count, -1))[1]
        return _TOLERANCE_ROWS / row_count * (constant_score if self.loss.task.is_loss else 1)

    def sample_epoch(self, rng: np.random.Generator) -> Sequence[Array]:
        return self.batches.sample_epoch(self.train_rows, self.batch_size, rng)

    def prepare_batch(self, rows: Array, rng: np.random.Generator) -> LabeledBatch:
        samples = rng.random((len(self.batches.preprocessors), len(rows)))
        return self.batches.prepare_batch(rows, samples < self.modality_dropout), self.targets[rows]

    def compute_loss(self, batch: LabeledBatch) -> Tensor:
        inputs, targets = batch
        logits = self.model(inputs)
        return self.loss.compute_loss(logits + self.prior.to(logits.device), targets)

    def validate(self) -> tuple[float, float]:
        logits = self._compute_validation_logits() + self.prior
        task, score = self.fit_decision_rule(logits)
        loss = self.loss.compute_loss(logits, self.validation_targets).item()
        return float(np.nan_to_num(-score if task.is_loss else score)), loss

    @torch.no_grad()
    def _compute_validation_logits(self) -> Tensor:
        rng = np.random.default_rng(0)
        batch_rows = self.batches.sample_epoch(self.validation_rows, self.batch_size, rng)
        batches = prefetch_items(self.batches.prepare_batch(rows) for rows in batch_rows)
        logits = torch.cat([self.model(batch).cpu() for batch in batches])
        return logits[np.concatenate(batch_rows).argsort()]

    def calibrate(self) -> tuple[Tensor, Tensor, Tensor]:
        """The validation rows' relative logits, and the scale and shift that calibrate them."""
        logits = self._compute_validation_logits()
        return logits, *self.loss.fit_calibration(logits, self.validation_targets, self.prior)

    def fit_decision_rule(self, logits: Tensor) -> tuple[PredictionTask, float]:
        """From the validation rows' logits to the task with its rule, and its score on them."""
        outputs, targets = self.loss.to_outputs(logits).numpy(), self.validation_targets
        task = self.loss.task.fit_decision_rule(outputs, targets, self.training_targets)
        return task, task.compute_score(outputs, targets)

    def warn_if_uninformative(self, logits: Tensor) -> None:
        """Compare the validation rows' calibrated `logits` with a constant prediction."""
        candidates = logits, self.prior.expand_as(logits)
        loss, constant_loss = (
            self.loss.compute_loss(x, self.validation_targets) for x in candidates
        )
        # The epoch and the calibration were chosen on these rows, which flatters a small set.
        selection_gain = min(_SELECTION_GAIN_ROWS / len(logits), 0.2)
        if loss > (_MAX_INFORMATIVE_LOSS_RATIO - selection_gain) * constant_loss:
            score, constant_score = (self.fit_decision_rule(x)[1] for x in candidates)
            log.warning(
                f"The model is hardly better than a constant prediction: validation "
                f"{self.loss.task.metric} is {score:.4g}, against {constant_score:.4g}. Check that "
                "the input columns determine the label."
            )
