"""Classification: softmax and cross-entropy.

Learning relative logits is logit adjustment. For balanced accuracy, it has the same optimum as
weighting rows by class, with less noisy gradients, and the probabilities stay calibrated.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.train.stage import to_log_probabilities
from mmedge.train.tasks.protocol import TaskLoss

_DISTILLATION_TEMPERATURE = 2.0
_MIN_POSTERIOR_RATIO = 1e-3  # The lower bound on a posterior as evidence, relative to the prior.


class ClassificationLoss(TaskLoss):
    task: ClassificationTask

    def to_outputs(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def to_logits(self, outputs: Tensor) -> Tensor:
        return to_log_probabilities(outputs)

    def compute_prior(self, targets: Array) -> Tensor:
        """The log frequencies. A class without rows gets a pseudocount of 0.5."""
        counts = np.bincount(targets, minlength=self.task.output_width).clip(min=0.5)
        return torch.tensor(counts / counts.sum(), dtype=torch.float32).log()

    def compute_row_losses(self, logits: Tensor, targets: Array) -> Tensor:
        labels = torch.tensor(targets, device=logits.device)
        return F.cross_entropy(logits, labels, reduction="none")

    def _compute_divergence(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """The KL divergence, after the class weights of the decision rule."""
        log_weights = student_logits.new_tensor(self.task.weights).log()
        student, teacher = (
            ((logits + log_weights) / _DISTILLATION_TEMPERATURE).log_softmax(-1)
            for logits in (student_logits, teacher_logits)
        )
        divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return divergence * _DISTILLATION_TEMPERATURE**2

    def compute_evidence(self, outputs: Tensor, prior_outputs: Tensor) -> Tensor:
        evidence = (outputs / prior_outputs + _MIN_POSTERIOR_RATIO).log()
        return evidence - evidence.mean(-1, keepdim=True)
