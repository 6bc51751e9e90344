"""Candidate passes: at most one variant of each branch, with a refitted and calibrated head."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmedge.export.budget.branch_outputs import gather_head_inputs
from mmedge.export.budget.branch_variants import BranchVariant, CompiledBranch, VariantKey
from mmedge.export.budget.cascade.calibrated_head import CalibratedHead
from mmedge.export.budget.cascade.plans import PassOutputs
from mmedge.export.budget.cascade.teacher import PredictionTeacher
from mmedge.runtime.arrays import Array

# One entry per checkpoint branch. None omits the branch.
type BranchCombination = tuple[CompiledBranch | None, ...]


@dataclass(frozen=True, eq=False)
class PassCandidate(PassOutputs):
    variants: Sequence[BranchVariant | None]
    head: CalibratedHead

    def __str__(self) -> str:
        return " + ".join(variant.description for variant in self.variants if variant)


def list_branch_combinations(
    compiled_branches: Mapping[str, Sequence[CompiledBranch]],
) -> list[BranchCombination]:
    """Return the combinations in evaluation order. The first has the checkpoint's weights.

    The order is: all encoders at the same pruning level; no encoder, and each single encoder at
    each level; one encoder omitted or at a different level from the others. This is exhaustive for
    two encoders, and avoids a combinatorial explosion for more.
    """
    branch_levels = list(compiled_branches.values())
    uniform = [
        tuple(levels[min(level, len(levels) - 1)] for levels in branch_levels)
        for level in range(max(map(len, branch_levels)))
    ]
    no_encoders = tuple(None if branch.source.has_encoder else branch for branch in uniform[0])

    def replace_one_encoder(bases: Sequence[BranchCombination]) -> list[BranchCombination]:
        return [
            (*base[:i], replacement, *base[i + 1 :])
            for i, levels in enumerate(branch_levels)
            if no_encoders[i] is None
            for replacement in (None, *levels)
            for base in bases
        ]

    combinations = [*uniform, *replace_one_encoder([no_encoders]), *replace_one_encoder(uniform)]
    return [combination for combination in dict.fromkeys(combinations) if any(combination)]


def build_pass_candidates(
    combination: BranchCombination,
    variant_keys: Sequence[VariantKey],
    teacher: PredictionTeacher,
    baseline: Array,
    head_cost: float,
) -> Iterator[PassCandidate]:
    """All candidates share one refitted head. Each is calibrated to `baseline` separately."""
    branch_names = [branch.source.name if branch else None for branch in combination]
    inner_head, task = teacher.head, teacher.loss.task
    is_unmodified = all(branch and not branch.pruning for branch in combination)
    if teacher.refits_head and not is_unmodified:
        inner_head = copy.deepcopy(inner_head)
        training_outputs = {
            branch.source.name: branch.training_outputs
            or teacher.branch_outputs[branch.source.name]
            for branch in filter(None, combination)
        }
        teacher.refit_head(CalibratedHead(inner_head, branch_names, teacher.loss), training_outputs)
    seen_names = set()
    for key in variant_keys:
        variants = [branch.get_variant(key) if branch else None for branch in combination]
        included = list(filter(None, variants))
        costs = {
            f"{variant.source_name}: {variant.description}": variant.cost for variant in included
        }
        if (pass_name := " + ".join(costs)) in seen_names:
            continue
        seen_names.add(pass_name)
        head = CalibratedHead(inner_head, branch_names, teacher.loss)
        inputs = gather_head_inputs(variant.validation_outputs for variant in included)
        outputs = head.fit_calibration(inputs, baseline)
        has_input = np.any([variant.validation_outputs.index for variant in included], axis=0)
        confidences = np.where(has_input, task.compute_confidence(outputs), -1)
        costs[f"head of {pass_name}"] = head_cost
        regrets = task.compute_regrets(outputs, baseline)
        yield PassCandidate(costs, outputs, confidences, regrets, variants, head)
