"""Classification metrics, with the definitions of scikit-learn."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.scorers import (
    RankingCurve,
    Scorer,
    average_defined,
    average_summaries,
    create_macro_scorer,
    create_mean_scorer,
    divide_or_nan,
    sum_by_index,
    summarize_binary_problem,
    to_json_number,
)

_CALIBRATION_BINS = 15
_CHUNK_SIZE = 1 << 20  # In probabilities.
_MIN_PROBABILITY = float(np.finfo(np.float64).eps)  # For the log loss, as in scikit-learn.
_UNKNOWN_CLASS_RANK = np.iinfo(np.int32).max


def map_row_chunks(function: Callable[..., Array], matrix: Array, *arrays: Array) -> Array:
    """Apply a row-wise `function` in chunks, so that its temporary arrays stay small."""
    if matrix.size <= _CHUNK_SIZE:
        return function(matrix, *arrays)
    chunks = (np.array_split(x, matrix.size // _CHUNK_SIZE + 1) for x in (matrix, *arrays))
    return np.concatenate([*map(function, *chunks)])


@dataclass(frozen=True)
class ClassifiedRows:
    """A label may exceed the columns of `probabilities`: it is a class that the model lacks."""

    labels: Array
    predictions: Array
    probabilities: Array
    positive_class: int | None  # Of two classes. With None, metrics are averaged over classes.

    def create_scorer(self, metric: str) -> Scorer:
        match metric:
            case "accuracy":
                return create_mean_scorer(self.labels == self.predictions)
            case "balanced_accuracy":
                return self._compute_balanced_accuracy
            case "f1":
                return self._compute_f1
            case "log_loss":
                label_probabilities = _get_label_probabilities(self.probabilities, self.labels)
                clipped = np.maximum(label_probabilities, _MIN_PROBABILITY, dtype=np.float64)
                return create_mean_scorer(-np.log(clipped))
        curves = [
            RankingCurve(self.probabilities[:, i], self.labels == i)
            for i in self._list_averaged_classes()
        ]
        if metric == "auroc":
            return create_macro_scorer([curve.compute_auroc for curve in curves])
        return create_macro_scorer([curve.compute_average_precision for curve in curves])

    def compute_metrics(self, classes: Sequence[str]) -> dict[str, Any]:
        labels, predictions, probabilities = self.labels, self.predictions, self.probabilities
        summaries = [
            summarize_binary_problem(probabilities[:, i], labels == i, predictions == i)
            for i in range(len(classes))
        ]
        averaged = [summaries[i] for i in self._list_averaged_classes()]
        is_known = labels < len(classes)
        confusion = np.zeros((len(classes), len(classes)), np.int64)
        np.add.at(confusion, (labels[is_known], predictions[is_known]), 1)
        positive = self.positive_class
        return {
            **{
                metric: to_json_number(self.create_scorer(metric)(np.ones(len(labels))))
                for metric in ("accuracy", "balanced_accuracy", "f1", "log_loss")
            },
            **{name: average_summaries(averaged, name) for name in ("auroc", "average_precision")},
            "top5": float((compute_label_ranks(labels, probabilities) < 5).mean()),
            "calibration_error": _compute_calibration_error(labels, probabilities),
            "positive_class": None if positive is None else classes[positive],
            "unknown_class_rows": int((~is_known).sum()),
            "classes": dict(zip(classes, summaries, strict=True)),
            "confusion": confusion.tolist(),
        }

    def _list_averaged_classes(self) -> Sequence[int]:
        class_count = self.probabilities.shape[1]
        return range(class_count) if self.positive_class is None else [self.positive_class]

    def _sum_by_class(self, weights: Array, classes: Array) -> Array:
        class_count = max(self.labels.max(initial=0) + 1, self.probabilities.shape[1])
        return sum_by_index(weights, classes, class_count)

    def _count_true_positives(self, weights: Array) -> Array:
        return self._sum_by_class(weights * (self.labels == self.predictions), self.labels)

    def _compute_balanced_accuracy(self, weights: Array) -> Array:
        """The mean recall of the classes that occur."""
        supports = self._sum_by_class(weights, self.labels)
        return average_defined(divide_or_nan(self._count_true_positives(weights), supports))

    def _compute_f1(self, weights: Array) -> Array:
        totals = sum(self._sum_by_class(weights, x) for x in (self.labels, self.predictions))
        scores = divide_or_nan(2 * self._count_true_positives(weights), totals)
        positive = self.positive_class
        return average_defined(scores) if positive is None else scores[..., positive]


def compute_accuracy_points(targets: Array, row_weights: Array | None = None) -> Array:
    """Return [rows, classes]: the expected accuracy points for predicting each class in each row.

    `targets` holds one-hot labels or probabilities. Without `row_weights`, all classes have equal
    weight, except that a class with a support below 1 has proportionally less.
    """
    if row_weights is None:
        weighted = targets / np.maximum(targets.sum(axis=0), 1)
    else:
        weighted = targets * row_weights[:, None]
    points: Array = 100 * weighted / weighted.sum()
    return points


def compute_macro_weights(languages: Sequence[str]) -> Array:
    """Return row weights that sum to 1 for each language. A row with no language has weight 0."""
    row_counts = Counter(languages)
    return np.array([1 / row_counts[language] if language else 0.0 for language in languages])


def compute_label_ranks(labels: Array, probabilities: Array) -> Array:
    """Return the 0-based rank of each row's label. Ties are broken by class index."""
    return map_row_chunks(_compute_chunk_ranks, probabilities, labels)


def _compute_chunk_ranks(probabilities: Array, labels: Array) -> Array:
    label_probabilities = _get_label_probabilities(probabilities, labels)[:, None]
    has_lower_index = np.arange(probabilities.shape[1]) < labels[:, None]
    wins_tie = has_lower_index & (probabilities == label_probabilities)
    ranks = ((probabilities > label_probabilities) | wins_tie).sum(axis=1)
    return np.where(labels < probabilities.shape[1], ranks, _UNKNOWN_CLASS_RANK)


def _get_label_probabilities(probabilities: Array, labels: Array) -> Array:
    """A class that the model lacks has a probability of 0."""
    is_known = labels < probabilities.shape[1]
    return np.where(is_known, probabilities[np.arange(len(labels)), labels * is_known], 0)


def compute_top_k_metrics(ranks: Array) -> dict[str, Any]:
    return {
        "rows": len(ranks),
        "accuracy": _divide_or_none(int((ranks == 0).sum()), len(ranks)),
        "top5": _divide_or_none(int((ranks < 5).sum()), len(ranks)),
    }


def compute_language_metrics(ranks: Array, languages: Array) -> dict[str, Any]:
    """Micro averages weight all rows equally, and macro averages all languages."""
    overall, names = compute_top_k_metrics(ranks), sorted(set(languages.tolist()) - {""})
    by_language = {name: compute_top_k_metrics(ranks[languages == name]) for name in names}

    def compute_macro_average(metric: str) -> float | None:
        return _divide_or_none(sum(by_language[name][metric] for name in names), len(names))

    return {
        "micro": overall["accuracy"],
        "macro": compute_macro_average("accuracy"),
        "micro_top5": overall["top5"],
        "macro_top5": compute_macro_average("top5"),
        "languages": by_language,
    }


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _compute_calibration_error(labels: Array, probabilities: Array) -> float:
    confidences = probabilities.max(axis=1)
    bins = np.minimum((confidences * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    bin_errors = np.bincount(bins, confidences - (probabilities.argmax(axis=1) == labels))
    return float(np.abs(bin_errors).sum() / len(labels))
