"""Why a row's prediction is doubtful: the content of the `warning` column."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array


class WarningCause(StrEnum):
    OUT_OF_RANGE = "far outside the training range"
    UNSEEN_CATEGORY = "an unseen category"
    UNSEEN_LANGUAGE = "a missing or unseen language"
    UNREADABLE = "unreadable to the encoder"
    TRUNCATED = "truncated"
    TIME_ZONE_ADDED = "has a time zone, and the training values had none"
    TIME_ZONE_OMITTED = "has no time zone, and the training values had one"
    NO_INPUT = "no input at all"
    TOTALS_ROW = "a totals row"


class RowWarning(NamedTuple):
    """It holds no cell value, so a model has a bounded number of distinct warnings."""

    column: str | None  # None if it applies to the whole row.
    cause: WarningCause

    def __str__(self) -> str:
        return str(self.cause) if self.column is None else f"column {self.column!r}: {self.cause}"


type RowWarnings = dict[RowWarning, Array]  # The indices of the rows that have each warning.


def collect_warnings(row_masks: Mapping[RowWarning, Array]) -> RowWarnings:
    """Convert boolean masks to row indices, and drop the warnings that no row has."""
    return {warning: np.flatnonzero(mask) for warning, mask in row_masks.items() if mask.any()}


def merge_warnings(items: Iterable[tuple[RowWarning, Array]]) -> RowWarnings:
    """Return the union of the row indices of each warning."""
    index_arrays = defaultdict(list)
    for warning, row_indices in items:
        if len(row_indices):
            index_arrays[warning].append(row_indices)
    return {warning: np.unique(np.concatenate(arrays)) for warning, arrays in index_arrays.items()}


def concat_warnings(batch_warnings: Iterable[RowWarnings], offsets: Iterable[int]) -> RowWarnings:
    """`offsets` has the index of each batch's first row."""
    return merge_warnings(
        (warning, row_indices + offset)
        for warnings, offset in zip(batch_warnings, offsets, strict=False)
        for warning, row_indices in warnings.items()
    )


def format_warnings(warnings: RowWarnings) -> dict[int, str]:
    """Return the `warning` cell of each row that has one, by row index."""
    messages = defaultdict(list)
    for warning in sorted(warnings, key=str):
        message = str(warning)
        for row_index in warnings[warning].tolist():
            messages[row_index].append(message)
    return {row_index: "; ".join(row_messages) for row_index, row_messages in messages.items()}
