"""Choosing the train, validation and test rows: as the user marked them, by time, or at random."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import SPLIT_NAMES, TEST, TRAIN, VAL
from mmedge.runtime.errors import MmedgeError
from mmedge.train.data.grouping import NO_KEY, GroupConstraint, compute_groups, hash_groups
from mmedge.train.data.stratification import (
    HoldoutFractions,
    move_strata_to_training,
    split_at_random,
)
from mmedge.train.data.time_splitting import RowTimes, split_by_time

log = logging.getLogger(__name__)

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
_VALIDATION_AND_TEST = HoldoutFractions(validation=0.15, test=0.15)
_VALIDATION_ONLY = HoldoutFractions(validation=0.15, test=0)
_MIN_POOLED_STRATUM_ROWS = 20
# Groups conflict with a split by time if they move more of the rows than this to another split.
_MAX_MOVED_FRACTION, _MAX_MOVED_FRACTION_IF_REQUIRED = 0.03, 0.2


class Strata(NamedTuple):
    """Each row's stratum. If they are classes, each must have a training row."""

    ids: Array
    are_classes: bool = True


@dataclass(frozen=True)
class SplitInputs:
    row_hashes: Array
    strata: Strata
    constraints: Sequence[GroupConstraint] = ()  # In order of precedence.
    times: RowTimes | None = None

    def select_rows(self, rows: Array) -> "SplitInputs":
        return SplitInputs(
            self.row_hashes[rows],
            self.strata._replace(ids=self.strata.ids[rows]),
            [constraint.select_rows(rows) for constraint in self.constraints],
            self.times and self.times._replace(values=self.times.values[rows]),
        )


class SplitAssignment(NamedTuple):
    """Each row's split and group. No group spans two splits."""

    splits: Array
    groups: Array


def assign_splits(inputs: SplitInputs, user_splits: Array | None, seed: int) -> SplitAssignment:
    """Split the rows, or keep `user_splits` and add validation rows if it has none."""
    if user_splits is None:
        return _split_rows(inputs, _VALIDATION_AND_TEST, seed)
    splits = user_splits.copy()
    if not (splits == TRAIN).any():
        raise MmedgeError("The --split column marks no usable row as train.")
    if not (splits == VAL).any():
        rows = np.flatnonzero(splits == TRAIN)
        splits[rows] = _split_rows(inputs.select_rows(rows), _VALIDATION_ONLY, seed).splits
    elif inputs.times and inputs.times.is_required:
        raise MmedgeError("--split marks validation rows, so --time-column has no rows to choose.")
    for constraint in inputs.constraints:
        leak_count, description = _count_leaks(constraint, splits), constraint.description
        if leak_count and constraint.is_required:
            raise MmedgeError(f"--split puts rows with the same {description} in different splits.")
        if leak_count:
            log.warning(
                f"In your split, {leak_count:,} held-out rows share {description} with training."
            )
    constraints = [constraint.restrict_to_splits(splits) for constraint in inputs.constraints]
    return SplitAssignment(splits, compute_groups(constraints, len(splits)))


def _split_rows(inputs: SplitInputs, fractions: HoldoutFractions, seed: int) -> SplitAssignment:
    constraints = [
        constraint
        for constraint in inputs.constraints
        if constraint.count_unique_keys() < constraint.count_keyed_rows()
    ]
    if times := inputs.times:
        if assignment := _split_by_time(times, inputs.strata, constraints, fractions):
            return assignment
        problem = "its values cannot divide the rows, with their groups, into large enough splits"
        if times.is_required:
            raise MmedgeError(
                f"Cannot split by --time-column {times.column!r}: {problem}. Pass --split instead."
            )
        log.warning(f"Not splitting by time, though sorted by {times.column!r}: {problem}.")
    return _split_at_random(inputs, constraints, fractions, seed)


def _split_at_random(
    inputs: SplitInputs, constraints: list[GroupConstraint], fractions: HoldoutFractions, seed: int
) -> SplitAssignment:
    """Drop optional constraints, coarsest first, until every split has enough rows."""
    stratum_ids, row_count = inputs.strata.ids, len(inputs.row_hashes)
    if not inputs.strata.are_classes:
        # Added rows move others between such strata, so those that need no protection are pooled.
        _, stratum_ids, sizes = np.unique(stratum_ids, return_inverse=True, return_counts=True)
        stratum_ids = np.where(sizes[stratum_ids] < _MIN_POOLED_STRATUM_ROWS, stratum_ids, -1)
    while True:
        groups = compute_groups(constraints, row_count)
        group_hashes = hash_groups(groups, constraints, inputs.row_hashes)
        # If every stratum has only a few groups, they can fill the splits only when pooled.
        for ids in stratum_ids, np.zeros_like(stratum_ids):
            splits = split_at_random(groups, group_hashes, ids, fractions, seed)
            splits = move_strata_to_training(splits, groups, stratum_ids)
            if _is_usable(splits, inputs.strata, fractions):
                _log_groups(constraints, groups)
                return SplitAssignment(splits, groups)
        optional = [constraint for constraint in constraints if not constraint.is_required]
        if not optional:
            names = ", ".join(SPLIT_NAMES[: 2 + bool(fractions.test)])
            raise MmedgeError(
                f"{row_count:,} rows in {groups.max() + 1:,} groups are too few to fill "
                f"the {names} splits. Add rows, or pass --split."
            )
        coarsest = min(optional, key=GroupConstraint.count_unique_keys)
        constraints = [constraint for constraint in constraints if constraint is not coarsest]
        log.warning(
            f"Not grouping by {coarsest.description}: its {coarsest.count_unique_keys():,} values "
            "form groups that are too large to split. The test metrics apply only to rows that "
            "share those values."
        )


