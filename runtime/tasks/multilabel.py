"""Multilabel: each row has any number of labels.

Targets are int8 [rows, labels] indicators, and UNLABELED throughout a row whose cell is missing.
"""

from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.list_cells import create_list_field, is_list_cell, split_list_cell
from mmedge.runtime.tables.value_parsing import is_empty, is_missing
from mmedge.runtime.tasks.categorical import UNLABELED, CategoricalTask, to_float_columns
from mmedge.runtime.tasks.names import METRICS_BY_TASK, MultilabelMetric
from mmedge.runtime.tasks.protocol import MAX_RARE_CLASS_ROWS, ColumnBuilder
from mmedge.runtime.tasks.scorers import (
    Scorer,
    average_defined,
    average_summaries,
    divide_or_nan,
    sum_by_index,
    summarize_binary_problem,
    to_json_number,
)
from mmedge.runtime.tasks.thresholds import fit_f1_thresholds

MAX_LABELS = 2000


class MultilabelTask(CategoricalTask):
    name: Literal["multilabel"] = "multilabel"
    metric: MultilabelMetric = "f1_macro"
    separator: str = "|"  # Between labels in text, with any space that the training table had.
    thresholds: list[float]  # A label is predicted if its probability is at least its threshold.

    def parse_labels(self, cells: Sequence[Any], *, keeps_unknown: bool = False) -> Array:
        """Text has no other spelling of an empty list than an empty cell, but lists do."""
        indices, has_lists = self._build_class_index(), any(map(is_list_cell, cells))
        rows, columns, unlabeled_rows = [], [], []
        for row, cell in enumerate(cells):
            if is_missing(cell) and self._normalize_cell(cell) not in indices:
                if has_lists or not (is_empty(cell) or cell.strip().lower() == "none"):
                    unlabeled_rows.append(row)
                continue
            for key in map(self._normalize_cell, split_list_cell(cell, self.separator)):
                if keeps_unknown or key in indices:
                    rows.append(row)
                    columns.append(indices.setdefault(key, len(indices)))
        if (unknown_count := len(indices) - len(self.classes)) > MAX_LABELS:
            raise MmedgeError(
                f"The label column has {unknown_count:,} labels that the model lacks. Expected "
                f"its labels, as lists or joined by {self.separator!r}."
            )
        targets = np.zeros((len(cells), len(indices)), np.int8)
        targets[rows, columns], targets[unlabeled_rows] = 1, UNLABELED
        return targets

    def get_labeled_mask(self, targets: Array) -> Array:
        return targets[:, 0] >= 0

    def compute_strata(self, targets: Array) -> Array:
        """Each row's rarest label. The rows with no labels are one more stratum."""
        is_positive = targets > 0
        order = is_positive.sum(axis=0).argsort(kind="stable")
        rarest = order[is_positive[:, order].argmax(axis=1)]
        strata = np.where(is_positive.any(axis=1), rarest, len(order))
        return np.where(self.get_labeled_mask(targets), strata, UNLABELED)

    def predict_labels(self, outputs: Array) -> Array:
        is_predicted: Array = outputs >= np.array(self.thresholds)
        return is_predicted

    def compute_confidence(self, outputs: Array) -> Array:
        """The margin of the least certain label, as for two classes."""
        thresholds = np.array(self.thresholds)
        positive, negative = outputs * (1 - thresholds), (1 - outputs) * thresholds
        margins: Array = (np.abs(positive - negative) / (positive + negative)).min(axis=1)
        return margins

    def fit_decision_rule(self, outputs: Array, targets: Array, training_targets: Array) -> Self:
        thresholds = fit_f1_thresholds(outputs, targets > 0, is_macro=self.metric == "f1_macro")
        is_rare = training_targets.sum(axis=0) <= MAX_RARE_CLASS_ROWS
        thresholds[is_rare] = np.maximum(thresholds[is_rare], 0.5)
        return self.model_copy(update={"thresholds": thresholds.tolist()})

    def _replace_threshold(self, threshold: float) -> Self:
        return self.model_copy(update={"thresholds": [threshold] * len(self.classes)})

    def describe_target(self) -> str:
        return f"multilabel with {len(self.classes):,} labels"

    def describe_decision_rule(self) -> str:
        lowest, highest = (f"{extreme(self.thresholds):.3g}" for extreme in (min, max))
        limit = lowest if lowest == highest else f"its threshold, from {lowest} to {highest}"
        return f"each label whose probability reaches {limit}"

    def get_output_schema(self) -> pa.Schema:
        field = create_list_field("prediction", self._get_class_values().type, self.separator)
        return pa.schema([field, *self._get_probability_fields()])

    def create_column_builder(self) -> ColumnBuilder:
        class_values = self._get_class_values()
        classes, list_type = class_values.to_pylist(), pa.list_(class_values.type)

        def build_columns(outputs: Array, failed_rows: Collection[int]) -> list[pa.Array]:
            label_lists: list[Any] = [
                None if row in failed_rows else [] for row in range(len(outputs))
            ]
            for row, index in np.argwhere(self.predict_labels(outputs)).tolist():
                label_lists[row].append(classes[index])
            return [pa.array(label_lists, list_type), *to_float_columns(outputs.T, failed_rows)]

        return build_columns

    def create_scorer(self, outputs: Array, targets: Array) -> Scorer:
        return _create_f1_scorer(self.metric, self.predict_labels(outputs), targets)

    def _compute_task_metrics(self, outputs: Array, targets: Array) -> dict[str, Any]:
        predictions, weights = self.predict_labels(outputs), np.ones(len(targets))
        summaries = [
            summarize_binary_problem(outputs[:, i], targets[:, i] > 0, predictions[:, i])
            | {"threshold": threshold}
            for i, threshold in enumerate(self.thresholds)
        ]
        return {
            **{
                metric: to_json_number(_create_f1_scorer(metric, predictions, targets)(weights))
                for metric in METRICS_BY_TASK[self.name]
            },
            "average_precision": average_summaries(summaries, "average_precision"),
            "unknown_class_rows": int(targets[:, len(self.classes) :].any(axis=1).sum()),
            "labels": dict(zip(self.classes, summaries, strict=True)),
        }

    def sample_targets(self, outputs: Array, quantiles: Array) -> Array:
        return (quantiles < outputs).astype(np.int8)

    def compute_regrets(self, actual: Array, expected: Array) -> Array:
        """A changed label costs its distance from the threshold, over its support in `f1_macro`."""
        is_changed = self.predict_labels(actual) != self.predict_labels(expected)
        supports = expected.sum(axis=0).clip(1) if self.metric == "f1_macro" else 1
        regrets: Array = (is_changed * np.abs(expected - self.thresholds) / supports).sum(axis=1)
        return regrets

    def compute_agreement(self, actual: Array, expected: Array) -> Array:
        """The Jaccard index of the two sets of labels."""
        first, second = self.predict_labels(actual), self.predict_labels(expected)
        jaccard = divide_or_nan((first & second).sum(axis=1), (first | second).sum(axis=1))
        return np.nan_to_num(jaccard, nan=1.0)

    def compute_expected_drop(self, actual: Array, expected: Array) -> float:
        def compute_expected_f1(predictions: Array) -> float:
            axis = 0 if self.metric == "f1_macro" else None
            totals = (expected + predictions).sum(axis)
            return float(np.nanmean(divide_or_nan(2 * (expected * predictions).sum(axis), totals)))

        before, after = (compute_expected_f1(self.predict_labels(p)) for p in (expected, actual))
        return 100 * (before - after)


def _create_f1_scorer(metric: str, predictions: Array, targets: Array) -> Scorer:
    """The macro average omits a label that is neither present nor predicted."""
    hits = predictions & (targets[:, : predictions.shape[1]] > 0)
    entries = [np.nonzero(indicators) for indicators in (hits, predictions, targets)]

    def compute_f1(weights: Array) -> Array:
        true_positives, predicted_counts, supports = (
            sum_by_index(weights[..., rows], labels, targets.shape[1]) for rows, labels in entries
        )
        totals = predicted_counts + supports
        if metric == "f1_macro":
            return average_defined(divide_or_nan(2 * true_positives, totals))
        return divide_or_nan(2 * true_positives.sum(axis=-1), totals.sum(axis=-1))

    return compute_f1
