"""Classification: each row has one class. Targets and predictions are class indices."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from mmedge.runtime.arrays import Array
from mmedge.runtime.tables.value_parsing import BOOLEANS, MISSING_VALUE_MARKERS, is_boolean_column
from mmedge.runtime.tasks.categorical import (
    UNKNOWN_CLASS,
    UNLABELED,
    CategoricalTask,
    to_float_columns,
)
from mmedge.runtime.tasks.classification_metrics import (
    ClassifiedRows,
    compute_accuracy_points,
    map_row_chunks,
)
from mmedge.runtime.tasks.names import ClassificationMetric
from mmedge.runtime.tasks.protocol import MAX_RARE_CLASS_ROWS, ColumnBuilder
from mmedge.runtime.tasks.scorers import Scorer
from mmedge.runtime.tasks.thresholds import fit_f1_thresholds

_F1_EXPONENTS = np.linspace(0, 1, 6)  # From the likeliest class to balanced accuracy's rule.
_PROBABILITY_METRICS = "auroc", "average_precision", "log_loss"  # They ignore the decision rule.
_MIN_PROBABILITY = 1e-30


class ClassificationTask(CategoricalTask):
    name: Literal["classification"] = "classification"
    metric: ClassificationMetric = "accuracy"
    weights: list[float]  # The decision rule: the class with the largest weight * probability.
    # Of two classes, the index of the rarer in training. `f1` and `average_precision` are its.
    positive_class: int = 1

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, fields: Any) -> Any:
        """It has `balanced` for `metric`. Its weights are equal, or the inverse frequencies."""
        if isinstance(fields, dict) and "balanced" in fields:
            fields = dict(fields)
            fields["metric"] = "balanced_accuracy" if fields.pop("balanced") else "accuracy"
            weights = fields.get("weights")
            if isinstance(weights, list) and len(weights) == 2:
                fields["positive_class"] = int(weights[1] >= weights[0])
        return fields

    def parse_labels(self, cells: Sequence[Any], *, keeps_unknown: bool = False) -> Array:
        """A missing label is UNLABELED, and by default an unknown one is UNKNOWN_CLASS."""
        keys = list(map(self._normalize_cell, cells))
        indices = self._build_class_index()
        if is_boolean_column(indices):
            by_value = {BOOLEANS.get(key): index for key, index in indices.items()}
            aliases = {key: by_value[x] for key, x in BOOLEANS.items() if x in by_value}
            indices = aliases | indices
        indices = dict.fromkeys(MISSING_VALUE_MARKERS, UNLABELED) | indices
        for index, key in enumerate(sorted(set(keys) - indices.keys()), len(self.classes)):
            is_marker = key.lower() in MISSING_VALUE_MARKERS  # With `match_case`, as in "NaN".
            indices[key] = UNLABELED if is_marker else index if keeps_unknown else UNKNOWN_CLASS
        return np.array([indices[key] for key in keys], np.int64)

    def get_labeled_mask(self, targets: Array) -> Array:
        return targets >= 0

    def compute_strata(self, targets: Array) -> Array:
        strata: Array = np.maximum(targets, UNLABELED)
        return strata

    def predict_labels(self, outputs: Array) -> Array:
        return map_row_chunks(lambda chunk: (chunk * self.weights).argmax(axis=1), outputs)

    def compute_confidence(self, outputs: Array) -> Array:
        """The margin between the two largest weighted probabilities."""
        weighted = outputs * self.weights
        second, first = np.partition(weighted, -2, axis=1)[:, -2:].T
        margins: Array = (first - second) / weighted.sum(axis=1)
        return margins

    def fit_decision_rule(self, outputs: Array, targets: Array, training_targets: Array) -> Self:
        counts = np.bincount(training_targets, minlength=len(self.classes))
        is_rare = counts <= MAX_RARE_CLASS_ROWS
        balanced_weights = np.where(is_rare, 1, counts.max() / np.maximum(counts, 1))
        if self.metric == "balanced_accuracy":
            return self._replace_weights(balanced_weights)
        if self.metric != "f1" or is_rare.sum() >= len(self.classes) - 1:
            return self._replace_weights(np.ones(len(self.classes)))
        if len(self.classes) == 2:
            columns = [self.positive_class]
            is_positive = targets[:, None] == columns
            (threshold,) = fit_f1_thresholds(outputs[:, columns], is_positive, is_macro=False)
            return self._replace_threshold(threshold)
        candidates = (self._replace_weights(balanced_weights**power) for power in _F1_EXPONENTS)
        return max(candidates, key=lambda task: task.compute_score(outputs, targets))

    def _replace_weights(self, weights: Array) -> Self:
        return self.model_copy(update={"weights": weights.tolist()})

    def _replace_threshold(self, threshold: float) -> Self:
        if len(self.classes) != 2:
            return super()._replace_threshold(threshold)
        is_positive = np.arange(2) == self.positive_class
        return self._replace_weights(np.where(is_positive, 1 - threshold, threshold))

    def describe_target(self) -> str:
        return f"classification into {len(self.classes):,} classes"

    def describe_decision_rule(self) -> str:
        if len(set(self.weights)) == 1:
            return "the likeliest class"
        if len(self.classes) == 2:
            threshold = 1 - self.weights[self.positive_class] / sum(self.weights)
            positive_name = self.classes[self.positive_class]
            return f"{positive_name!r} if its probability exceeds {threshold:.3g}"
        return "the likeliest class after weighting the rarer classes up"

    def get_output_schema(self) -> pa.Schema:
        fields = [("prediction", self._get_class_values().type), ("confidence", pa.float32())]
        return pa.schema([*fields, *self._get_probability_fields()])

    def create_column_builder(self) -> ColumnBuilder:
        class_values = self._get_class_values()
        classes, class_type = class_values.to_pylist(), class_values.type

        def build_columns(outputs: Array, failed_rows: Collection[int]) -> list[pa.Array]:
            indices, row_count = self.predict_labels(outputs), len(outputs)
            predictions = [
                None if row in failed_rows else classes[i] for row, i in enumerate(indices.tolist())
            ]
            floats = np.empty((1 + len(classes), row_count), np.float32)
            floats[0], floats[1:] = outputs[np.arange(row_count), indices], outputs.T
            return [pa.array(predictions, class_type), *to_float_columns(floats, failed_rows)]

        return build_columns

    def create_scorer(self, outputs: Array, targets: Array) -> Scorer:
        return self._classify_rows(outputs, targets).create_scorer(self.metric)

    def _compute_task_metrics(self, outputs: Array, targets: Array) -> dict[str, Any]:
        return self._classify_rows(outputs, targets).compute_metrics(self.classes)

    def _classify_rows(self, outputs: Array, targets: Array) -> ClassifiedRows:
        positive_class = self.positive_class if len(self.classes) == 2 else None
        return ClassifiedRows(targets, self.predict_labels(outputs), outputs, positive_class)

    def sample_targets(self, outputs: Array, quantiles: Array) -> Array:
        targets: Array = (outputs[:, :-1].cumsum(axis=1) <= quantiles[:, None]).sum(axis=1)
        return targets

    def compute_regrets(self, actual: Array, expected: Array) -> Array:
        """The KL divergence for a metric of probabilities, or else a weighted probability."""
        if self.metric in _PROBABILITY_METRICS:
            log_ratios = np.log(expected.clip(_MIN_PROBABILITY) / actual.clip(_MIN_PROBABILITY))
            regrets: Array = np.vecdot(expected, log_ratios).clip(0)
        else:
            weighted, rows = expected * self.weights, np.arange(len(expected))
            regrets = weighted.max(axis=1) - weighted[rows, self.predict_labels(actual)]
        return regrets

    def compute_agreement(self, actual: Array, expected: Array) -> Array:
        is_same: Array = self.predict_labels(actual) == self.predict_labels(expected)
        return is_same

    def compute_expected_drop(self, actual: Array, expected: Array) -> float:
        """In points of accuracy, with the class weights of the decision rule."""
        weighted, rows = expected * self.weights, np.arange(len(expected))
        points = compute_accuracy_points(weighted, np.ones(len(rows)))
        before, after = (points[rows, self.predict_labels(p)].sum() for p in (expected, actual))
        return float(before - after)
