"""Distilling a pruned branch, the student, from the checkpoint on training rows."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.export.budget.branch_outputs import BranchOutputs, HeadInput
from mmedge.export.budget.row_sample import RowSample
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.preprocessing.buckets import PreparedBranch
from mmedge.runtime.system.threads import prefetch_items
from mmedge.train.data.batches import BatchLoader
from mmedge.train.encoders.pretrained import find_backbone_parameters
from mmedge.train.encoders.pruning import PruningConfig
from mmedge.train.stage import CPU, Stage, run_branch_stages
from mmedge.train.trainer.optimizer import ScheduledOptimizer
from mmedge.train.trainer.progress import ProgressReporter

_BATCH_SIZE = 32
_MAX_EPOCHS, _MAX_STEPS = 15, 1500
# Larger tensors stay frozen: updating a multilingual embedding table would dominate the step time.
_MAX_TRAINABLE_NUMEL = 50_000_000
_HINT_LOSS_WEIGHT = 4.0  # Relative to the teacher's loss.
# Learning rates, relative to each tensor's RMS. An encoder that lost its upper layers needs large
# updates. At that rate, one that only lost input resolution would forget its pretraining.
_DEPTH_PRUNED_LR, _INPUT_PRUNED_LR, _TASK_LAYER_LR = 5e-3, 1e-3, 1e-2


class Teacher(Protocol):
    """The checkpoint as a distillation target, with its branch outputs on the training rows."""

    @property
    def rows(self) -> RowSample: ...

    @property
    def branch_outputs(self) -> Mapping[str, BranchOutputs]: ...

    @property
    def refits_head(self) -> bool:
        """Whether a head is refitted to the students' outputs on the training rows."""

    def sample_drop_masks(self, row_count: int, rng: np.random.Generator) -> Arrays:
        """Return, by branch name, the rows in which that branch is treated as missing."""

    def compute_student_loss(
        self, branch_name: str, student_output: HeadInput, row_indices: Array, drop_masks: Arrays
    ) -> Tensor:
        """Compute the loss with `student_output` replacing the output of `branch_name`."""


class BranchDistiller:
    """Trains all stages of a student to match the teacher's first-stage and final outputs."""

    def __init__(
        self,
        teacher: Teacher,
        source: Branch,
        hints: Array,
        checkpoint_directory: Path,
        device: torch.device,
    ) -> None:
        """`hints` is the first stage's output of `source`, for each of its vectors."""
        self.source, self.device = source, device
        self._teacher, self._checkpoint_directory = teacher, checkpoint_directory
        self._hints = torch.from_numpy(hints)
        self._hint_index = teacher.branch_outputs[source.name].index
        self._hint_variance = self._hints[:1000].float().var(0, correction=0).mean() + 1e-6

    def train_student(
        self, branch: Branch, stages: Sequence[Stage], pruning: PruningConfig, time_limit: float
    ) -> None:
        """Train `stages` in place. The learning rate reaches zero within `time_limit` seconds."""
        student = nn.ModuleList(stages).to(self.device)
        for parameter in student.parameters():
            parameter.requires_grad_(parameter.numel() <= _MAX_TRAINABLE_NUMEL)
        encoder_lr = _DEPTH_PRUNED_LR if pruning.drops_layers else _INPUT_PRUNED_LR
        optimizer = ScheduledOptimizer(
            _build_parameter_groups(student, encoder_lr), 0.0, self.device
        )
        max_steps = min(_MAX_STEPS, _MAX_EPOCHS * -(-len(self._hints) // _BATCH_SIZE))
        total_steps, step_end_times, end_time = max_steps, [], time.monotonic() + time_limit
        with ProgressReporter(total_steps, 0) as progress:
            for step, distillation_batch in enumerate(prefetch_items(self._iter_batches(branch))):
                compute_loss = partial(self._compute_loss, stages, *distillation_batch)
                optimizer.step(compute_loss, step, total_steps)
                step_end_times.append(time.monotonic())
                if step:  # The first step includes warm-up, so it is not timed.
                    seconds_per_step = (step_end_times[-1] - step_end_times[0]) / step
                    remaining_steps = int((end_time - step_end_times[-1]) / seconds_per_step)
                    total_steps = min(max_steps, step + 1 + remaining_steps)
                if step + 1 >= total_steps:
                    break
                progress.advance(f"{branch.modality} at {pruning.description}", total_steps)
        student.zero_grad()
        student.requires_grad_(False).to(CPU)

    def _iter_batches(self, branch: Branch) -> Iterator[tuple[Array, PreparedBranch, Arrays]]:
        """Each epoch samples every distinct input once, from a random row that has it."""
        batches = BatchLoader(self._teacher.rows.batch, [branch], self._checkpoint_directory)
        for epoch in count():
            rng = np.random.default_rng(epoch)
            shuffled = rng.permutation(np.flatnonzero(self._hint_index))
            epoch_rows = shuffled[np.unique(self._hint_index[shuffled], return_index=True)[1]]
            for row_indices in batches.sample_epoch(epoch_rows.tolist(), _BATCH_SIZE, rng):
                drop_masks = self._teacher.sample_drop_masks(len(row_indices), rng)
                drop_masks[self.source.name][:] = False
                yield row_indices, batches.prepare_batch(row_indices)[branch.name], drop_masks

    def _compute_loss(
        self,
        stages: Sequence[Stage],
        row_indices: Array,
        prepared: PreparedBranch,
        drop_masks: Arrays,
    ) -> Tensor:
        stage_outputs = run_branch_stages(stages, prepared.buckets, self.device)
        student_hints = stage_outputs[0].float().cpu()
        student_output = stage_outputs[-1].float().cpu(), torch.tensor(prepared.index)
        with torch.autocast("cpu", enabled=False):
            output_loss = self._teacher.compute_student_loss(
                self.source.name, student_output, row_indices, drop_masks
            )
            teacher_hints = self._hints[self._hint_index[row_indices] - 1].float()
            hint_loss = F.mse_loss(student_hints[prepared.index - 1], teacher_hints)
            return output_loss + _HINT_LOSS_WEIGHT * hint_loss / self._hint_variance


def _build_parameter_groups(
    student: nn.Module, encoder_lr: float
) -> list[tuple[list[nn.Parameter], float]]:
    """Scale each learning rate by the tensor's RMS: folded scales make magnitudes differ widely."""
    groups, backbone_parameters = [], find_backbone_parameters(student)
    for parameter in student.parameters():
        if parameter.requires_grad:
            rms = float(parameter.detach().square().mean().sqrt().clamp(1e-4, 0.1))
            relative_lr = encoder_lr if parameter in backbone_parameters else _TASK_LAYER_LR
            groups.append(([parameter], rms * relative_lr))
    return groups
