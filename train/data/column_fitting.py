"""Fitting how a column is spelled in training: its unit, decimal mark, date order and case."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError
from mmedge.runtime.tables.column_arrays import Column
from mmedge.runtime.tables.column_parsing import build_number_format
from mmedge.runtime.tables.columns import ColumnKind, ColumnSpec, PathTemplate
from mmedge.runtime.tables.conventions import Convention, infer_column_convention, infer_conventions
from mmedge.runtime.tables.date_parsing import DateOrder, parse_datetime
from mmedge.runtime.tables.number_parsing import (
    DecimalMark,
    NumberFormat,
    is_currency,
    read_number_spelling,
)
from mmedge.runtime.tables.row_batch import RowBatch, slice_rows
from mmedge.runtime.tables.row_parsing import ParseOptions, RowParser
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.runtime.tables.totals import find_totals_row
from mmedge.runtime.tables.value_parsing import is_boolean_column
from mmedge.train.data.column_inference import (
    cast_plain_numbers,
    count_categories,
    is_case_sensitive,
    sample_cells,
)
from mmedge.train.data.numeric_inference import count_units, is_quantity

log = logging.getLogger(__name__)


def fit_column(
    name: str, kind: ColumnKind, cells: Column, path_template: PathTemplate | None = None
) -> ColumnSpec:
    """Fit what depends on this column alone. `parse_training_rows` fits the rest."""
    column = ColumnSpec(name=name, kind=kind, path=path_template)
    if kind == "category":
        match_case = is_case_sensitive(cells)
        is_boolean = not match_case and is_boolean_column(count_categories(cells))
        return column.model_copy(update={"match_case": match_case, "is_boolean": is_boolean})
    if kind == "number" and (values := cast_plain_numbers(cells)) is not None:
        is_boolean = set(np.unique(values).tolist()) == {0, 1}
        return column.model_copy(update={"is_boolean": is_boolean, **_infer_percent_scale(values)})
    if kind == "number":
        sample = sample_cells(cells)
        is_boolean = is_boolean_column(count_categories(sample))
        return column.model_copy(update={"is_boolean": is_boolean, **_infer_unit(sample)})
    return column


def parse_training_rows(
    table: TableReader, raw_rows: RowBatch, columns: Sequence[ColumnSpec]
) -> tuple[list[ColumnSpec], RowBatch]:
    """Return `columns` with the conventions of `raw_rows`, and the parsed rows."""
    conventions = _infer_conventions(table, raw_rows, columns)

    def add_convention(column: ColumnSpec) -> ColumnSpec:
        if column.name not in conventions:
            return column
        value = conventions[column.name].value
        if column.kind == "number":
            return column.model_copy(update={"decimal": None if value == "ambiguous" else value})
        has_time_zone = _infer_has_time_zone(raw_rows.columns[column.name], value)
        return column.model_copy(update={"date_order": value, "has_time_zone": has_time_zone})

    parser = RowParser(columns, ParseOptions(conventions, table.media_root))
    return [*map(add_convention, columns)], parser.parse(raw_rows)


def infer_table_decimal(table: TableReader, raw_rows: RowBatch) -> DecimalMark | None:
    """Return the decimal mark that all number columns share, as a default for the label's."""
    marks = {item.decimal for item in _infer_number_formats(table, raw_rows).values()}
    return next((mark for mark in get_args(DecimalMark) if marks == {mark}), table.options.decimal)


def fit_number_column(name: str, cells: Column, default: DecimalMark | None) -> ColumnSpec:
    """Fit a number column without the rest of its table."""
    column = fit_column(name, "number", cells).model_copy(update={"decimal": default})
    mark = infer_column_convention(column, cells).value
    return column.model_copy(update={"decimal": None if mark == "ambiguous" else mark})


def _infer_number_formats(table: TableReader, raw_rows: RowBatch) -> dict[str, NumberFormat]:
    """For the columns that mostly hold numbers, whatever role they get."""
    columns = [
        fit_column(name, "number", cells)
        for name, cells in raw_rows.columns.items()
        if 2 * sum(map(is_quantity, sample := sample_cells(cells, 50))) > len(sample)
    ]
    conventions = _infer_conventions(table, raw_rows, columns)
    return {
        column.name: build_number_format(column, conventions[column.name].value)
        for column in columns
    }


def remove_totals_row(table: TableReader, raw_rows: RowBatch) -> RowBatch:
    if (index := find_totals_row(raw_rows, _infer_number_formats(table, raw_rows))) is None:
        return raw_rows
    log.info(f"Row {index + 1:,} holds totals. It is excluded, with any row below it.")
    return slice_rows(raw_rows, 0, index)


def _infer_conventions(
    table: TableReader, raw_rows: RowBatch, columns: Sequence[ColumnSpec]
) -> dict[str, Convention]:
    return infer_conventions(lambda: [raw_rows], columns, table.options, table.source.separator)


def _infer_unit(sample: Sequence[Any]) -> dict[str, Any]:
    """Return the fields of `ColumnSpec`. The unit is that of most cells, or any currency."""
    unit_counts = count_units(sample)
    number_count = unit_counts.total()
    del unit_counts[""], unit_counts["%"]
    for unit, count in unit_counts.most_common(1):
        if 2 * count >= number_count or is_currency(unit):
            return {"unit": unit}
    spellings = map(read_number_spelling, sample)
    plain_values = [min(values.values()) for values, unit in spellings if values and not unit]
    return _infer_percent_scale(np.array(plain_values or [0]))


def _infer_percent_scale(plain_values: Array) -> dict[str, Any]:
    """If the plain values are percentages such as 35, then 35% is not 0.35."""
    return {"ignores_percent_sign": bool(np.median(np.abs(plain_values)) > 2)}


def _infer_has_time_zone(cells: Column, order: DateOrder | None) -> bool | None:
    flags = set()
    for cell in sample_cells(cells, 200):
        with suppress(CellError):
            if value := parse_datetime(cell, order):
                flags.add(value.tzinfo is not None)
    return flags.pop() if len(flags) == 1 else None
