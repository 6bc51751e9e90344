"""Cascades of passes and confidence thresholds: their cost, regret and outputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import permutations, product

import numpy as np

from mmedge.export.budget.drop_estimation import DropEstimate, DropEstimator
from mmedge.export.budget.plan_selection import Candidate, Selection, select_plan
from mmedge.runtime.arrays import Array

# The fractions of rows that the candidate thresholds defer to the next pass.
_DEFERRALS = (0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.175, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.65)
_EXTRA_PASS_PENALTY = 1.08  # An extra pass adds weights to the bundle, and tail latency.
_MIN_CONFIDENCE_GAP = 1e-4
_BEAM_WIDTH = 3


@dataclass(frozen=True, eq=False)
class PassOutputs:
    """All that the search knows of a pass: its costs, and its results on the validation rows."""

    costs: Mapping[str, float]  # Per row, by branch or head. Equal keys are computed only once.
    outputs: Array
    confidences: Array  # Negative for a row that has no input for this pass.
    regrets: Array  # Each row's, against the checkpoint's outputs.

    @cached_property
    def thresholds(self) -> list[float]:
        """Each lies in a gap between confidences, so that rounding moves no tied rows across it."""
        values = np.unique(self.confidences)
        midpoints = ((values[:-1] + values[1:]) / 2)[np.diff(values) > _MIN_CONFIDENCE_GAP]
        if not len(midpoints):
            return []
        quantiles = np.quantile(self.confidences, _DEFERRALS)
        nearest_indices = np.abs(midpoints - quantiles[:, None]).argmin(axis=1)
        return [float(value) for value in np.unique(midpoints[nearest_indices].clip(1e-6))]


@dataclass(frozen=True, eq=False)
class CascadePlan[P: PassOutputs](Candidate):
    passes: tuple[P, ...]
    thresholds: tuple[float, ...]  # One per pass, except the last.
    row_fractions: tuple[float, ...]  # The fraction of rows that reaches each pass.

    @property
    def penalized_cost(self) -> float:
        return float(self.cost * _EXTRA_PASS_PENALTY ** len(self.thresholds))

    def compute_outputs(self) -> Array:
        """Return what the pipeline would output for the validation rows."""
        outputs = self.passes[0].outputs.copy()
        for pass_, row_mask in _iter_later_passes(self.passes, self.thresholds):
            outputs[row_mask] = pass_.outputs[row_mask]
        return outputs


def select_cascade[P: PassOutputs](
    passes: Sequence[P],
    estimators: Sequence[DropEstimator],
    is_vetoed: Callable[[Array], bool],
    max_drop: float,
    max_cost: float,
) -> Selection[CascadePlan[P]]:
    """Search all single passes and pairs under `max_cost`, then the best pairs with a third pass.

    A plan's estimate is that with the largest upper bound among `estimators`, one per metric.
    `is_vetoed` takes a plan's outputs.
    """

    @cache
    def estimate_drop(plan: CascadePlan[P]) -> DropEstimate:
        outputs = plan.compute_outputs()
        estimates = (estimator.estimate_drop(outputs) for estimator in estimators)
        return max(estimates, key=lambda estimate: estimate.upper_bound)

    def select_from(plans: Iterable[CascadePlan[P]]) -> Selection[CascadePlan[P]]:
        return select_plan(
            plans, estimate_drop, lambda plan: is_vetoed(plan.compute_outputs()), max_drop
        )

    plans = list(_iter_plans([*permutations(passes, 1), *permutations(passes, 2)], max_cost))
    selection = select_from(plans)
    if not (best := selection.best):
        return selection
    pairs = [plan for plan in plans if plan.thresholds and plan.regret <= best.regret]
    pairs.sort(key=lambda plan: plan.cost)
    beam = list(dict.fromkeys(plan.passes for plan in pairs))[:_BEAM_WIDTH]
    triples = ((*pair[:i], pass_, *pair[i:]) for pair in beam for pass_ in passes for i in range(3))
    extended = select_from([*plans, *_iter_plans(dict.fromkeys(triples), best.cost)])
    # A triple can displace `best` from the front, and then exceed the budget itself.
    is_cheaper = extended.best and extended.best.penalized_cost < best.penalized_cost
    return extended if is_cheaper else selection


def _iter_plans[P: PassOutputs](
    cascades: Iterable[tuple[P, ...]], max_cost: float
) -> Iterator[CascadePlan[P]]:
    """Sweep the thresholds of each cascade whose passes have ascending costs."""
    for passes in cascades:
        pass_costs = [sum(pass_.costs.values()) for pass_ in passes]
        if pass_costs[0] >= max_cost or (np.diff(pass_costs) <= 0).any():
            continue
        for thresholds in product(*(pass_.thresholds for pass_ in passes[:-1])):
            regrets, row_fractions = passes[0].regrets, [1.0]
            for pass_, row_mask in _iter_later_passes(passes, thresholds):
                regrets = np.where(row_mask, pass_.regrets, regrets)
                row_fractions.append(np.count_nonzero(row_mask) / len(row_mask))
            if (cost := _compute_cost(passes, row_fractions)) < max_cost and row_fractions[-1]:
                regret = float(regrets.sum())
                yield CascadePlan(cost, regret, passes, thresholds, tuple(row_fractions))


def _iter_later_passes[P: PassOutputs](
    passes: Sequence[P], thresholds: Sequence[float]
) -> Iterator[tuple[P, Array]]:
    """Yield each pass after the first, with a mask of the rows that reach it."""
    row_mask = np.ones(len(passes[0].outputs), bool)
    for current, following, threshold in zip(passes, passes[1:], thresholds, strict=False):
        row_mask = row_mask & (current.confidences < threshold)
        yield following, row_mask


def _compute_cost(passes: Sequence[PassOutputs], row_fractions: Sequence[float]) -> float:
    """A branch that several passes share is counted in the first."""
    costs: dict[str, float] = {}
    for pass_, row_fraction in zip(passes, row_fractions, strict=True):
        costs = {name: cost * row_fraction for name, cost in pass_.costs.items()} | costs
    return sum(costs.values())
