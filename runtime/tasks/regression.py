"""Regression: each row has one number, and each prediction a 90% conformal interval.

A head outputs a location, and the log of the absolute error that it expects. Both are on the scale
of the task's `TargetTransform`. Targets are float64, with NaN for a missing one.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import format_value
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.conventions import infer_column_convention
from mmedge.runtime.tables.number_parsing import DecimalMark
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.row_parsing import ParseOptions, RowParser
from mmedge.runtime.tasks.categorical import UNLABELED, to_float_columns
from mmedge.runtime.tasks.conformal import COVERAGE, fit_interval_factors
from mmedge.runtime.tasks.names import METRICS_BY_TASK, RegressionMetric
from mmedge.runtime.tasks.protocol import ColumnBuilder, PredictionTask
from mmedge.runtime.tasks.scorers import Scorer, create_mean_scorer, divide_or_nan, to_json_number
from mmedge.runtime.tasks.target_transform import TargetTransform

_STRATUM_COUNT = 10
_INTERVAL_SIDES = np.array([[0.0], [-1.0], [1.0]])  # The prediction, its lower and upper limit.


class RegressionTask(PredictionTask):
    output_name: ClassVar[str] = "estimates"

    name: Literal["regression"] = "regression"
    metric: RegressionMetric = "r2"
    number_column: ColumnSpec | None = None  # How the training table spelled the target.
    transform: TargetTransform = TargetTransform()
    # The target's natural limits, such as 0 for a price or 5 for a rating.
    minimum: float | None = None
    maximum: float | None = None
    # An interval's half-width is the expected error times a factor, interpolated by location.
    interval_locations: list[float] = [0.0]  # noqa: RUF012 (pydantic copies it)
    interval_factors: list[float] = [1.0]  # noqa: RUF012

    @property
    def output_width(self) -> int:
        return 2

    def parse_labels(self, cells: Sequence[Any], *, keeps_unknown: bool = False) -> Array:
        return self._parse_cells(cells)[0]

    def find_label_errors(self, cells: Sequence[Any]) -> dict[int, str]:
        return self._parse_cells(cells)[1]

    def apply_decimal_mark(self, cells: list[Any], decimal: DecimalMark) -> list[Any]:
        targets, errors = self._parse_cells(cells, decimal)
        return [
            cells[row] if row in errors else value for row, value in enumerate(targets.tolist())
        ]

    def _parse_cells(
        self, cells: Sequence[Any], decimal: DecimalMark | None = None
    ) -> tuple[Array, dict[int, str]]:
        column = self.number_column or ColumnSpec(name=self.column, kind="number")
        options = ParseOptions({column.name: infer_column_convention(column, cells, decimal)})
        batch = RowParser([column], options).parse(RowBatch(len(cells), {column.name: cells}))
        targets, errors = np.array(batch.columns[column.name]), batch.errors
        for row in np.flatnonzero(np.isinf(targets)).tolist():
            errors[row] = f"column {self.column!r}: {format_value(cells[row])} is not finite"
        targets[list(errors)] = np.nan
        return targets, errors

    def get_labeled_mask(self, targets: Array) -> Array:
        is_labeled: Array = ~np.isnan(targets)
        return is_labeled

    def compute_strata(self, targets: Array) -> Array:
        """Quantile bins, of at least 20 rows unless targets tie."""
        is_labeled = self.get_labeled_mask(targets)
        values = np.sort(targets[is_labeled])
        count = min(_STRATUM_COUNT, len(values) // 20)
        edges = np.unique(values[np.arange(1, count) * len(values) // max(count, 1)])
        return np.where(is_labeled, np.searchsorted(edges, targets), UNLABELED)

    def predict_labels(self, outputs: Array) -> Array:
        return self._to_targets(outputs[:, 0])

    def predict_intervals(self, outputs: Array) -> Array:
        """Return [3, rows]: the predictions, their lower limits and their upper limits."""
        locations = outputs[:, 0]
        factors = np.interp(locations, self.interval_locations, self.interval_factors)
        return self._to_targets(locations + _INTERVAL_SIDES * (factors * np.exp(outputs[:, 1])))

    def _to_targets(self, locations: Array) -> Array:
        targets = self.transform.invert(locations)
        if self.minimum is not None:
            np.maximum(targets, self.minimum, out=targets)
        if self.maximum is not None:
            np.minimum(targets, self.maximum, out=targets)
        return targets

    def compute_confidence(self, outputs: Array) -> Array:
        """It falls as the expected error grows, in the units of the target."""
        errors = np.exp(outputs[:, 1]) * self.transform.compute_relative_slopes(outputs[:, 0])
        confidences: Array = 1 / (1 + errors)
        return confidences

    def fit_decision_rule(self, outputs: Array, targets: Array, training_targets: Array) -> Self:
        known_targets = np.concatenate([training_targets, targets])
        lowest, negated_highest = map(_find_lower_limit, (known_targets, -known_targets))
        highest = None if negated_highest is None else 0 - negated_highest
        task = self.model_copy(update={"minimum": lowest, "maximum": highest})
        return task.fit_intervals(outputs, targets)

    def fit_intervals(self, outputs: Array, targets: Array) -> Self:
        """Split conformal prediction, on residuals that are divided by the expected error."""
        locations = outputs[:, 0].astype(np.float64)
        residuals = self.transform.apply(targets) - locations
        # An interval that lies beyond a limit is clipped onto it, and covers a target there.
        residuals[(targets == self.minimum) & (residuals > 0)] = 0
        residuals[(targets == self.maximum) & (residuals < 0)] = 0
        scores = np.abs(residuals) / np.exp(outputs[:, 1])
        knots, factors = fit_interval_factors(locations, scores)
        return self.model_copy(
            update={"interval_locations": knots.tolist(), "interval_factors": factors.tolist()}
        )

    def describe_target(self) -> str:
        return "regression"

    def describe_decision_rule(self) -> str:
        statistic = "median" if self.metric == "mae" else "mean"
        return f"the conditional {statistic}, with a {COVERAGE:.0%} interval"

    def get_output_schema(self) -> pa.Schema:
        names = "prediction", "prediction_lower", "prediction_upper"
        return pa.schema([(name, pa.float64()) for name in names])

    def create_column_builder(self) -> ColumnBuilder:
        def build_columns(outputs: Array, failed_rows: Collection[int]) -> list[pa.Array]:
            return to_float_columns(self.predict_intervals(outputs), failed_rows)

        return build_columns

    def create_scorer(self, outputs: Array, targets: Array) -> Scorer:
        return _create_scorer(self.metric, self.predict_labels(outputs), targets)

    def _compute_task_metrics(self, outputs: Array, targets: Array) -> dict[str, Any]:
        predictions, lower, upper = self.predict_intervals(outputs)
        weights = np.ones(len(targets))
        return {
            **{
                metric: to_json_number(_create_scorer(metric, predictions, targets)(weights))
                for metric in METRICS_BY_TASK[self.name]
            },
            "interval_coverage": float(((lower <= targets) & (targets <= upper)).mean()),
            "interval_width": float((upper - lower).mean()),
        }

    def sample_targets(self, outputs: Array, quantiles: Array) -> Array:
        """From the logistic distribution that has the prediction's center and interval width."""
        predictions, lower, upper = self.predict_intervals(outputs)
        scales = (upper - lower) / 2 / math.log((1 + COVERAGE) / (1 - COVERAGE))
        targets: Array = predictions + scales * np.log(quantiles / (1 - quantiles))
        return targets

    def compute_regrets(self, actual: Array, expected: Array) -> Array:
        """The squared difference. For `mae`, it is relative to the error that `expected` has."""
        predictions, lower, upper = self.predict_intervals(expected)
        regrets: Array = np.square(self.predict_labels(actual) - predictions)
        if self.metric == "mae":
            regrets = np.nan_to_num(divide_or_nan(regrets, upper - lower + np.sqrt(regrets)))
        return regrets

    def compute_agreement(self, actual: Array, expected: Array) -> Array:
        """Whether the locations differ by little, beside the error that the model expects."""
        tolerances = np.maximum(np.exp(expected[:, 1]) / 4, 0.01)
        is_close: Array = np.abs(actual[:, 0] - expected[:, 0]) <= tolerances
        return is_close

    def compute_expected_drop(self, actual: Array, expected: Array) -> float:
        added_variance = np.square(actual[:, 0] - expected[:, 0]).mean()
        if not self.is_loss:  # Standardized targets have unit variance.
            return float(100 * added_variance)
        error_variance = math.pi / 2 * np.exp(2 * expected[:, 1]).mean()  # For normal errors.
        return 100 * (math.sqrt(1 + added_variance / error_variance) - 1)


def _create_scorer(metric: str, predictions: Array, targets: Array) -> Scorer:
    if metric == "mae":
        return create_mean_scorer(np.abs(predictions - targets))
    compute_mse = create_mean_scorer(np.square(predictions - targets))
    if metric == "rmse":
        return lambda weights: np.sqrt(compute_mse(weights))
    centered = targets - np.median(targets)  # So that a large offset does not cancel the variance.
    compute_mean, compute_mean_square = map(create_mean_scorer, (centered, np.square(centered)))

    def compute_r2(weights: Array) -> Array:
        variance = compute_mean_square(weights) - np.square(compute_mean(weights))
        return 1 - divide_or_nan(compute_mse(weights), variance)

    return compute_r2


def _find_lower_limit(targets: Array) -> float | None:
    """The lowest target if many rows share it, or else 0 if none is negative."""
    lowest = float(targets.min())
    if (targets == lowest).sum() >= max(10, len(targets) / 100):
        return lowest
    return 0.0 if lowest >= 0 else None
