"""Building the candidate variants of every branch within the time limit."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from mmedge.export.budget.branch_outputs import BranchOutputs
from mmedge.export.budget.branch_variants import (
    CompiledBranch,
    VariantKey,
    add_variants,
    build_unpruned_branch,
    distill_pruned_branch,
)
from mmedge.export.budget.candidate_builder import (
    REFERENCE_MACHINE,
    CandidateBuilder,
    TargetMachine,
)
from mmedge.export.budget.deadline import Deadline
from mmedge.export.budget.distillation import BranchDistiller, Teacher
from mmedge.export.budget.row_sample import RowSample
from mmedge.export.bundle.stage_writer import ExportableStage
from mmedge.runtime.arrays import Arrays
from mmedge.runtime.bundle.budget_report import PlanSummary
from mmedge.runtime.bundle.manifest import Precision
from mmedge.runtime.bundle.spec import Branch, ModelSpec
from mmedge.runtime.errors import MmedgeError
from mmedge.train.encoders.pruning import PruningConfig, list_pruning_configs
from mmedge.train.stage import Stage
from mmedge.train.trainer.optimizer import DivergenceError

log = logging.getLogger(__name__)

# Fractions of the time limit for running the checkpoint on each split. Further rows are not used.
_VALIDATION_TIME_FRACTION, _TEST_TIME_FRACTION, _TRAINING_TIME_FRACTION = 0.06, 0.04, 0.2
_COST_SAMPLE_ROWS = 16
_MIN_TRAINING_ROWS = 256
_MIN_DISTILLATION_ROWS = 600  # A student that is trained on fewer rows does not recover.
# The time to train on a row, relative to FP32 inference on the CPU. It only serves to skip pruning
# configurations, so the value for a GPU skips none.
_TRAINING_COST_RATIO = {"cpu": 1.7, "cuda": 0.001}
_HEAD_REFIT_SECONDS = 1.5
_MIN_SPEEDUP = 1.1  # A smaller speedup is within timing noise.

type TeacherFactory[T] = Callable[[Mapping[str, Stage], RowSample, Mapping[str, BranchOutputs]], T]


@dataclass(frozen=True)
class SelectedPlan:
    summary: PlanSummary
    spec: ModelSpec
    branch_stages: Mapping[str, ExportableStage]
    precisions: Mapping[str, Precision]
    head_stages: Mapping[str, Stage]  # The head and embedding stages, which are not traced yet.


class _DistillationJob(NamedTuple):
    distiller: BranchDistiller
    pruning: PruningConfig
    training_seconds_per_row: float
    export_seconds: float  # To trace, quantize and run the student.

    @property
    def time_weight(self) -> float:
        """Heavier pruning has more accuracy to recover, so its student trains on more rows."""
        return float(self.training_seconds_per_row / self.pruning.flop_fraction**0.75)


class CandidatePool:
    """The compiled branches that plans are made of, and the row samples that they are scored on."""

    def __init__(
        self,
        builder: CandidateBuilder,
        deadline: Deadline,
        training: RowSample,
        validation: RowSample,
        test: RowSample,
    ) -> None:
        """Run the checkpoint's FP32 graphs on `validation`, and size each sample by their cost."""
        self._builder, self.deadline, spec = builder, deadline, builder.spec
        self._unpruned = [build_unpruned_branch(builder, branch) for branch in spec.branches]
        # By source branch name: the unpruned branch, and then its students.
        self.compiled_branches = {compiled.source.name: [compiled] for compiled in self._unpruned}
        with ExitStack() as stack:
            start_seconds = deadline.elapsed
            loaded = {
                compiled.source.name: stack.enter_context(
                    builder.load_branch(compiled.source, compiled.stages, "fp32", REFERENCE_MACHINE)
                )
                for compiled in self._unpruned
            }
            self._trace_seconds = (deadline.elapsed - start_seconds) / len(
                spec.list_encoder_stages()
            )
            self._fp32_costs: dict[str, float] = {}  # Seconds per row, by branch name.
            for branch in spec.branches:
                sample = training.take_distinct_inputs(branch, _COST_SAMPLE_ROWS)
                outputs = loaded[branch.name].encode_rows(branch, sample)
                self._fp32_costs[branch.name] = outputs.seconds_per_row
            self.validation = self._limit_rows(
                validation, _VALIDATION_TIME_FRACTION, validation.count_sufficient_rows()
            )
            log.info(f"Running the checkpoint on {len(self.validation):,} validation rows.")
            self.exact_outputs = {
                branch.name: loaded[branch.name].encode_rows(branch, self.validation)
                for branch in spec.branches
            }
        self._fp32_costs = {
            name: outputs.seconds_per_row for name, outputs in self.exact_outputs.items()
        }
        self.test = self._limit_rows(test, _TEST_TIME_FRACTION, test.count_sufficient_rows())
        self._training = self._limit_rows(training, _TRAINING_TIME_FRACTION, _MIN_TRAINING_ROWS)
        self.exact_cost = sum(self._fp32_costs.values())
        test_seconds = sum(self._estimate_seconds(branch, self.test) for branch in spec.branches)
        export_seconds = 3 * test_seconds + 3 * self._trace_seconds * len(
            spec.list_encoder_stages()
        )
        deadline.reserved = export_seconds + 0.06 * deadline.limit

    @property
    def max_plan_cost(self) -> float:
        return self.exact_cost / _MIN_SPEEDUP

    def build_variants[T: Teacher](
        self,
        build_teacher: TeacherFactory[T],
        machine: TargetMachine,
        precisions: Sequence[Precision],
        host: TargetMachine,
        device: torch.device,
    ) -> T:
        """Fill `compiled_branches`, and return the teacher that the students were distilled from.

        The teacher runs on `host`, the fastest CPU backend, and the students train on `device`.
        """
        self._machine, self.precisions = machine, precisions
        self._add_unpruned_variants()
        branch_outputs, hints = self._run_teacher_branches(host)
        teacher = build_teacher(self._builder.checkpoint.stages, self._training, branch_outputs)
        directory = self._builder.checkpoint_directory
        distillers = [
            BranchDistiller(teacher, branch, hints[branch.name], directory, device)
            for branch in self._builder.spec.branches
            if branch.has_encoder and len(hints[branch.name]) and self._fp32_costs[branch.name]
        ]
        self._distill_students(distillers, teacher.refits_head)
        return teacher

    def _limit_rows(self, rows: RowSample, time_fraction: float, min_rows: int) -> RowSample:
        """Return the prefix that the checkpoint runs in `time_fraction` of the time limit."""
        seconds = np.zeros(len(rows))
        for branch in self._builder.spec.branches:
            seconds[rows.find_distinct_inputs(branch)[0]] += self._fp32_costs[branch.name]
        row_count = np.searchsorted(seconds.cumsum(), time_fraction * self.deadline.limit, "right")
        return rows.take_first(max(int(row_count), min_rows))

    def _estimate_seconds(self, branch: Branch, rows: RowSample) -> float:
        """Estimate the time to run the checkpoint's `branch` on `rows` in FP32."""
        return self._fp32_costs[branch.name] * len(rows.find_distinct_inputs(branch)[0])

    def _add_variants(
        self,
        compiled: CompiledBranch,
        precisions: Sequence[Precision],
        needs_training_outputs: bool = False,
    ) -> None:
        samples = self._training, self.validation
        add_variants(
            compiled, self._builder, self._machine, precisions, *samples, needs_training_outputs
        )

    def _add_unpruned_variants(self) -> None:
        for compiled in self._unpruned:
            source = compiled.source
            self._add_variants(compiled, self.precisions if source.has_encoder else ["fp32"])
            if not compiled.variants:
                self._add_variants(compiled, ["fp32"])
            if not compiled.variants:
                raise MmedgeError(
                    f"{source.stages[0]} does not run on {self._machine.backend}. "
                    "Try --backend onnxruntime."
                )
        if self._machine.target == "gpu":  # The exact plan for a GPU is in FP16.
            key = VariantKey(self.precisions[-1])
            self.exact_cost = sum(compiled.get_variant(key).cost for compiled in self._unpruned)

    def _run_teacher_branches(self, host: TargetMachine) -> tuple[dict[str, BranchOutputs], Arrays]:
        """Return the outputs and the hints on the training rows, both by branch name."""
        rows, branch_outputs, hints = self._training, {}, {}
        log.info(f"Running the checkpoint on {len(rows):,} training rows, for distillation.")
        for compiled in self._unpruned:
            source, name = compiled.source, compiled.source.name
            precision = host.list_precisions()[-1] if source.has_encoder else "fp32"
            with self._builder.load_branch(
                source, compiled.stages, precision, host, skip_self_test=True
            ) as loaded:
                branch_outputs[name], hints[name] = loaded.encode_with_hints(source, rows)
        return branch_outputs, hints

    def _distill_students(self, distillers: Sequence[BranchDistiller], refits_head: bool) -> None:
        """Run the cheapest job first. Drop the most expensive while any job has too little time."""
        jobs = [job for distiller in distillers for job in self._iter_jobs(distiller)]
        jobs.sort(key=lambda job: job.training_seconds_per_row)
        refit_seconds = _HEAD_REFIT_SECONDS * len(jobs) * len(distillers) ** 2 if refits_head else 0
        while jobs:
            export_seconds = sum(job.export_seconds for job in jobs)
            training_seconds = self.deadline.remaining - refit_seconds - export_seconds
            total_weight = sum(job.time_weight for job in jobs)
            time_limits = [training_seconds * job.time_weight / total_weight for job in jobs]
            if any(
                time_limit / job.training_seconds_per_row < _MIN_DISTILLATION_ROWS
                for time_limit, job in zip(time_limits, jobs, strict=True)
            ):
                distiller, pruning, *_ = jobs.pop()
                log.info(
                    f"Skipping {distiller.source.modality} at {pruning.description}: "
                    "the time limit is too short."
                )
                continue
            distiller, pruning, *_ = jobs.pop(0)
            student_name = f"{distiller.source.modality} at {pruning.description}"
            log.info(f"Distilling {student_name}.")
            try:
                student = distill_pruned_branch(self._builder, distiller, pruning, time_limits[0])
            except DivergenceError:
                log.info(f"Skipping {student_name}: its loss diverged.")
                continue
            self._add_variants(student, self.precisions, needs_training_outputs=refits_head)
            if student.variants:
                self.compiled_branches[distiller.source.name].append(student)

    def _iter_jobs(self, distiller: BranchDistiller) -> Iterator[_DistillationJob]:
        source = distiller.source
        encoder = self.compiled_branches[source.name][0].stages[0].stage
        inference_seconds = self._estimate_seconds(source, self._training) / 2
        inference_seconds += self._estimate_seconds(source, self.validation)
        cost_ratio = _TRAINING_COST_RATIO[distiller.device.type]
        for pruning in list_pruning_configs(encoder, source.recipe):
            seconds_per_row = cost_ratio * pruning.flop_fraction * self._fp32_costs[source.name]
            export_seconds = 1.5 * self._trace_seconds + pruning.flop_fraction * inference_seconds
            yield _DistillationJob(distiller, pruning, seconds_per_row, export_seconds)
