"""Splitting a parsed table: which rows form groups, and which column orders them in time."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import DataSplits
from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.media.references import Media
from mmedge.runtime.row_matching.hashing import combine_hashes, hash_cells, hash_values
from mmedge.runtime.tables.columns import MEDIA_KINDS, ColumnKind, ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.runtime.tables.value_parsing import (
    is_missing,
    normalize_category,
    normalize_column_name,
)
from mmedge.train.data.column_fitting import parse_training_rows
from mmedge.train.data.column_inference import ColumnDecision, infer_column_kind
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.grouping import NO_KEY, GroupConstraint
from mmedge.train.data.media_validation import MediaInfo
from mmedge.train.data.splitting import SPLIT_ALIASES, SplitInputs, Strata, assign_splits
from mmedge.train.data.time_splitting import RowTimes, is_sorted_by_time

# Shorter texts and signals, such as "Love it!", can be equal by chance, so they group no rows.
_MIN_GROUPING_LENGTH = 50
# With fewer distinct rows than this fraction, as with a few categories, rows repeat by chance.
_MIN_DISTINCT_FRACTION = 0.2
_KIND_SAMPLE_SIZE = 200
_CONTENT_DESCRIPTIONS = {
    "image": "an image",
    "audio": "a clip",
    "video": "a video",
    "signal": "a signal",
    "text": "a long text",
}


@dataclass(frozen=True)
class ParsedTable:
    raw_rows: RowBatch
    rows: RowBatch
    columns: Sequence[ColumnSpec]
    decisions: Mapping[str, ColumnDecision]
    media_info: Mapping[Media, MediaInfo]
    reader: TableReader


def split_table(
    table: ParsedTable, roles: ColumnRoles, targets: Array, strata: Strata, seed: int
) -> tuple[DataSplits, Array]:
    """Return the split record and each row's group."""
    rows, columns = table.rows, table.columns
    cell_hashes = hash_cells(rows, columns, lambda media: table.media_info[media].content_hash)
    # The split must not depend on the order of the table's columns.
    order = np.argsort([normalize_column_name(column.name) for column in columns]).tolist()
    row_hashes = combine_hashes(cell_hashes[:, order])
    id_constraints = _build_id_constraints(table, roles)
    constraints = [*id_constraints, *_build_content_constraints(table, cell_hashes, order)]
    if len(np.unique(row_hashes, return_counts=True)[1]) >= _MIN_DISTINCT_FRACTION * rows.row_count:
        # Rows with equal inputs but different ids are equal by chance, and are not duplicates.
        keys = np.stack([row_hashes, *(constraint.keys for constraint in id_constraints)], axis=1)
        row_keys = combine_hashes(keys) if id_constraints else row_hashes
        constraints.append(GroupConstraint("every input", row_keys))
    user_splits = None
    if roles.split:
        user_splits = _parse_splits(roles.split, table.raw_rows.columns[roles.split])
    inputs = SplitInputs(row_hashes, strata, constraints, _find_times(table, roles))
    splits, groups = assign_splits(inputs, user_splits, seed)
    return DataSplits.build(splits, rows, columns, cell_hashes, targets), groups


def _sort_names(table: ParsedTable) -> list[str]:
    return sorted(table.decisions, key=normalize_column_name)


def _build_id_constraints(table: ParsedTable, roles: ColumnRoles) -> list[GroupConstraint]:
    def hash_ids(cells: Sequence[Hashable]) -> Array:
        keys = ["" if is_missing(cell) else normalize_category(cell) for cell in cells]
        return np.where([bool(key) for key in keys], hash_values(keys), NO_KEY)

    inferred_names = [name for name in _sort_names(table) if table.decisions[name].is_group_id]
    return [
        GroupConstraint(repr(name), hash_ids(table.raw_rows.columns[name]), name in roles.groups)
        for name in dict.fromkeys([*roles.groups, *inferred_names])
    ]


def _build_content_constraints(
    table: ParsedTable, cell_hashes: Array, column_order: Sequence[int]
) -> Iterator[GroupConstraint]:
    def is_grouping_media(media: Media | None) -> bool:
        shape = table.media_info[media].shape if media else None
        return bool(media) and not (shape and math.prod(shape) < _MIN_GROUPING_LENGTH)

    for index in column_order:
        column, hashes = table.columns[index], cell_hashes[:, index]
        cells = table.rows.columns[column.name]
        if column.kind in MEDIA_KINDS:
            has_key = [is_grouping_media(cell) for cell in cells]
        elif column.kind == "text":
            has_key = [len(cell) >= _MIN_GROUPING_LENGTH for cell in cells]
        else:
            continue
        yield GroupConstraint(_CONTENT_DESCRIPTIONS[column.kind], np.where(has_key, hashes, NO_KEY))


def _parse_splits(name: str, cells: Sequence[Any]) -> Array:
    keys = [normalize_category(cell) for cell in cells]
    if unknown_keys := sorted(set(keys) - SPLIT_ALIASES.keys()):
        raise MmedgeError(
            f"The split {name!r} contains {format_value(unknown_keys)}. Expected train, val or "
            "test."
        )
    return np.array([SPLIT_ALIASES[key] for key in keys], np.int8)


def _find_times(table: ParsedTable, roles: ColumnRoles) -> RowTimes | None:
    """Return those of `--time-column`, or else of a date column that sorts the rows."""
    if name := roles.time_column:
        times, errors = _parse_times(table, name, "date" if _has_dates(table, name) else "number")
        if errors:
            raise MmedgeError(
                f"--time-column needs dates or numbers, and {len(errors):,} cells are neither, "
                f"such as {errors[min(errors)]}"
            )
        return RowTimes(name, times, is_required=True)
    for name in _sort_names(table) if roles.infers_time_column else ():
        if name != roles.label and _has_dates(table, name):
            times, _ = _parse_times(table, name, "date")
            if is_sorted_by_time(times):
                return RowTimes(name, times, is_required=False)
    return None


def _has_dates(table: ParsedTable, name: str) -> bool:
    """A column may hold dates without being an input of that kind."""
    if (kind := table.decisions[name].kind) in ("date", "number", *MEDIA_KINDS):
        return kind == "date"
    cells = table.raw_rows.columns[name]
    sample = [cells[row] for row in range(0, len(cells), 1 + len(cells) // _KIND_SAMPLE_SIZE)]
    return infer_column_kind(name, sample, None, is_specified=True).kind == "date"


def _parse_times(table: ParsedTable, name: str, kind: ColumnKind) -> tuple[Array, dict[int, str]]:
    """Return each row's time, and the errors by row."""
    rows = table.rows
    if table.decisions[name].kind != kind:
        columns = [ColumnSpec(name=name, kind=kind)]
        _, rows = parse_training_rows(table.reader, table.raw_rows, columns)
    return np.asarray(rows.columns[name], np.float64), rows.errors
