"""Opening a table of any format, and finding its columns by name."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, get_args

import pyarrow as pa

from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.media.spool import MediaSpool
from mmedge.runtime.tables.column_arrays import ArrowColumn, Column, is_string_type, unify_types
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.date_parsing import DateOrder
from mmedge.runtime.tables.formats.block_source import Block
from mmedge.runtime.tables.formats.selection import open_file_source, open_memory_source
from mmedge.runtime.tables.number_parsing import DecimalMark
from mmedge.runtime.tables.row_batch import RowBatch, concat_row_batches
from mmedge.runtime.tables.row_cursor import RowCursor
from mmedge.runtime.tables.value_parsing import is_empty, normalize_column_name

log = logging.getLogger(__name__)

# A path, a list of dicts, a pandas or Polars frame, or an Arrow table.
TableSource = Any

_CURRENT_DIRECTORY = Path()
MAX_COLUMNS = 16384  # The same limit as Excel's.


@dataclass(frozen=True)
class ReadOptions:
    """User-supplied settings that override what is inferred from the table."""

    media_root: str | Path | None = None
    encoding: str | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal and self.decimal not in get_args(DecimalMark):
            raise MmedgeError(f"decimal is {self.decimal!r}. Expected 'point' or 'comma'.")
        if self.date_order and self.date_order not in get_args(DateOrder):
            raise MmedgeError(f"date_order is {self.date_order!r}. Expected 'dmy', 'mdy' or 'ymd'.")


class ReadKeywords(TypedDict, total=False):
    """The fields of `ReadOptions`, as keyword arguments."""

    media_root: str | Path | None
    encoding: str | None
    decimal: DecimalMark | None
    date_order: DateOrder | None
    sheet: str | None


class TableReader:
    """A table's header, from which any number of passes over its rows can start."""

    def __init__(
        self,
        source: TableSource,
        options: ReadOptions | None = None,
        expected_columns: Sequence[str] = (),
        optional_columns: Sequence[str] = (),
    ) -> None:
        """Read the header, and check that it has `expected_columns`.

        Those that are also in `optional_columns` may be absent, if at least one column is present.
        """
        self.options = options = options or ReadOptions()
        self.display_name, self._directory = "The table", None
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            self.display_name, self._directory = str(path), path if path.is_dir() else path.parent
            self.source = open_file_source(path, options.encoding, options.sheet, expected_columns)
        else:
            self.source = open_memory_source(source, expected_columns)
        self.is_file = self._directory is not None
        if self.source.is_spreadsheet:  # Elsewhere, a column that is not read costs nothing.
            self._check_column_count()
        self.column_names = self._read_header()
        # Holds only unambiguous names. `get_column_index` adds name variants on demand.
        self._column_indices = {name: i for i, name in enumerate(self.column_names)}
        if len(self._column_indices) < len(self.column_names):
            counts = Counter(self.column_names)
            self._column_indices = {
                name: i for name, i in self._column_indices.items() if counts[name] == 1
            }
        self._absent_columns = [name for name in optional_columns if not self.has_column(name)]
        if len(self._absent_columns) == len(expected_columns):
            self._absent_columns = []
        unresolved_columns = [
            name
            for name in expected_columns
            if name not in self._column_indices and name not in self._absent_columns
        ]
        self._require_columns(unresolved_columns)
        for name in unresolved_columns:  # Rejects a duplicate name before any output is written.
            self.get_column_index(name)
        if self._absent_columns:
            absent = " or ".join(map(repr, self._absent_columns))
            level = logging.INFO if self.is_file else logging.DEBUG
            log.log(level, f"{self.display_name} has no {absent}: treating its values as missing.")

    def _read_header(self) -> list[str]:
        if not (header := self.source.header):
            raise MmedgeError(f"{self.display_name} is empty. Expected a header and rows.")
        return [
            (name.strip() if type(name) is str else "" if is_empty(name) else str(name).strip())
            or f"Unnamed: {i}"
            for i, name in enumerate(header)
        ]

    @property
    def media_root(self) -> Path:
        override = self.options.media_root
        root = Path(override) if override else self._directory or _CURRENT_DIRECTORY
        # A file's root is absolute, so that it is the same in every process that reads the file.
        return root.resolve() if self.is_file else root

    def has_column(self, name: str) -> bool:
        return name in self._column_indices or bool(self._find_columns(name))

    def get_column_index(self, name: str) -> int:
        """Look a column up by its exact name, or else by its normalized name."""
        if name not in self._column_indices:
            self._require_columns([name])
            if len(indices := self._find_columns(name)) > 1:
                raise MmedgeError(
                    f"{self.display_name} has {len(indices)} columns named {name!r}. Rename one."
                )
            self._column_indices[name] = indices[0]
        return self._column_indices[name]

    def _find_columns(self, name: str) -> list[int]:
        return self._indices_by_normalized_name.get(normalize_column_name(name), [])

    @cached_property
    def _indices_by_normalized_name(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for i, name in enumerate(self.column_names):
            indices.setdefault(normalize_column_name(name), []).append(i)
        return indices

    def _require_columns(self, names: Sequence[str]) -> None:
        if absent := [repr(name) for name in names if not self._find_columns(name)]:
            raise MmedgeError(
                f"{self.display_name} has no column {', '.join(absent)}. "
                f"Its columns are {format_value(self.column_names, 600)}."
            )

    def get_arrow_type(self, name: str) -> pa.DataType:
        """Return the type that represents a column losslessly: string, if its types are mixed."""
        if (data_type := self.source.get_arrow_type(self.get_column_index(name))) is not None:
            return unify_types([data_type])
        block_types = set()
        for block in self.iter_blocks([name]):
            try:
                data_type = pa.array(block.columns[name][:], from_pandas=True).type
            except (pa.ArrowException, OverflowError):
                return pa.string()
            if data_type == pa.string():  # No later block can change that.
                return data_type
            block_types.add(data_type)
        return unify_types(block_types)

    def may_hold_strings(self, name: str) -> bool:
        if name in self._absent_columns:
            return False
        data_type = self.source.get_arrow_type(self.get_column_index(name))
        return data_type is None or not pa.types.is_primitive(data_type)

    def open_cursor(self, names: Sequence[str]) -> RowCursor:
        """Return a cursor at the first row. Columns other than `names` are never converted."""
        return RowCursor(names, self._read_blocks(names))

    def iter_blocks(self, names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield all rows, in batches of the size that suits the format."""
        return (block.rows for block in self._read_blocks(names))

    def _read_blocks(self, names: Sequence[str]) -> Iterator[Block]:
        absent_names = [name for name in names if name in self._absent_columns]
        projection = {
            name: self.get_column_index(name) for name in names if name not in absent_names
        }
        row_offset = 0
        for block in self.source.read_blocks(projection):
            if row_count := block.rows.row_count:
                block.rows.row_offset, row_offset = row_offset, row_offset + row_count
                block.rows.columns |= dict.fromkeys(absent_names, (None,) * row_count)
                yield block

    def read_all(self, spool: MediaSpool | None = None) -> RowBatch:
        """Read all rows and columns. A file's embedded media go to `spool`."""
        self._check_column_count()
        blocks = []
        for block in self.iter_blocks(self.column_names):
            if spool and self.is_file:
                block.columns = {
                    name: _spool_media(cells, spool) for name, cells in block.columns.items()
                }
            blocks.append(block)
        if not blocks:
            raise MmedgeError(f"{self.display_name} has a header but no rows.")
        return concat_row_batches(blocks)

    def _check_column_count(self) -> None:
        if len(self.source.header) > MAX_COLUMNS:
            raise MmedgeError(
                f"{self.display_name} has {len(self.source.header):,} columns, and the limit is "
                f"{MAX_COLUMNS:,}. Remove columns, or store a vector in one column."
            )


def _spool_media(cells: Column, spool: MediaSpool) -> Column:
    if isinstance(cells, ArrowColumn) and (
        pa.types.is_primitive(cells.array.type) or is_string_type(cells.array.type)
    ):
        return cells
    return [*map(spool.compact_cell, cells)]


def open_table(
    source: TableSource, options: ReadOptions, columns: Sequence[ColumnSpec]
) -> TableReader:
    """Open `source`, and check that it has a model's input `columns`."""
    optional_columns = [column.name for column in columns if column.optional]
    return TableReader(source, options, [column.name for column in columns], optional_columns)