def _split_by_time(
    times: RowTimes, strata: Strata, constraints: list[GroupConstraint], fractions: HoldoutFractions
) -> SplitAssignment | None:
    """Return None if the times, or the required groups, allow no such split."""
    row_count = len(times.values)
    ungrouped_splits = split_by_time(times.values, np.arange(row_count), fractions)

    def get_moved_fraction(constraints: list[GroupConstraint]) -> float:
        splits = split_by_time(times.values, compute_groups(constraints, row_count), fractions)
        return float((splits != ungrouped_splits).mean())

    kept = [constraint for constraint in constraints if constraint.is_required]
    moved_fraction = get_moved_fraction(kept) if kept else 0.0
    if moved_fraction > _MAX_MOVED_FRACTION_IF_REQUIRED:
        if not times.is_required:
            return None
        log.warning("The --group values span long periods, so the splits overlap in time.")
    dropped: list[GroupConstraint] = []
    for constraint in (constraint for constraint in constraints if not constraint.is_required):
        has_conflict = (
            get_moved_fraction([*kept, constraint]) > moved_fraction + _MAX_MOVED_FRACTION
        )
        (dropped if has_conflict else kept).append(constraint)
    groups = compute_groups(kept, row_count)
    splits = _split_groups_by_time(times, groups, strata, fractions)
    if splits is None:
        return None
    hint = "" if times.is_required else " The table is sorted by it; --no-time-split ignores that."
    log.info(f"Splitting by time: the held-out rows are the latest in {times.column!r}.{hint}")
    _log_groups(kept, groups)
    for constraint in dropped:
        log.info(
            f"{_count_leaks(constraint, splits):,} held-out rows share {constraint.description} "
            "with earlier training rows, as future rows will."
        )
    return SplitAssignment(splits, groups)


def _split_groups_by_time(
    times: RowTimes, groups: Array, strata: Strata, fractions: HoldoutFractions
) -> Array | None:
    """A class is split at its own times if it would have no training row, or all are if needed."""
    splits = split_by_time(times.values, groups, fractions)
    if not strata.are_classes:
        return splits if _is_usable(splits, strata, fractions) else None
    class_splits = split_by_time(times.values, groups, fractions, strata.ids)
    is_late = (strata.ids >= 0) & ~np.isin(strata.ids, strata.ids[splits == TRAIN])
    is_moved = np.isin(groups, groups[is_late & (class_splits == TRAIN)])
    splits[is_moved] = TRAIN
    if _is_usable(splits, strata, fractions):
        if is_moved.any():
            log.warning(
                f"{len(np.unique(strata.ids[is_late])):,} classes first appear after the training "
                f"period. Their earliest {is_moved.sum():,} rows are used for training."
            )
        return splits
    if not _is_usable(class_splits, strata, fractions):
        return None
    log.warning("The classes occur in different periods, so each is split at its own times.")
    return class_splits


def _is_usable(splits: Array, strata: Strata, fractions: HoldoutFractions) -> bool:
    """Each split needs a quarter of its fraction of the rows, and validation needs two classes."""
    min_sizes = np.array([1 - sum(fractions), *fractions]) * len(splits) / 4
    if (np.bincount(splits, minlength=len(SPLIT_NAMES)) < min_sizes).any():
        return False
    has_one_class = np.ptp(strata.ids[splits == VAL]) == 0 and np.ptp(strata.ids) > 0
    return not (strata.are_classes and has_one_class)


def _count_leaks(constraint: GroupConstraint, splits: Array) -> int:
    """Count the held-out rows that share a key with a training row."""
    keys = constraint.keys
    return int(np.isin(keys[(splits != TRAIN) & (keys != NO_KEY)], keys[splits == TRAIN]).sum())


def _log_groups(constraints: Sequence[GroupConstraint], groups: Array) -> None:
    if constraints:
        descriptions = " or ".join(constraint.description for constraint in constraints)
        log.info(
            f"Rows that share {descriptions} stay in one split: "
            f"{groups.max() + 1:,} groups, the largest of {np.bincount(groups).max():,} rows."
        )
