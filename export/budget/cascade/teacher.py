"""The checkpoint's outputs as a distillation target, for students and for heads."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmedge.export.budget.branch_outputs import BranchOutputs, HeadInput
from mmedge.export.budget.row_sample import RowSample
from mmedge.runtime.arrays import Array, Arrays
from mmedge.train.stage import CPU, Stage
from mmedge.train.tasks import TaskLoss
from mmedge.train.trainer.optimizer import ScheduledOptimizer

_REFIT_BATCH_SIZE, _REFIT_STEPS, _REFIT_LR = 256, 120, 3e-4


@dataclass(frozen=True)
class PredictionTeacher:
    head: Stage
    loss: TaskLoss
    rows: RowSample
    branch_outputs: Mapping[str, BranchOutputs]  # By branch name, in the head's input order.

    @property
    def refits_head(self) -> bool:
        return self.head.distillation_policy.allows_refit

    def sample_drop_masks(self, row_count: int, rng: np.random.Generator) -> Arrays:
        dropout = self.head.distillation_policy.branch_dropout
        return {name: rng.random(row_count) < dropout for name in self.branch_outputs}

    def compute_student_loss(
        self, branch_name: str, student_output: HeadInput, row_indices: Array, drop_masks: Arrays
    ) -> Tensor:
        pairs = (
            student_output
            if name == branch_name
            else outputs.gather_rows(row_indices, drop_masks[name])
            for name, outputs in self.branch_outputs.items()
        )
        outputs = self.head(*(tensor for pair in pairs for tensor in pair))[0]
        return self._compute_loss(outputs, row_indices, drop_masks)

    def refit_head(self, head: Stage, branch_outputs: Mapping[str, BranchOutputs]) -> None:
        """Train `head` in place on `branch_outputs`, which are keyed by source branch name."""
        rng = np.random.default_rng(0)
        parameters = list(head.requires_grad_().parameters())
        optimizer = ScheduledOptimizer(
            [(parameters, _REFIT_LR)], 0.0, CPU, is_mixed_precision=False
        )

        def compute_batch_loss() -> Tensor:
            row_indices = rng.integers(len(self.rows), size=_REFIT_BATCH_SIZE)
            drop_masks = self.sample_drop_masks(len(row_indices), rng)
            outputs = _run_head(head, branch_outputs, row_indices, drop_masks)
            return self._compute_loss(outputs, row_indices, drop_masks)

        for step in range(_REFIT_STEPS):
            optimizer.step(compute_batch_loss, step, _REFIT_STEPS)
        head.requires_grad_(False)

    def _compute_loss(self, outputs: Tensor, row_indices: Array, drop_masks: Arrays) -> Tensor:
        with torch.no_grad():
            teacher_outputs = _run_head(self.head, self.branch_outputs, row_indices, drop_masks)
        targets = self.rows.targets[row_indices]
        return self.loss.compute_distillation_loss(outputs, teacher_outputs, targets)


def _run_head(
    head: Stage, branch_outputs: Mapping[str, BranchOutputs], row_indices: Array, drop_masks: Arrays
) -> Tensor:
    inputs = [
        tensor
        for name, outputs in branch_outputs.items()
        for tensor in outputs.gather_rows(row_indices, drop_masks[name])
    ]
    outputs: Tensor = head(*inputs)[0]
    return outputs
