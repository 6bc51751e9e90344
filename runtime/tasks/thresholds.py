"""Choosing probability thresholds for F1 on validation rows."""

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.scorers import divide_or_nan

_LOGITS = np.linspace(-7, 3, 101)
_CANDIDATES = 1 / (1 + np.exp(-_LOGITS))
_SMOOTHING_WIDTH = 0.3  # In logits. The peak of a raw F1 curve follows a few rows.
# A label with this many positive rows gets the midpoint of its own threshold and the common one.
_SHRINKAGE_ROWS = 50
_RELIABLE_ROWS = 20  # A label with fewer positive rows counts less toward the common threshold.


def fit_f1_thresholds(probabilities: Array, is_positive: Array, *, is_macro: bool) -> Array:
    """Return a threshold for each column of the [rows, labels] arrays.

    One common threshold maximizes micro-F1. For macro-F1, each label's best threshold is shrunk
    toward the best common one, the more the rarer the label is.
    """
    columns = list(zip(probabilities.T, is_positive.T, strict=True))
    # [labels, candidates]
    true_positives = np.array([_count_above_candidates(p[mask]) for p, mask in columns])
    predicted_counts = np.array([_count_above_candidates(p) for p, _ in columns])
    supports = is_positive.sum(axis=0)
    if not supports.any():
        return np.full(len(supports), 0.5)
    totals = predicted_counts + supports[:, None]
    if is_macro:
        curves = np.nan_to_num(divide_or_nan(2 * true_positives, totals))
        common_logit = _find_best_logits(
            np.average(curves, 0, np.minimum(supports, _RELIABLE_ROWS))
        )
        shrinkage = _SHRINKAGE_ROWS / (_SHRINKAGE_ROWS + supports)
        logits = shrinkage * common_logit + (1 - shrinkage) * _find_best_logits(curves)
    else:
        logits = np.full(len(supports), _find_best_logits(true_positives.sum(0) / totals.sum(0)))
    thresholds: Array = 1 / (1 + np.exp(-logits))
    return thresholds


def _count_above_candidates(probabilities: Array) -> Array:
    counts: Array = len(probabilities) - np.searchsorted(np.sort(probabilities), _CANDIDATES)
    return counts


def _find_best_logits(curves: Array) -> Array:
    """The peak of each smoothed curve. On a plateau, the threshold closest to 0.5."""
    kernel = np.exp(-np.square((_LOGITS[:, None] - _LOGITS) / _SMOOTHING_WIDTH) / 2)
    smoothed = curves @ (kernel / kernel.sum(axis=0))
    best_logits: Array = _LOGITS[(smoothed - 1e-6 * np.abs(_LOGITS)).argmax(axis=-1)]
    return best_logits
