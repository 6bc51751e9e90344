"""Parsing batches of raw cells into the typed columns that preprocessing takes."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from mmedge.runtime.errors import format_value
from mmedge.runtime.row_warnings import RowWarning, WarningCause
from mmedge.runtime.tables.column_parsing import build_column_parser, build_number_format
from mmedge.runtime.tables.columns import MEDIA_KINDS, ColumnSpec
from mmedge.runtime.tables.conventions import (
    Convention,
    get_training_conventions,
    infer_conventions,
)
from mmedge.runtime.tables.date_parsing import DateOrder
from mmedge.runtime.tables.number_parsing import DecimalMark
from mmedge.runtime.tables.row_batch import RowBatch, slice_rows
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader
from mmedge.runtime.tables.totals import has_totals_row

log = logging.getLogger(__name__)

_TOTALS_WARNING = RowWarning(None, WarningCause.TOTALS_ROW)


@dataclass(frozen=True)
class ParseOptions:
    """What parsing a cell needs to know about the rest of its table."""

    conventions: Mapping[str, Convention]  # By the name of a number or date column.
    media_root: Path | None = None  # If None, no cell is interpreted as a path.
    totals_row: int | None = None

    def to_read_options(self) -> ReadOptions:
        """Return the options under which rows that were taken from the table parse the same."""
        values = [convention.value for convention in self.conventions.values()]
        decimal = next((value for value in values if value in get_args(DecimalMark)), None)
        date_order = next((value for value in values if value in get_args(DateOrder)), None)
        return ReadOptions(self.media_root, None, decimal, date_order)


def infer_parse_options(
    table: TableReader, columns: Sequence[ColumnSpec], *, finds_totals: bool = False
) -> ParseOptions:
    """Scan `table` for its conventions, with those of the training table as defaults.

    A totals row is looked for in a spreadsheet, and with `finds_totals` in any table.
    """
    source, options = table.source, table.options
    finds_totals |= source.is_spreadsheet
    conventions = get_training_conventions(columns)
    if not conventions or (source.row_count == 1 and not (options.decimal or options.date_order)):
        return ParseOptions(conventions, table.media_root)
    last_blocks = deque[RowBatch](maxlen=1)

    def read_blocks(names: Sequence[str]) -> Iterator[RowBatch]:
        for block in table.iter_blocks(names) if names else ():
            last_blocks.append(block)
            yield block

    if source.is_spreadsheet:  # Any column may hold the marker of a totals row.
        names = [column.name for column in columns]
    elif finds_totals:
        names = [column.name for column in columns if column.kind not in MEDIA_KINDS]
    else:
        names = [name for name in conventions if table.may_hold_strings(name)]
    conventions = infer_conventions(
        partial(read_blocks, names),
        columns,
        options,
        source.separator,
        has_independent_rows=not table.is_file,
    )
    totals_row = None
    if finds_totals and last_blocks:
        formats = {
            column.name: build_number_format(column, conventions[column.name].value)
            for column in columns
            if column.kind == "number"
        }
        if has_totals_row(last := last_blocks[0], partial(table.iter_blocks, names), formats):
            totals_row = last.row_offset + last.row_count - 1
    return ParseOptions(conventions, table.media_root, totals_row)


class RowParser:
    """Text, categories and languages become `str`, numbers and dates floats, and others `Media`."""

    def __init__(self, columns: Sequence[ColumnSpec], options: ParseOptions) -> None:
        self._options = options
        values = {name: convention.value for name, convention in options.conventions.items()}
        self._column_parsers = {
            column.name: build_column_parser(column, values.get(column.name), options.media_root)
            for column in columns
        }

    def parse(self, raw_batch: RowBatch, names: Iterable[str] | None = None) -> RowBatch:
        """Parse the columns `names`, or all. An invalid cell sets its row's error."""
        batch = RowBatch(raw_batch.row_count, {}, dict(raw_batch.errors))
        for name in self._column_parsers if names is None else names:
            cells, errors, warning = self._column_parsers[name](raw_batch.columns[name])
            batch.columns[name] = cells
            if (convention := self._options.conventions.get(name)) and convention.has_conflicts:
                errors = {**errors, **_describe_conflicts(convention, name, raw_batch)}
            for row_index, error in errors.items():
                batch.errors.setdefault(row_index, f"column {name!r}: {error}")
            if warning:
                batch.warnings[RowWarning(name, warning[0])] = warning[1]
        if self._options.totals_row == raw_batch.row_offset + raw_batch.row_count - 1:
            batch.errors.pop(batch.row_count - 1, None)  # Its marker is no number or date.
            batch.warnings[_TOTALS_WARNING] = np.array([batch.row_count - 1])
        return batch


def _describe_conflicts(convention: Convention, name: str, raw_batch: RowBatch) -> dict[int, str]:
    is_date = convention.value in get_args(DateOrder)
    option = (
        f"--date-order {convention.value}"
        if is_date
        else f"--decimal {convention.value or 'point'}"
    )
    messages = (
        (convention.conflicting_rows, f"contradicts {option}, which the table is read with"),
        (convention.uncertain_rows, f"is ambiguous, and cells near it contradict {option}"),
    )
    start, errors = raw_batch.row_offset, {}
    for rows, message in messages:
        first, last = np.searchsorted(rows, [start, start + raw_batch.row_count])
        for index in (rows[first:last] - start).tolist():
            errors[index] = f"{format_value(raw_batch.columns[name][index])} {message}"
    return errors


def iter_parsed_batches(
    table: TableReader,
    columns: Sequence[ColumnSpec],
    batch_size: int,
    extra_columns: Sequence[str] = (),
) -> Iterator[tuple[RowBatch, RowBatch]]:
    """Yield (raw, parsed) pairs, without a totals row. Only the raw batch has `extra_columns`."""
    options = infer_parse_options(table, columns, finds_totals=True)
    parser = RowParser(columns, options)
    cursor = table.open_cursor([*(column.name for column in columns), *extra_columns])
    for raw_batch in cursor.iter_batches(batch_size):
        if options.totals_row == raw_batch.row_offset + raw_batch.row_count - 1:
            log.info(f"The last row of {table.display_name} holds totals, and is excluded.")
            raw_batch = slice_rows(raw_batch, 0, raw_batch.row_count - 1)
        if raw_batch.row_count:
            yield raw_batch, parser.parse(raw_batch)
