"""The search's entry point: from a checkpoint and a budget to the cheapest plan's bundle spec."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mmedge.export.budget.candidate_builder import CandidateBuilder, TargetMachine
from mmedge.export.budget.candidates import CandidatePool, SelectedPlan
from mmedge.export.budget.deadline import Deadline
from mmedge.export.budget.objective import select_objective
from mmedge.export.budget.row_sample import MIN_INDEPENDENT_ROWS, RowSample
from mmedge.export.bundle.examples import select_stable_calls
from mmedge.export.bundle.stage_writer import BundleSpec, ExportableStage
from mmedge.runtime.bundle.budget_report import BudgetReport
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, VAL
from mmedge.runtime.bundle.manifest import Precision, Target
from mmedge.runtime.errors import MmedgeError
from mmedge.train.checkpoint import Checkpoint
from mmedge.train.data.stratification import count_independent_rows
from mmedge.train.torch_backend.backend import create_torch_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchConstraints:
    max_drop: float
    machine: TargetMachine
    precisions: Sequence[Precision]  # To try on `machine`, cheapest first.
    # The encoders' precision on each other target.
    other_target_precisions: Mapping[Target, Precision]
    host: TargetMachine  # Runs the teacher.
    device: torch.device  # Trains the students.


@dataclass(frozen=True)
class SearchResult:
    report: BudgetReport
    bundle_spec: BundleSpec | None = None  # None if the exact plan is kept.
    # The split to test the plan on: its name and rows.
    held_out: tuple[str, RowSample] | None = None


def search_plan(
    checkpoint: Checkpoint,
    samples_by_split: Mapping[int, RowSample],
    constraints: SearchConstraints,
    deadline: Deadline,
    work_directory: Path,
) -> SearchResult:
    """Candidate graphs are written to a temporary directory inside `work_directory`."""
    spec, max_drop, machine = checkpoint.metadata.spec, constraints.max_drop, constraints.machine
    objective = select_objective(spec)

    def build_report(rows: RowSample, **fields: object) -> BudgetReport:
        return BudgetReport.model_validate(
            {
                "max_drop": max_drop,
                "is_loss": objective.is_loss,
                "bounds": " and ".join(objective.get_metric_names(rows)),
                "backend": machine.backend,
                "costs": str(machine),
                "seconds": deadline.elapsed,
                "validation_rows": len(rows),
                "independent_rows": count_independent_rows(rows.strata, rows.groups),
                **fields,
            }
        )

    training, validation, test = (samples_by_split[split] for split in (TRAIN, VAL, TEST))
    if reason := _get_skip_reason(checkpoint, validation, max_drop):
        return SearchResult(build_report(validation, kept_exact=reason))
    log.info(f"Searching for up to {deadline.limit:,.0f} s. Costs are {machine}.")
    with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
        builder = CandidateBuilder(checkpoint, Path(temporary_directory))
        candidates = CandidatePool(builder, deadline, training, validation, test)
        try:
            teacher = candidates.build_variants(
                objective.build_teacher,
                machine,
                constraints.precisions,
                constraints.host,
                constraints.device,
            )
        except torch.OutOfMemoryError as error:
            raise MmedgeError(
                f"{constraints.device} ran out of memory during distillation. Stop the other "
                "processes that use it, or pass --device cpu."
            ) from error

    validation, test = candidates.validation, candidates.test
    pareto_front, plan = objective.select_plan(candidates, teacher, max_drop)
    if plan is None:
        reason = "no faster plan is within the budget"
        return SearchResult(build_report(validation, front=pareto_front, kept_exact=reason))
    held_out = ("test", test) if objective.can_score(test) else ("validation", validation)
    bundle_spec = _build_bundle_spec(checkpoint.directory, plan, constraints)
    report = build_report(validation, front=pareto_front, chosen=plan.summary)
    return SearchResult(report, bundle_spec, held_out)


def _get_skip_reason(checkpoint: Checkpoint, validation: RowSample, max_drop: float) -> str | None:
    if not checkpoint.metadata.spec.list_encoder_stages():
        return "the model has no large encoder to optimize"
    if max_drop == 0:
        return "no other plan guarantees a drop of 0"
    if count_independent_rows(validation.strata, validation.groups) < MIN_INDEPENDENT_ROWS:
        minimum = f"at least {MIN_INDEPENDENT_ROWS} independent validation rows"
        return f"estimating a drop requires {minimum}"
    return None


def _build_bundle_spec(
    checkpoint_directory: Path, plan: SelectedPlan, constraints: SearchConstraints
) -> BundleSpec:
    spec, head_stages, machine = plan.spec, plan.head_stages, constraints.machine
    modules = {name: exportable.stage for name, exportable in plan.branch_stages.items()}
    model = create_torch_model(checkpoint_directory, spec, modules | dict(head_stages))
    examples = select_stable_calls(model, head_stages)
    heads = {
        name: ExportableStage(name, stage, examples[name]) for name, stage in head_stages.items()
    }
    precisions = {machine.target: plan.precisions} | {
        target: dict.fromkeys(spec.list_encoder_stages(), precision)
        for target, precision in constraints.other_target_precisions.items()
    }
    backend = machine.backend if machine.target == "cpu" else "onnxruntime"
    return BundleSpec(spec, {**plan.branch_stages, **heads}, precisions, backend)
