"""The column roles that the user specified, combined with inference for the other columns."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.columns import ColumnKind, ColumnSpec, PathTemplate
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.data.column_inference import (
    LABEL_LEAK,
    ColumnDecision,
    infer_column_kind,
    is_copy,
)
from mmedge.train.data.task_building import TaskOptions


@dataclass(frozen=True)
class ColumnRoles:
    label: str | None
    kinds: Sequence[tuple[str, ColumnKind | None]] = ()  # A kind of None ignores the column.
    split: str | None = None
    groups: Sequence[str] = ()
    path_templates: Mapping[str, PathTemplate] = field(default_factory=dict)
    # The kinds that the model accepts.
    supported_kinds: Collection[ColumnKind] = get_args(ColumnKind)
    # The number of columns that a contrastive model aligns. None if the model learns the label.
    modality_count: int | None = None
    validate_columns: Callable[[Sequence[ColumnSpec]], None] | None = None
    media_root: Path = Path()
    time_column: str | None = None
    infers_time_column: bool = True
    task: TaskOptions = field(default_factory=TaskOptions)

    def list_column_names(self) -> list[str]:
        names = [self.label, *(name for name, _ in self.kinds), self.split, *self.groups]
        return [name for name in (*names, self.time_column) if name]

    def resolve_names(self, table: TableReader) -> "ColumnRoles":
        """Use the header's spelling of each name, and add an array dataset's default roles."""

        def resolve_name(name: str) -> str:
            return table.column_names[table.get_column_index(name)]

        specified_names = set(map(resolve_name, self.list_column_names()))
        kinds = [(resolve_name(name), kind) for name, kind in self.kinds]
        default_split = None
        if non_inputs := table.source.non_input_columns:
            kinds += [(name, None) for name in non_inputs if name not in specified_names]
            default_split = "split"
        return replace(
            self,
            label=self.label and resolve_name(self.label),
            kinds=kinds,
            media_root=table.media_root,
            split=resolve_name(self.split) if self.split else default_split,
            groups=[resolve_name(name) for name in self.groups],
            time_column=self.time_column and resolve_name(self.time_column),
            path_templates={
                resolve_name(name): template for name, template in self.path_templates.items()
            },
        )

    def decide_columns(self, raw_rows: RowBatch, labels: Array | None) -> dict[str, ColumnDecision]:
        """Return a decision for every column: the specified one, or else an inferred one.

        `labels` are the class indices, or None if the label holds no classes.
        """
        specified = self._get_specified_decisions()
        training_labels = None if self.modality_count else labels
        decisions = {
            name: specified.get(name)
            or infer_column_kind(name, cells, training_labels, self.media_root)
            for name, cells in raw_rows.columns.items()
        }
        if self.label and labels is None:
            for name in decisions.keys() - specified.keys():
                if is_copy(raw_rows.columns[name], raw_rows.columns[self.label]):
                    decisions[name] = LABEL_LEAK
        if self.modality_count == len({name for name, kind in self.kinds if kind}):
            for name, decision in decisions.items():
                if decision.kind and name not in specified:
                    decisions[name] = ColumnDecision(None, "other columns were specified")
        for name, kind in self.kinds:
            # An ignored id still groups its rows. An input could not be learned if it did.
            is_group_id = (
                kind is None
                and infer_column_kind(
                    name, raw_rows.columns[name], training_labels, is_specified=True
                ).is_group_id
            )
            decisions[name] = replace(specified[name], is_group_id=is_group_id)
        for name, decision in decisions.items():
            if decision.kind and decision.kind not in self.supported_kinds:
                reason = f"this model does not support {decision.kind} columns"
                decisions[name] = replace(decision, kind=None, reason=reason)
        return decisions

    def _get_specified_decisions(self) -> dict[str, ColumnDecision]:
        roles = [(self.label, ColumnDecision(None, "it is the label"))] if self.label else []
        roles += [(self.split, ColumnDecision(None, "it is the --split"))] if self.split else []
        roles += [(name, ColumnDecision(kind, "as specified")) for name, kind in self.kinds]
        for name, role in roles:
            if any(other_name == name and other_role != role for other_name, other_role in roles):
                raise MmedgeError(f"The column {name!r} was given two roles. Give it one.")
        return dict.fromkeys(self.groups, ColumnDecision(None, "it is a --group")) | dict(roles)


def parse_path_template(pattern: str) -> tuple[str, PathTemplate]:
    """Parse `images/{id}.jpg` into the column name "id" and the template ("images/", ".jpg")."""
    match = re.fullmatch(r"([^{}]*)\{([^{}]+)\}([^{}]*)", pattern)
    if not match:
        raise MmedgeError(
            f"--image-path is {pattern!r}. Expected one column's name in braces, such as "
            "images/{image_id}.jpg."
        )
    prefix, column_name, suffix = match.groups()
    return column_name, (prefix, suffix)
