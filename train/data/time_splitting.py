"""Splitting by time: the latest rows are test rows, and those before them validation rows."""

from typing import NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import TRAIN
from mmedge.train.data.grouping import compute_group_minimums
from mmedge.train.data.stratification import HoldoutFractions, split_in_order

_MIN_DISTINCT_TIMES = 3
_MIN_RANK_CORRELATION = 0.95  # A log's rows may be slightly out of order.


class RowTimes(NamedTuple):
    column: str
    values: Array  # NaN if missing.
    is_required: bool


def is_sorted_by_time(times: Array) -> bool:
    """Whether the rows are in ascending or descending order of `times`, or nearly so."""
    known_times = times[~np.isnan(times)]
    counts = np.unique(known_times, return_counts=True)[1]
    if len(known_times) < len(times) / 2 or len(counts) < _MIN_DISTINCT_TIMES:
        return False
    # A value in most rows, such as a default date, would make any order look sorted.
    is_dominated = counts.max() > len(known_times) / 2
    min_correlation = 1 - 1e-12 if is_dominated else _MIN_RANK_CORRELATION
    orders = (np.argsort(sign * known_times, kind="stable") for sign in (1, -1))
    row_indices = np.arange(len(known_times))
    return any(np.corrcoef(order, row_indices)[0, 1] >= min_correlation for order in orders)


def split_by_time(
    times: Array, groups: Array, fractions: HoldoutFractions, strata: Array | None = None
) -> Array:
    """Return each row's split. With `strata`, each one is split at its own times.

    A group's time is the middle of its rows' times. Rows with equal times stay together, and those
    with none are training rows.
    """
    first, negated_last = (
        compute_group_minimums(np.where(np.isnan(times), np.inf, sign * times), groups)
        for sign in (1, -1)
    )
    rows = np.flatnonzero(np.isfinite(first)[groups])
    splits = np.full(len(times), TRAIN, np.int8)
    if not len(rows):
        return splits
    middles = first[groups[rows]] / 2 - negated_last[groups[rows]] / 2
    ages = np.unique(-middles, return_inverse=True)[1]  # 0 for the latest time.
    row_strata = 0 if strata is None else np.unique(strata[rows], return_inverse=True)[1]
    units, unit_indices, sizes = np.unique(
        row_strata * len(rows) + ages, return_inverse=True, return_counts=True
    )
    splits[rows] = split_in_order(units // len(rows), sizes, units, fractions)[unit_indices]
    group_splits: Array = compute_group_minimums(splits, groups)
    return group_splits[groups]
