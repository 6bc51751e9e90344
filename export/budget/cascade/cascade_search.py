"""Selecting a plan of passes with their own heads, chained by confidence thresholds."""

import logging
from collections.abc import Sequence
from itertools import chain, takewhile

from mmedge.export.budget.branch_outputs import gather_head_inputs
from mmedge.export.budget.branch_variants import VariantKey
from mmedge.export.budget.candidates import CandidatePool, SelectedPlan
from mmedge.export.budget.cascade.class_recalls import create_class_veto
from mmedge.export.budget.cascade.pass_candidates import (
    PassCandidate,
    build_pass_candidates,
    list_branch_combinations,
)
from mmedge.export.budget.cascade.plans import CascadePlan, select_cascade
from mmedge.export.budget.cascade.teacher import PredictionTeacher
from mmedge.export.budget.drop_estimation import DropEstimator
from mmedge.export.bundle.stage_writer import ExportableStage
from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.budget_report import PassSummary, PlanSummary
from mmedge.runtime.bundle.manifest import Precision
from mmedge.runtime.bundle.spec import Branch, ModelSpec, Pass

log = logging.getLogger(__name__)

_MIN_COMBINATIONS = 20  # Tried even after the deadline. One text and one image branch have 20.
_PASS_OVERHEAD = 0.002  # Reading a row and running a head, as a fraction of the exact plan's cost.


def search_cascades(
    spec: ModelSpec,
    candidates: CandidatePool,
    teacher: PredictionTeacher,
    metric_row_weights: Sequence[Array | None],
    max_drop: float,
) -> tuple[list[PlanSummary], SelectedPlan | None]:
    """Return the Pareto front, and the cheapest plan within `max_drop` on every metric."""
    task, rows = spec.require_label(), candidates.validation
    baseline = teacher.head(*gather_head_inputs(candidates.exact_outputs.values()))[0].numpy()
    passes = _build_passes(candidates, teacher, baseline)
    log.info(f"Comparing the cascades of {len(passes)} candidate passes.")
    estimators = [
        DropEstimator(task, baseline, rows.targets, rows.groups, row_weights)
        for row_weights in metric_row_weights
    ]
    veto = create_class_veto(task, baseline, rows.targets, rows.groups, max_drop)
    best, estimates = select_cascade(passes, estimators, veto, max_drop, candidates.max_plan_cost)

    def summarize_plan(plan: CascadePlan[PassCandidate]) -> PlanSummary:
        return PlanSummary(
            steps=[
                PassSummary(runs=str(candidate), reached=row_fraction)
                for candidate, row_fraction in zip(plan.passes, plan.row_fractions, strict=True)
            ],
            speed_up=candidates.exact_cost / plan.cost,
            drop=estimates[plan].drop,
            error=estimates[plan].standard_error,
        )

    summaries = [summarize_plan(plan) for plan in estimates]
    if best is None:
        return summaries, None
    # Intervals are fitted to the whole cascade, since a pass keeps only its most confident rows.
    task = task.fit_intervals(best.compute_outputs(), rows.targets)
    return summaries, _assemble_plan(
        spec.model_copy(update={"label": task}), best, summarize_plan(best)
    )


def _build_passes(
    candidates: CandidatePool, teacher: PredictionTeacher, baseline: Array
) -> list[PassCandidate]:
    """Return the candidate passes of the branch combinations that the time limit allows."""
    keys = [
        VariantKey(precision, is_truncated)
        for is_truncated in (False, True)
        for precision in candidates.precisions
    ]
    head_cost = _PASS_OVERHEAD * candidates.exact_cost
    log.info("Refitting and calibrating heads.")
    combinations = list_branch_combinations(candidates.compiled_branches)
    before_deadline = takewhile(
        lambda _: candidates.deadline.remaining > 0, combinations[_MIN_COMBINATIONS:]
    )
    passes = [
        list(build_pass_candidates(combination, keys, teacher, baseline, head_cost))
        for combination in chain(combinations[:_MIN_COMBINATIONS], before_deadline)
    ]
    if skipped_count := len(combinations) - len(passes):
        log.info(f"Skipping {skipped_count} branch combinations: the time limit was reached.")
    return list(chain.from_iterable(passes))


def _assemble_plan(
    spec: ModelSpec, plan: CascadePlan[PassCandidate], summary: PlanSummary
) -> SelectedPlan:
    branches: dict[int, Branch] = {}  # By id(variant), so that a later pass reuses its outputs.
    stages: dict[str, ExportableStage] = {}
    precisions: dict[str, Precision] = {}
    passes, heads = [], {}
    thresholds = (*plan.thresholds, 0.0)
    for number, (candidate, threshold) in enumerate(zip(plan.passes, thresholds, strict=True), 1):
        for variant in candidate.variants:
            if variant is None or id(variant) in branches:
                continue
            source_name, name = variant.source_name, f"{variant.source_name}_pass{number}"
            stage_names = [stage.replace(source_name, name, 1) for stage in variant.branch.stages]
            branches[id(variant)] = variant.branch.model_copy(
                update={"name": name, "stages": stage_names}
            )
            stages |= dict(zip(stage_names, variant.stages, strict=True))
            precisions[stage_names[0]] = variant.precision
        branch_names = [
            branches[id(variant)].name if variant else None for variant in candidate.variants
        ]
        head_name = f"head_pass{number}"
        heads[head_name] = candidate.head.rename_branches(branch_names)
        passes.append(
            Pass(branches=list(filter(None, branch_names)), head=head_name, threshold=threshold)
        )
    update = {"branches": list(branches.values()), "passes": passes, "embeddings": []}
    return SelectedPlan(summary, spec.model_copy(update=update), stages, precisions, heads)
