"""Selecting a retrieval model's plan: one variant of each branch, scored by Recall@1."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from mmedge.export.budget.branch_outputs import BranchOutputs, gather_head_inputs
from mmedge.export.budget.branch_variants import BranchVariant
from mmedge.export.budget.candidates import CandidatePool, SelectedPlan
from mmedge.export.budget.plan_selection import Candidate, select_plan
from mmedge.export.budget.retrieval.recall_drop import RecallDropEstimator
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.bundle.budget_report import PassSummary, PlanSummary
from mmedge.runtime.bundle.spec import Embedding, ModelSpec
from mmedge.runtime.evaluation.retrieval_metrics import (
    compute_retrieval_ranks,
    list_retrieval_directions,
)
from mmedge.train.stage import Stage


@dataclass(frozen=True, eq=False)
class _VariantPlan(Candidate):
    """Its regret is the sum of its embeddings' cosine distances from the checkpoint's."""

    variants: Sequence[BranchVariant]


def search_variants(
    spec: ModelSpec,
    candidates: CandidatePool,
    checkpoint_stages: Mapping[str, Stage],
    target_keys: Arrays,
    max_drop: float,
) -> tuple[list[PlanSummary], SelectedPlan | None]:
    """Return the Pareto front, and the cheapest plan within `max_drop`."""
    stage_names = {embedding.name: str(embedding.stage) for embedding in spec.embeddings}

    @cache
    def compute_embedding(name: str, *inputs: BranchOutputs) -> Array:
        vectors = checkpoint_stages[stage_names[name]](*gather_head_inputs(inputs))[0].numpy()
        has_inputs = np.all([outputs.index for outputs in inputs], axis=0)
        return np.where(has_inputs[:, None], vectors, np.nan)

    @cache
    def rank_direction(query_name: str, target_name: str, *inputs: BranchOutputs) -> Array:
        queries = compute_embedding(query_name, *inputs[:-1])
        targets = compute_embedding(target_name, inputs[-1])
        return compute_retrieval_ranks(queries, targets, target_keys[target_name])

    def rank_all_directions(outputs: Mapping[str, BranchOutputs]) -> Arrays:
        return {
            str(direction): rank_direction(
                direction.query.name,
                direction.target.name,
                *(outputs[name] for name in direction.query.branches + direction.target.branches),
            )
            for direction in list_retrieval_directions(spec.embeddings)
        }

    def compute_distance(embedding: Embedding, outputs: Mapping[str, BranchOutputs]) -> float:
        expected, actual = (
            compute_embedding(embedding.name, *(run[name] for name in embedding.branches))
            for run in (candidates.exact_outputs, outputs)
        )
        return float(np.nansum(1 - np.vecdot(expected, actual)))

    def build_plan(variants: Sequence[BranchVariant]) -> _VariantPlan:
        outputs = _get_outputs(variants)
        regret = sum(compute_distance(embedding, outputs) for embedding in spec.embeddings)
        return _VariantPlan(sum(variant.cost for variant in variants), regret, variants)

    def has_significant_direction_drop(plan: _VariantPlan) -> bool:
        drops = estimator.estimate_direction_drops(rank_all_directions(_get_outputs(plan.variants)))
        return any(drop.interval[0] > max_drop for drop in drops)

    def summarize_plan(plan: _VariantPlan) -> PlanSummary:
        description = " + ".join(variant.description for variant in plan.variants)
        return PlanSummary(
            steps=[PassSummary(runs=description, reached=1)],
            speed_up=candidates.exact_cost / plan.cost,
            drop=estimates[plan].drop,
            error=estimates[plan].standard_error,
        )

    baseline_ranks = rank_all_directions(candidates.exact_outputs)
    estimator = RecallDropEstimator(baseline_ranks, candidates.validation.groups)
    variants_by_branch = [
        [variant for compiled in levels for variant in compiled.variants.values()]
        for levels in candidates.compiled_branches.values()
    ]
    plans = map(build_plan, product(*variants_by_branch))
    best, estimates = select_plan(
        (plan for plan in plans if plan.cost < candidates.max_plan_cost),
        lambda plan: estimator.estimate_drop(rank_all_directions(_get_outputs(plan.variants))),
        has_significant_direction_drop,
        max_drop,
    )
    summaries = [summarize_plan(plan) for plan in estimates]
    if best is None:
        return summaries, None
    return summaries, _assemble_plan(spec, best.variants, summarize_plan(best), checkpoint_stages)


def _get_outputs(variants: Sequence[BranchVariant]) -> dict[str, BranchOutputs]:
    return {variant.source_name: variant.validation_outputs for variant in variants}


def _assemble_plan(
    spec: ModelSpec,
    variants: Sequence[BranchVariant],
    summary: PlanSummary,
    checkpoint_stages: Mapping[str, Stage],
) -> SelectedPlan:
    branch_stages = {
        name: stage
        for variant in variants
        for name, stage in zip(variant.branch.stages, variant.stages, strict=True)
    }
    return SelectedPlan(
        summary,
        spec.model_copy(update={"branches": [variant.branch for variant in variants]}),
        branch_stages,
        {variant.branch.stages[0]: variant.precision for variant in variants},
        {name: stage for name, stage in checkpoint_stages.items() if name not in branch_stages},
    )
