"""Multilabel: a sigmoid and a binary cross-entropy for each label."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mmedge.runtime.arrays import Array
from mmedge.train.tasks.protocol import TaskLoss

_MIN_PROBABILITY = 1e-6  # Near 1, FP32 resolves little more.


class MultilabelLoss(TaskLoss):
    def to_outputs(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def to_logits(self, outputs: Tensor) -> Tensor:
        # Not `(1 - outputs + minimum)`, whose constants a graph optimizer may fold in FP32.
        complements = (1 - outputs).clamp_min(_MIN_PROBABILITY)
        return outputs.clamp_min(_MIN_PROBABILITY).log() - complements.log()

    def compute_prior(self, targets: Array) -> Tensor:
        frequencies = (targets.sum(axis=0) + 0.5) / (len(targets) + 1)
        return torch.tensor(frequencies, dtype=torch.float32).logit()

    def compute_row_losses(self, logits: Tensor, targets: Array) -> Tensor:
        return _sum_cross_entropies(logits, logits.new_tensor(targets))

    def _compute_divergence(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        soft_targets = teacher_logits.sigmoid()
        entropies = _sum_cross_entropies(teacher_logits, soft_targets)
        return (_sum_cross_entropies(student_logits, soft_targets) - entropies).mean()


def _sum_cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(-1)
