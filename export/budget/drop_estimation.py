"""Paired estimates of the drop in a metric, in points. A group of rows is one draw.

Nothing here depends on the metric, or on what computed the outputs that are compared.
"""

from collections.abc import Callable
from math import hypot
from typing import Any, NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.runtime.tasks.scorers import Scorer

Z_95 = 1.96
_ONE_SIDED_Z_95 = 1.645
_RESAMPLE_COUNT = 128
_SIMULATION_COUNT = 16
# A checkpoint wins its disagreements with a weaker model more often than its probabilities say.
_PRIOR_DROP_FACTOR = 1.5


class DropEstimate(NamedTuple):
    drop: float
    standard_error: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.drop - Z_95 * self.standard_error, self.drop + Z_95 * self.standard_error

    @property
    def upper_bound(self) -> float:
        """The one-sided 95% bound, which must be within the budget."""
        return self.drop + _ONE_SIDED_Z_95 * self.standard_error


class PairedBootstrap:
    """Scores a baseline and each plan under the same random weights of the groups.

    The weights are exponential (a Bayesian bootstrap), so that no resample loses a rare class.
    """

    def __init__(
        self,
        baseline_scorer: Scorer,
        compute_drop: Callable[[Any, Any], Any],
        groups: Array,
        row_weights: Array | None = None,
    ) -> None:
        distinct_groups, group_indices = np.unique(groups, return_inverse=True)
        shape = 1 + _RESAMPLE_COUNT, len(distinct_groups)
        group_weights = np.random.default_rng(0).exponential(size=shape)
        group_weights[0] = 1  # The sample itself.
        self._weights = group_weights[:, group_indices] * (
            1 if row_weights is None else row_weights
        )
        self._baseline_scores, self._compute_drop = baseline_scorer(self._weights), compute_drop
        self.group_points = 100 / len(distinct_groups)  # An average group's share of an accuracy.

    def estimate_drop(self, scorer: Scorer) -> DropEstimate:
        """One more changed group is assumed, so that equal predictions have a nonzero error."""
        drops = self._compute_drop(self._baseline_scores, scorer(self._weights))
        return DropEstimate(float(drops[0]), hypot(drops[1:].std(), self.group_points))


class DropEstimator:
    """Compares a plan's outputs with `baseline`, the checkpoint's, in the metric of `task`."""

    def __init__(
        self,
        task: PredictionTask,
        baseline: Array,
        targets: Array,
        groups: Array,
        row_weights: Array | None = None,
    ) -> None:
        self._task, self._targets, self._row_weights = task, targets, row_weights
        self._bootstrap = PairedBootstrap(
            task.create_scorer(baseline, targets), task.compute_drop, groups, row_weights
        )
        # Each set of targets is a random draw. Across the sets, a row's draws are stratified.
        quantiles = np.random.default_rng(0).random(targets.shape)
        self._simulated_targets = [
            task.sample_targets(baseline, (quantiles + index / _SIMULATION_COUNT) % 1)
            for index in range(_SIMULATION_COUNT)
        ]
        self._simulated_baseline_scores = self._compute_simulated_scores(baseline)

    def measure_drop(self, outputs: Array) -> DropEstimate:
        """From the labels alone: unbiased, but on 200 rows one prediction is half a point."""
        return self._bootstrap.estimate_drop(self._task.create_scorer(outputs, self._targets))

    def estimate_drop(self, outputs: Array) -> DropEstimate:
        """Update a normal prior with `measure_drop`.

        The prior's mean follows from the drop on targets that are drawn from the checkpoint's
        outputs. No checkpoint is calibrated on just the rows that a plan changes, so the standard
        deviation is as large as the mean, and larger still where the labels contradict it.
        """
        measured = self.measure_drop(outputs)
        simulated_drops = self._task.compute_drop(
            self._simulated_baseline_scores, self._compute_simulated_scores(outputs)
        )
        simulated_drops = np.nan_to_num(simulated_drops)  # A draw may lack one of two classes.
        # A bootstrap understates the error if, by chance, no changed row is of a rare class.
        label_error = max(measured.standard_error, float(simulated_drops.std()))
        prior_drop = _PRIOR_DROP_FACTOR * max(float(simulated_drops.mean()), 0)
        contradiction = max(measured.drop - Z_95 * label_error - prior_drop, 0)
        prior_error = hypot(prior_drop + contradiction, self._bootstrap.group_points / 2)
        label_weight = prior_error**2 / (prior_error**2 + label_error**2)
        return DropEstimate(
            prior_drop + label_weight * (measured.drop - prior_drop),
            label_error * label_weight**0.5,
        )

    def _compute_simulated_scores(self, outputs: Array) -> Array:
        return np.array(
            [
                self._task.compute_score(outputs, targets, self._row_weights)
                for targets in self._simulated_targets
            ]
        )
