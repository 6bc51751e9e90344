"""Dividing each stratum among the splits, in a given order of its groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, VAL
from mmedge.runtime.row_matching.hashing import mix_hashes
from mmedge.train.data.grouping import compute_group_minimums

_FRACTION_TOLERANCE = 0.02


class HoldoutFractions(NamedTuple):
    validation: float
    test: float


def count_independent_rows(labels: Array, groups: Array) -> int:
    """Count the unique (stratum, group) pairs."""
    return len(np.unique(np.stack([labels, groups], axis=1), axis=0))


def split_in_order(
    strata: Array, weights: Array, priorities: Array, fractions: HoldoutFractions
) -> Array:
    """Return each unit's split. Within a stratum, the lowest `priorities` are test, then val.

    A stratum keeps at least one training unit. With three units it has a validation unit, and with
    four a test unit, or with three if it is the only stratum.
    """
    ranks, positions = _rank_in_strata(strata, weights, priorities)
    unit_counts = np.bincount(strata)

    def count_units(fraction: float) -> Array:
        """Added rows change the units' weights, so their number decides if that is near enough."""
        by_number = np.bincount(strata, (ranks + 0.5) / unit_counts[strata] < fraction)
        limits = (fraction - _FRACTION_TOLERANCE, fraction + _FRACTION_TOLERANCE)
        return by_number.clip(*(np.bincount(strata, positions < limit) for limit in limits))

    min_test_counts = (unit_counts >= min(4, 2 + len(unit_counts))) & (fractions.test > 0)
    test_counts = np.maximum(count_units(fractions.test), min_test_counts)
    held_out_counts = np.maximum(count_units(sum(fractions)), test_counts + 1)
    max_counts = np.where(unit_counts > 2 - (len(unit_counts) == 1), unit_counts - 1, 0)
    is_held_out = ranks < np.minimum(held_out_counts, max_counts)[strata]
    held_out_splits = np.where(ranks < test_counts[strata], TEST, VAL)
    return np.where(is_held_out, held_out_splits, TRAIN).astype(np.int8)


def split_at_random(
    groups: Array, group_hashes: Array, strata: Array, fractions: HoldoutFractions, seed: int
) -> Array:
    """Return each row's split.

    A group's priority depends only on its hash and `seed`, so adding or reordering rows moves only
    the few groups that are next to a boundary between splits.
    """
    group_strata, weights = _assign_group_strata(groups, strata)
    # Equal rows that are not grouped are told apart by their order.
    ties = np.unique(group_hashes + mix_hashes(group_strata), return_inverse=True)[1]
    occurrences, _ = _rank_in_strata(ties, weights, np.arange(len(ties)))
    salts = mix_hashes(mix_hashes(occurrences) + np.uint64(seed % 2**64))
    priorities = mix_hashes(group_hashes + salts)
    is_oversized = np.bincount(groups) > sum(fractions) * len(groups)
    priorities = priorities >> np.uint64(1) | is_oversized.astype(np.uint64) << np.uint64(63)
    splits: Array = split_in_order(group_strata, weights, priorities, fractions)[groups]
    return splits


def move_strata_to_training(splits: Array, groups: Array, strata: Array) -> Array:
    """Give each stratum that has no training row the group of its first row."""
    first_rows = np.unique(strata, return_index=True)[1]
    is_absent = ~np.isin(strata[first_rows], strata[splits == TRAIN])
    return np.where(np.isin(groups, groups[first_rows[is_absent]]), np.int8(TRAIN), splits)


def stratify_groups(groups: Array, strata: Array, fractions: Sequence[float], seed: int) -> Array:
    """Return each row's fold, an index into `fractions`. No group spans two folds."""
    groups = np.unique(groups, return_inverse=True)[1]
    group_strata, weights = _assign_group_strata(groups, strata)
    rng = np.random.default_rng(seed)
    _, positions = _rank_in_strata(group_strata, weights, rng.random(len(weights)))
    # A random rotation of each stratum spreads the small ones over all folds.
    positions = (positions + rng.random(group_strata.max() + 1)[group_strata]) % 1
    folds: Array = np.searchsorted(np.cumsum(fractions)[:-1], positions)[groups]
    return folds.astype(np.int8)


def _assign_group_strata(groups: Array, strata: Array) -> tuple[Array, Array]:
    """Return each group's stratum, and its number of rows in that stratum.

    That is the rarest stratum of its rows. Groups that mix only common strata have one of their
    own, because added rows can change which of those is rarest.
    """
    _, strata, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    rarest_first = np.argsort(sizes, kind="stable")
    rarest = rarest_first[compute_group_minimums(np.argsort(rarest_first)[strata], groups)]
    weights, group_sizes = np.bincount(groups, strata == rarest[groups]), np.bincount(groups)
    is_mixed = (weights < group_sizes) & (sizes[rarest] >= sizes.mean() / 2)
    group_strata = np.unique(np.where(is_mixed, -1, rarest), return_inverse=True)[1]
    return group_strata, np.where(is_mixed, group_sizes, weights)


def _rank_in_strata(strata: Array, weights: Array, priorities: Array) -> tuple[Array, Array]:
    """Each unit's rank in its stratum, and the stratum's fraction of weight below its middle."""
    order = np.lexsort((priorities, strata))
    counts, totals = np.bincount(strata), np.bincount(strata, weights)
    ranks, midpoints = np.empty(len(order), np.int64), np.empty(len(order))
    ranks[order] = np.arange(len(order))
    midpoints[order] = weights[order].cumsum() - weights[order] / 2
    positions = (midpoints - (totals.cumsum() - totals)[strata]) / totals[strata]
    return ranks - (counts.cumsum() - counts)[strata], positions
