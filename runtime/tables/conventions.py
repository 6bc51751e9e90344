"""Inferring each column's decimal mark or date order, and finding the cells that conflict with it.

`1,234` and `01/02/2024` are ambiguous: they have two readings. `2,5` and `25/03/2024` are evidence:
they have one. All of a table's rows are scanned, since its convention may change at any of them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmedge.runtime.arrays import Array
from mmedge.runtime.tables.column_arrays import (
    STRING_TYPE,
    ArrowColumn,
    Column,
    DictionaryColumn,
    encode_dictionary,
    get_string_array,
)
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.date_parsing import NUMERIC_DATE, DateOrder, parse_date_candidates
from mmedge.runtime.tables.number_parsing import DecimalMark, read_number_spelling
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.table_reader import ReadOptions

type BatchReader = Callable[[], Iterable[RowBatch]]  # Each call restarts from the first row.

# A column overrides the expected decimal mark only if this fraction of its rows is evidence.
_MIN_EVIDENCE_FRACTION = 0.25
# An ambiguous cell is rejected if a conflict is among this many cells of evidence on either side.
_MAX_CONFLICT_RADIUS = 32
_NEUTRAL, _AMBIGUOUS, _CONFIRMING, _CONFLICTING = range(4)
_ORDERED_DATE_PATTERN = r"^\D*\d\d?\D|^\d{3,4}(19|20)\d\d$"  # It may match `NUMERIC_DATE`.
_DIGITS_TO_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_NO_ROWS = np.empty(0, np.intp)


@dataclass(frozen=True)
class Convention:
    value: Any  # An `InferredDecimalMark`, or a `DateOrder` or None.
    # The sorted indices of the rows that contradict `value`, and of the ambiguous rows near them.
    conflicting_rows: Array = field(default_factory=lambda: _NO_ROWS)
    uncertain_rows: Array = field(default_factory=lambda: _NO_ROWS)

    @property
    def has_conflicts(self) -> bool:
        return len(self.conflicting_rows) > 0


@dataclass
class _Evidence:
    """What the strings of one or more columns show."""

    kind: str
    row_count: int = 0
    counts: Counter[frozenset[str]] = field(default_factory=Counter)  # By their valid conventions.
    ambiguous_count: int = 0
    dominant_marks: set[str] = field(default_factory=set)  # Of merged columns.
    # The distinct first and last fields of dates with two-digit years.
    first_fields: set[str] = field(default_factory=set)
    last_fields: set[str] = field(default_factory=set)

    def count_conflicts(self, convention: str) -> int:
        return sum(count for valid, count in self.counts.items() if convention not in valid)

    def get_dominant_marks(self) -> set[str]:
        """Return the decimal mark that a large share of one column's rows shows, if any."""
        counts = {"point": self.count_conflicts("comma"), "comma": self.count_conflicts("point")}
        min_count = max(2, _MIN_EVIDENCE_FRACTION * self.row_count, 1 + min(counts.values()))
        return {mark for mark, count in counts.items() if count >= min_count}

    def add_cells(self, cells: Column) -> None:
        self.row_count += len(cells)
        for text, count in _count_relevant_strings(self.kind, cells):
            if candidates := _parse_candidates(self.kind, text):
                self.counts[frozenset(candidates)] += count
                self.ambiguous_count += count * (len(set(candidates.values())) > 1)
                if "ymd" in candidates and (match := NUMERIC_DATE.match(text.strip())):
                    self.first_fields.add(match["first"])
                    self.last_fields.add(match["third"])


def _merge_evidence(kind: str, columns: Iterable[_Evidence]) -> _Evidence:
    table = _Evidence(kind)
    for column in columns:
        table.counts.update(column.counts)
        table.ambiguous_count += column.ambiguous_count
        table.dominant_marks |= column.get_dominant_marks()
    return table


def get_training_conventions(columns: Sequence[ColumnSpec]) -> dict[str, Convention]:
    """A column that showed no convention in training takes that of another column."""
    decimal = next(filter(None, (column.decimal for column in columns)), None)
    date_order = next(filter(None, (column.date_order for column in columns)), None)
    return {
        column.name: Convention(
            column.decimal or decimal
            if column.kind == "number"
            else column.date_order or date_order
        )
        for column in columns
        if column.kind in ("number", "date")
    }


