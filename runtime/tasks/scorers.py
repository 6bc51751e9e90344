"""Metrics as functions of row weights, so that a bootstrap sorts and compares rows only once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array

# From row weights [..., rows] to scores [...], which are NaN where the metric is undefined.
type Scorer = Callable[[Array], Array]


def divide_or_nan(numerator: Any, denominator: Any) -> Array:
    quotient: Array = numerator / np.where(denominator > 0, denominator, np.nan)
    return quotient


def average_defined(scores: Array) -> Array:
    """The mean over the last axis of the scores that are not NaN."""
    return divide_or_nan(np.nansum(scores, axis=-1), (~np.isnan(scores)).sum(axis=-1))


def to_json_number(score: Any) -> float | None:
    return None if np.isnan(score) else float(score)


def sum_by_index(weights: Array, indices: Array, index_count: int) -> Array:
    """From [..., rows] to [..., index_count]."""
    return np.apply_along_axis(lambda row: np.bincount(indices, row, index_count), -1, weights)


def create_mean_scorer(row_values: Array) -> Scorer:
    return lambda weights: divide_or_nan(weights @ row_values, weights.sum(axis=-1))


def create_macro_scorer(scorers: Sequence[Scorer]) -> Scorer:
    return lambda weights: average_defined(np.stack([score(weights) for score in scorers], -1))


class RankingCurve:
    """The rows of a binary problem, bucketed by the distinct scores of the positive rows."""

    def __init__(self, scores: Array, is_positive: Array) -> None:
        scores = np.ascontiguousarray(scores)
        self._positive_rows = np.flatnonzero(is_positive)
        thresholds = np.unique(scores[self._positive_rows])
        ranks = np.searchsorted(thresholds, scores)
        # Bucket 2k + 1 holds the scores equal to threshold k, and bucket 2k those just below it.
        buckets = 2 * ranks + (np.append(thresholds, np.float32("inf"))[ranks] == scores)
        self._bucket_count = 2 * len(thresholds) + 1
        self._buckets = buckets.astype(np.min_scalar_type(self._bucket_count))

    def compute_auroc(self, weights: Array) -> Array:
        """The fraction of correctly ordered (positive, negative) pairs. A tie counts as half."""
        positives, totals = self._sum_by_bucket(weights)
        negatives = totals - positives
        ordered_pairs = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
        return divide_or_nan(ordered_pairs, positives.sum(-1) * negatives.sum(-1))

    def compute_average_precision(self, weights: Array) -> Array:
        positives, totals = (sums[..., ::-1] for sums in self._sum_by_bucket(weights))
        precisions = divide_or_nan(positives.cumsum(-1), totals.cumsum(-1))
        return divide_or_nan(np.nansum(positives * precisions, axis=-1), positives.sum(-1))

    def _sum_by_bucket(self, weights: Array) -> tuple[Array, Array]:
        """The weights of the positive rows, and of all rows."""
        rows, buckets, count = self._positive_rows, self._buckets, self._bucket_count
        positives = sum_by_index(weights[..., rows], buckets[rows], count)
        return positives, sum_by_index(weights, buckets, count)


def summarize_binary_problem(
    scores: Array, is_positive: Array, is_predicted: Array
) -> dict[str, Any]:
    """The entry of one class or label in `evaluate --json`."""
    curve, weights = RankingCurve(scores, is_positive), np.ones(len(scores))
    support, predicted_count = np.count_nonzero(is_positive), np.count_nonzero(is_predicted)
    true_positives = np.count_nonzero(is_positive & is_predicted)
    metrics = {
        "recall": divide_or_nan(true_positives, support),
        "precision": divide_or_nan(true_positives, predicted_count),
        "f1": divide_or_nan(2 * true_positives, support + predicted_count),
        "auroc": curve.compute_auroc(weights),
        "average_precision": curve.compute_average_precision(weights),
    }
    return {"rows": int(support)} | {name: to_json_number(x) for name, x in metrics.items()}


def average_summaries(summaries: Sequence[dict[str, Any]], metric: str) -> float | None:
    """The macro average of one metric of `summarize_binary_problem`."""
    return to_json_number(average_defined(np.array([s[metric] for s in summaries], np.float64)))
