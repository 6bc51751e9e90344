"""Conformal calibration of prediction intervals, separately in ranges of the prediction."""

import math

import numpy as np

from mmedge.runtime.arrays import Array

COVERAGE = 0.9
_BIN_COUNTS = 9, 30  # With three, the ends of a capped target stay overcovered.
_MIN_BIN_ROWS = 100
_ROUND_COUNT = 8
# The outputs were calibrated on the same rows, which covers about this many more of them.
_OVERFITTED_ROWS = 1.5
_MIN_FACTOR = 1e-3


def fit_interval_factors(locations: Array, scores: Array) -> tuple[Array, Array]:
    """Return knots and factors, whose interpolation bounds COVERAGE of `scores` at any location.

    More bins make the factors noisier, so it takes the fewest that give a uniform coverage.
    """
    order = locations.argsort()
    locations, scores = locations[order], scores[order]
    bin_counts = [max(min(count, len(scores) // _MIN_BIN_ROWS), 1) for count in _BIN_COUNTS]
    for bin_count in bin_counts:
        knots, factors = _fit_bins(locations, scores, bin_count)
        if _is_uniform(scores <= np.interp(locations, knots, factors), bin_counts[-1]):
            break
    return knots, factors


def _fit_bins(locations: Array, scores: Array, bin_count: int) -> tuple[Array, Array]:
    knots = np.array([chunk.mean() for chunk in np.array_split(locations, bin_count)])
    factors, level = np.ones(bin_count), min(COVERAGE + _OVERFITTED_ROWS / len(scores), 1)
    for _ in range(_ROUND_COUNT):  # Interpolation couples each bin to its neighbors.
        ratios = np.array_split(scores / np.interp(locations, knots, factors), bin_count)
        # At rank (n + 1) * level. Rounding that rank up would overcover in every small bin.
        factors *= [np.quantile(chunk, level, method="weibull") for chunk in ratios]
        factors = np.maximum(factors, _MIN_FACTOR)
    return knots, factors


def _is_uniform(is_covered: Array, bin_count: int) -> bool:
    """A chi-squared test at about 5%."""
    chunks = np.array_split(is_covered, bin_count)
    squared_errors = sum(len(chunk) * (chunk.mean() - COVERAGE) ** 2 for chunk in chunks)
    statistic = squared_errors / (COVERAGE * (1 - COVERAGE))
    return bool(statistic <= bin_count + 2 * math.sqrt(2 * bin_count))