def infer_conventions(
    read_batches: BatchReader,
    columns: Sequence[ColumnSpec],
    options: ReadOptions,
    separator: str = ",",
    *,
    has_independent_rows: bool = False,
) -> dict[str, Convention]:
    """Return the convention of each number and date column, with the training ones as defaults.

    With `has_independent_rows`, other rows can make a row fail, but never change its values.
    """
    defaults = get_training_conventions(columns)
    kinds = {column.name: column.kind for column in columns if column.name in defaults}
    evidence = {name: _Evidence(kind) for name, kind in kinds.items()}
    for batch in read_batches():
        for name in kinds.keys() & batch.columns.keys():
            evidence[name].add_cells(batch.columns[name])
    is_relevant = any(
        column.ambiguous_count if has_independent_rows else column.counts
        for column in evidence.values()
    )
    if not (is_relevant or options.decimal or options.date_order or separator == ";"):
        return defaults
    values, conflicts = {}, {}
    for kind, option in (("number", options.decimal), ("date", options.date_order)):
        by_name = {name: column for name, column in evidence.items() if column.kind == kind}
        table = _merge_evidence(kind, by_name.values())
        for name, column in by_name.items():
            value = option or _select_convention(column, table, defaults[name].value, separator)
            if has_independent_rows and not option:
                value = _restrict_to_default(kind, value, defaults[name].value)
            values[name] = value
            in_use = value or ("point" if kind == "number" else "ambiguous")
            # Without an option, nothing contradicts a convention that no cell is read with.
            is_used = table.ambiguous_count or (
                not has_independent_rows and table.counts.total() > table.count_conflicts(in_use)
            )
            if in_use != "ambiguous" and (option or is_used) and column.count_conflicts(in_use):
                conflicts[name] = kind, in_use
    conventions = {name: Convention(value) for name, value in values.items()}
    for name, statuses in _classify_cells(read_batches, conflicts).items():
        rows = _locate_conflicts(statuses, tolerates_one=kinds[name] == "number")
        conventions[name] = Convention(values[name], *rows)
    return conventions


def infer_column_convention(
    column: ColumnSpec, cells: Column, decimal: DecimalMark | None = None
) -> Convention:
    """For a column without the rest of its table, such as a label."""
    batch = RowBatch(len(cells), {column.name: cells})
    return infer_conventions(lambda: [batch], [column], ReadOptions(decimal=decimal))[column.name]


def _select_convention(
    column: _Evidence, table: _Evidence, default: str | None, separator: str
) -> str | None:
    if column.kind == "date":
        return _select_date_order(column, table, default)
    marks = column.get_dominant_marks() or table.dominant_marks
    return min(marks) if len(marks) == 1 else _resolve_mark(table, default, separator)


def _restrict_to_default(kind: str, value: str | None, default: str | None) -> str | None:
    """Return a convention under which an ambiguous cell fails, or has the value it has alone."""
    if kind == "date":
        return value if default in (None, value) else None
    return value if value in (default or "point", None) else "ambiguous"


def _resolve_mark(table: _Evidence, default: str | None, separator: str) -> str | None:
    """Decide from sparse evidence, which can confirm the expected mark but cannot override it."""
    point_count, comma_count = table.count_conflicts("comma"), table.count_conflicts("point")
    if default == "comma":
        return "ambiguous" if point_count > max(1, comma_count) else default
    if comma_count > max(1, point_count):
        return "ambiguous"
    # Locales that use ";" may group thousands with a point, so one cell does not settle it.
    if point_count > max(separator == ";", comma_count):
        return "point"
    return "ambiguous" if separator == ";" else default


def _select_date_order(column: _Evidence, table: _Evidence, default: str | None) -> str | None:
    orders = list(get_args(DateOrder))
    for evidence in (column, table):
        min_conflicts = min(map(evidence.count_conflicts, orders))
        orders = [order for order in orders if evidence.count_conflicts(order) == min_conflicts]
    if "ymd" in orders and len(orders) > 1:
        # Days vary more than years. A constant last field of 01 may be the first of each month.
        spread = len(column.first_fields) - len(column.last_fields)
        if spread > 0 and column.last_fields != {"01"}:
            orders.remove("ymd")
        elif spread and default != "ymd":
            return None
    return orders[0] if len(orders) == 1 else default if default in orders else None


