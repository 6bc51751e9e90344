"""Reading a table for training: its cells are parsed and validated, and its rows are split."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import (
    SPLIT_NAMES,
    TRAIN,
    DataSplits,
)
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.media.references import Media
from mmedge.runtime.media.spool import MediaSpool
from mmedge.runtime.system.console import format_table
from mmedge.runtime.tables.columns import ColumnKind, ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch, select_rows
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.runtime.tasks.categorical import UNLABELED
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.column_fitting import (
    fit_column,
    infer_table_decimal,
    parse_training_rows,
    remove_totals_row,
)
from mmedge.train.data.column_inference import ColumnDecision
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.media_validation import MediaInfo, inspect_media
from mmedge.train.data.splitting import Strata
from mmedge.train.data.table_splitting import ParsedTable, split_table
from mmedge.train.data.task_building import build_task, fit_task

log = logging.getLogger(__name__)

MAX_TABULAR_COLUMNS = 1024


@dataclass(frozen=True)
class Dataset:
    columns: list[ColumnSpec]
    label: PredictionTask | None
    rows: RowBatch
    targets: Array  # What the label parses to, for each row.
    splits: DataSplits
    groups: Array
    media_info: Mapping[Media, MediaInfo]

    def get_split_indices(self, split: int) -> list[int]:
        return np.flatnonzero(self.splits.parts == split).tolist()

    def require_label(self) -> PredictionTask:
        assert self.label is not None
        return self.label

    def get_column_names(self, kind: ColumnKind) -> list[str]:
        return [column.name for column in self.columns if column.kind == kind]


def read_dataset(
    table: TableReader, roles: ColumnRoles, seed: int, spool: MediaSpool | None = None
) -> Dataset:
    roles = roles.resolve_names(table)
    raw_rows = remove_totals_row(table, table.read_all(spool))
    source_indices = list(range(raw_rows.row_count))
    _raise_row_errors(table, raw_rows.errors, source_indices)
    label, targets = None, np.full(raw_rows.row_count, UNLABELED)
    if roles.label:
        cells = raw_rows.columns[roles.label]
        label = build_task(roles.label, cells, roles.task, infer_table_decimal(table, raw_rows))
        _raise_row_errors(table, label.find_label_errors(cells), source_indices)
        targets = label.parse_labels(cells)
    strata = label.compute_strata(targets) if label else targets
    if not roles.modality_count and (strata < 0).any():
        log.info(f"{(strata < 0).sum():,} rows have no label and are excluded.")
        source_indices = np.flatnonzero(strata >= 0).tolist()
        raw_rows = select_rows(raw_rows, source_indices)
        targets, strata = targets[source_indices], strata[source_indices]

    are_classes = bool(label and label.name == "classification")
    decisions = roles.decide_columns(raw_rows, strata if are_classes else None)
    columns, rows = parse_training_rows(table, raw_rows, _build_columns(raw_rows, decisions, roles))
    media_info = inspect_media(rows, columns)
    _raise_row_errors(table, rows.errors, source_indices)

    parsed_table = ParsedTable(raw_rows, rows, columns, decisions, media_info, table)
    data_splits, groups = split_table(
        parsed_table, roles, targets, Strata(strata, are_classes), seed
    )
    splits = data_splits.parts
    sizes = ", ".join(f"{(splits == i).sum():,} {name}" for i, name in enumerate(SPLIT_NAMES))
    log.info(f"Rows: {sizes}.")
    label = label and fit_task(label, targets[splits == TRAIN])
    return Dataset(columns, label, rows, targets, data_splits, groups, media_info)


def _build_columns(
    raw_rows: RowBatch, decisions: Mapping[str, ColumnDecision], roles: ColumnRoles
) -> list[ColumnSpec]:
    summary = [
        (name, decision.kind or "excluded", decision.reason) for name, decision in decisions.items()
    ]
    log.info(format_table(("column", "kind", ""), summary))
    columns = [
        fit_column(name, decision.kind, raw_rows.columns[name], roles.path_templates.get(name))
        for name, decision in decisions.items()
        if decision.kind
    ]
    if roles.validate_columns:
        roles.validate_columns(columns)
    if roles.modality_count:
        columns = [column.model_copy(update={"optional": True}) for column in columns]
    _check_column_count(columns)
    return columns


def _check_column_count(columns: Sequence[ColumnSpec]) -> None:
    if all(column.kind == "language" for column in columns):
        raise MmedgeError(
            "The table has no input column. To use an excluded column, specify its kind with "
            "--text, --image, --audio, --video, --signal, --number, --category or --date."
        )
    tabular_count = sum(column.kind in ("number", "category", "date") for column in columns)
    if tabular_count > MAX_TABULAR_COLUMNS:
        raise MmedgeError(
            f"The table has {tabular_count:,} number, date and category columns, and the limit is "
            f"{MAX_TABULAR_COLUMNS:,}. Exclude some with --ignore."
        )


def _raise_row_errors(
    table: TableReader, errors: Mapping[int, str], source_indices: Sequence[int]
) -> None:
    """`source_indices` maps each key of `errors` to the row's index in `table`."""
    if errors:
        lines = [f"  row {source_indices[row] + 1}: {errors[row]}" for row in sorted(errors)[:20]]
        raise MmedgeError(
            f"{table.display_name} has {len(errors):,} rows that cannot be read. Fix or empty "
            "their cells, or give the column another kind, such as --category or --text, or "
            "--ignore it.\n" + "\n".join(lines)
        )
