"""What training and distillation need from a task.

*Logits* are a head's values before its activation. *Relative* logits are those minus the prior: a
model learns these, so that it starts from the best constant prediction.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.protocol import PredictionTask

_LABEL_LOSS_WEIGHT = 0.5  # In distillation, relative to the divergence from the teacher.
_CALIBRATION_PENALTY = 2.0  # On the squared parameters, relative to the loss summed over rows.


@dataclass(frozen=True)
class TaskLoss(ABC):
    scale_shape: ClassVar[tuple[int, ...]] = ()  # Of a calibration's scale. It broadcasts.

    task: PredictionTask

    @abstractmethod
    def to_outputs(self, logits: Tensor) -> Tensor:
        """The activation. It is part of an exported head."""

    @abstractmethod
    def to_logits(self, outputs: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_prior(self, targets: Array) -> Tensor:
        """The logits of the best constant prediction."""

    @abstractmethod
    def compute_row_losses(self, logits: Tensor, targets: Array) -> Tensor:
        """From [rows, width] to [rows]."""

    @abstractmethod
    def _compute_divergence(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor: ...

    def compute_loss(self, logits: Tensor, targets: Array) -> Tensor:
        return self.compute_row_losses(logits, targets).mean()

    def compute_distillation_loss(
        self, student_outputs: Tensor, teacher_outputs: Tensor, targets: Array
    ) -> Tensor:
        student_logits = self.to_logits(student_outputs)
        divergence = self._compute_divergence(student_logits, self.to_logits(teacher_outputs))
        return divergence + _LABEL_LOSS_WEIGHT * self.compute_loss(student_logits, targets)

    def compute_evidence(self, outputs: Tensor, prior_outputs: Tensor) -> Tensor:
        """The relative logits of `outputs`, in a form that can be summed over models."""
        return self.to_logits(outputs) - self.to_logits(prior_outputs)

    def fit_calibration(
        self, relative_logits: Tensor, targets: Array, prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift that map `relative_logits` to calibrated logits."""
        return fit_affine_map(
            relative_logits, prior, lambda logits: self.compute_row_losses(logits, targets)
        )

    def match_outputs(self, outputs: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift of `to_logits(outputs)` that best match `reference`.

        By default, `reference` holds probabilities, which serve as soft targets.
        """
        logits, soft_targets = self.to_logits(outputs), reference.numpy()
        center = logits.mean(0)
        scale, shift = fit_affine_map(
            logits - center, center, lambda x: self.compute_row_losses(x, soft_targets)
        )
        return scale, shift - scale * center


def fit_affine_map(
    values: Tensor, prior: Tensor, compute_row_losses: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """A scalar scale and a shift like `prior`, with L2 penalties toward 1 and toward `prior`."""
    log_scale = torch.zeros((), requires_grad=True)
    offset = torch.zeros_like(prior, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, offset], max_iter=50, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        losses = compute_row_losses(values.detach() * log_scale.exp() + prior + offset)
        penalty = _CALIBRATION_PENALTY * (log_scale.square() + offset.square().sum())
        loss = (losses.sum() + penalty) / max(len(values), 1)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return log_scale.detach().exp(), prior + offset.detach()
