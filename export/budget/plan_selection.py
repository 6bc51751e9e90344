"""The selection rule: the cheapest plan on a Pareto front whose drop is within the budget.

Among thousands of plans, some would fit the budget on the validation labels by chance alone (the
winner's curse). So the front is found without labels, and only its few plans are tested on them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mmedge.export.budget.drop_estimation import DropEstimate

_MAX_REGRET_RATIO = 0.9  # Of a plan on the front, to that of the next cheaper one.
_MAX_REPORTED_REGRET_RATIO = 0.5  # The same, for the plans that cost more than the selected one.
_MAX_REPORTED_EXCESS = 5  # A plan whose bound exceeds the budget by more points is not reported.


@dataclass(frozen=True, eq=False)
class Candidate:
    cost: float  # Per row.
    regret: float  # How far its outputs are from the checkpoint's, in any label-free unit.

    @property
    def penalized_cost(self) -> float:
        """What the selection minimizes."""
        return self.cost


class Selection[C: Candidate](NamedTuple):
    best: C | None
    estimates: dict[C, DropEstimate]  # Of the plans to report and `best`, by descending cost.


def find_pareto_front[C: Candidate](plans: Iterable[C]) -> list[C]:
    """Return, by ascending cost, the plans with clearly less regret than every cheaper one."""
    front: list[C] = []
    for plan in sorted(plans, key=lambda plan: (plan.penalized_cost, plan.regret)):
        if not front or plan.regret < _MAX_REGRET_RATIO * front[-1].regret:
            front.append(plan)
    return front


def select_plan[C: Candidate](
    plans: Iterable[C],
    estimate_drop: Callable[[C], DropEstimate],
    is_vetoed: Callable[[C], bool],
    max_drop: float,
) -> Selection[C]:
    """A plan that fits the budget but `is_vetoed` is neither selected nor reported."""
    best = None
    reported: list[tuple[C, DropEstimate]] = []
    for plan in find_pareto_front(plans):
        if best and plan.regret > _MAX_REPORTED_REGRET_RATIO * reported[-1][0].regret:
            continue
        estimate = estimate_drop(plan)
        if best is None and estimate.upper_bound <= max_drop:
            if not is_vetoed(plan):
                best = plan
                reported.append((plan, estimate))
        elif estimate.upper_bound <= max_drop + _MAX_REPORTED_EXCESS and (
            not reported or _is_clearly_lower(estimate, reported[-1][1], max_drop)
        ):
            reported.append((plan, estimate))
    return Selection(best, dict(reversed(reported)))


def _is_clearly_lower(estimate: DropEstimate, other: DropEstimate, max_drop: float) -> bool:
    return estimate.upper_bound < other.upper_bound - max(max_drop, other.upper_bound) / 4
