"""The drop in Recall@1, from the ranks that the checkpoint and a plan give each query."""

from collections.abc import Mapping, Sequence

from mmedge.export.budget.drop_estimation import DropEstimate, PairedBootstrap
from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.evaluation.retrieval_metrics import MISSING_RANK
from mmedge.runtime.tasks.scorers import Scorer, create_macro_scorer, divide_or_nan


class RecallDropEstimator:
    def __init__(self, baseline_ranks: Mapping[str, Array], groups: Array) -> None:
        """`baseline_ranks` are the checkpoint's, by direction."""
        self._baseline_ranks, self._groups = baseline_ranks, groups
        self._directions = [
            direction for direction, ranks in baseline_ranks.items() if any(ranks != MISSING_RANK)
        ]
        if not self._directions:
            raise MmedgeError("No held-out row has two modalities. Export without --max-drop.")

    def estimate_drop(self, ranks: Mapping[str, Array]) -> DropEstimate:
        """Each direction has equal weight, over the rows that have it."""
        return self._estimate_mean_drop(ranks, self._directions)

    def estimate_direction_drops(self, ranks: Mapping[str, Array]) -> list[DropEstimate]:
        return [self._estimate_mean_drop(ranks, [direction]) for direction in self._directions]

    def _estimate_mean_drop(
        self, ranks: Mapping[str, Array], directions: Sequence[str]
    ) -> DropEstimate:
        baseline_scorer, scorer = (
            create_macro_scorer([_create_recall_scorer(run[name]) for name in directions])
            for run in (self._baseline_ranks, ranks)
        )
        bootstrap = PairedBootstrap(baseline_scorer, _compute_drop, self._groups)
        return bootstrap.estimate_drop(scorer)


def _create_recall_scorer(ranks: Array) -> Scorer:
    return lambda weights: divide_or_nan(weights @ (ranks == 0), weights @ (ranks != MISSING_RANK))


def _compute_drop(baseline_recalls: Array, recalls: Array) -> Array:
    drops: Array = 100 * (baseline_recalls - recalls)
    return drops