def _parse_candidates(kind: str, text: str) -> Mapping[Any, object]:
    return parse_date_candidates(text) if kind == "date" else read_number_spelling(text).candidates


def _count_relevant_strings(kind: str, cells: Column) -> Iterator[tuple[str, int]]:
    """Yield (string, count) pairs. Integers and ISO dates, which have one reading, are omitted."""
    if isinstance(cells, ArrowColumn) and pa.types.is_primitive(cells.array.type):
        if kind != "date" or not pa.types.is_integer(cells.array.type):
            return
        cells = ArrowColumn(cells.array.cast(STRING_TYPE))  # Such as 25032024.
    counts: Iterable[tuple[Any, int]]
    cell_types = (str, int) if kind == "date" else (str,)
    if (array := get_string_array(cells)) is not None:
        if kind == "date":
            array = array.filter(pc.match_substring_regex(array, _ORDERED_DATE_PATTERN))
        values, frequencies = (
            (array if kind == "date" else _mask_digits(array)).value_counts().flatten()
        )
        counts = zip(values.to_pylist(), frequencies.to_pylist(), strict=True)
    elif set(map(type, cells)).isdisjoint(cell_types):
        return
    else:
        counts = ((str(cell), 1) for cell in cells if isinstance(cell, cell_types))
    for text, count in counts:
        if text and (kind == "date" or "." in text or "," in text):
            yield text, count


def _mask_digits(array: pa.Array) -> pa.Array:
    """Replace digits by 1, which leaves few distinct strings. A leading zero is evidence."""
    validity, offset_buffer, data_buffer = (array := pa.concat_arrays([array])).buffers()
    data = data_buffer.to_pybytes() + b"  "
    original = np.frombuffer(data, np.uint8)
    masked = np.frombuffer(data.translate(_DIGITS_TO_ONES), np.uint8).copy()
    starts = np.frombuffer(offset_buffer, np.int64, len(array))
    for positions in (starts, starts + 1):  # The second follows a sign.
        masked[positions[original[positions] == ord("0")]] = ord("0")
    buffers = [validity, offset_buffer, pa.py_buffer(masked)]
    return pa.Array.from_buffers(array.type, len(array), buffers)


def _classify_cells(
    read_batches: BatchReader, conflicts: Mapping[str, tuple[str, Any]]
) -> dict[str, Array]:
    """Return each row's status, for the columns that `conflicts` maps to (kind, convention)."""

    def classify_cell(cell: object, kind: str, convention: str) -> int:
        if not isinstance(cell, str | int) or not (
            candidates := _parse_candidates(kind, str(cell))
        ):
            return _NEUTRAL
        if convention not in candidates:
            return _CONFLICTING
        if len(set(candidates.values())) > 1:
            return _AMBIGUOUS
        return _CONFIRMING if len(candidates) == 1 else _NEUTRAL

    statuses: dict[str, list[Array]] = {name: [] for name in conflicts}
    for batch in read_batches() if conflicts else ():
        for name, arguments in conflicts.items():
            cells = encode_dictionary(batch.columns[name])
            values = cells.values if isinstance(cells, DictionaryColumn) else cells
            array = np.array([classify_cell(value, *arguments) for value in values], np.int8)
            statuses[name].append(
                array[cells.indices] if isinstance(cells, DictionaryColumn) else array
            )
    return {name: np.concatenate(arrays) for name, arrays in statuses.items()}


def _locate_conflicts(statuses: Array, *, tolerates_one: bool) -> tuple[Array, Array]:
    """Return the conflicting rows, and the ambiguous rows that may belong with them."""
    conflicting_rows = np.flatnonzero(statuses == _CONFLICTING)
    if tolerates_one and len(conflicting_rows) == 1:  # A typing error.
        return conflicting_rows, _NO_ROWS
    radius = min(len(conflicting_rows), _MAX_CONFLICT_RADIUS)
    evidence_rows = np.flatnonzero(statuses >= _CONFIRMING)
    conflict_totals = np.r_[0, (statuses[evidence_rows] == _CONFLICTING).cumsum()]
    ambiguous_rows = np.flatnonzero(statuses == _AMBIGUOUS)
    positions = np.searchsorted(evidence_rows, ambiguous_rows)
    before, after = (conflict_totals.take(positions + n, mode="clip") for n in (-radius, radius))
    return conflicting_rows, ambiguous_rows[after > before]
