"""One sheet of an Excel workbook."""

import pickle
import re
import tempfile
import warnings
import weakref
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, time, timedelta
from itertools import batched, chain, filterfalse, islice
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow as pa
from openpyxl.worksheet.cell_range import CellRange

from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.tables.formats.block_source import (
    MAX_BLOCK_BYTES,
    Block,
    BlockSource,
    Projection,
    is_blank_row,
    transpose_rows,
)
from mmedge.runtime.tables.formats.header_detection import (
    HEADER_SEARCH_ROWS,
    HeaderMatch,
    count_header_rows,
    find_header,
)
from mmedge.runtime.tables.value_parsing import is_empty, normalize_column_name

MAX_UNCOMPRESSED_BYTES = 1 << 31
_MAX_COMPRESSION_RATIO = 200  # Typical sheets have a ratio of about 10.
_RATIO_EXEMPT_BYTES = 1 << 24  # Up to this uncompressed size, any ratio is accepted.
_MAX_ROWS = 1 << 20  # Excel's limit.
_BLOCK_ROWS = 256
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
# Matches a cell reference, a function call, or the repr of an array formula.
_FORMULA_SYNTAX = re.compile(r"[A-Z]\$?\d|[A-Z]\(|^<")


def open_sheet(
    path: Path, sheet_name: str | None, expected_columns: Collection[str]
) -> BlockSource:
    """The default sheet is that with `expected_columns`.

    Parsing XML is slow, so it is done once, and the rows are kept in a temporary file.
    """
    rows = _read_sheet(path, sheet_name, expected_columns)
    sample = list(islice(rows, HEADER_SEARCH_ROWS))
    header_row_count = count_header_rows([_format_cells(row) for row in sample])
    spool, extents = tempfile.SpooledTemporaryFile(MAX_BLOCK_BYTES), []  # noqa: SIM115
    for chunk in batched(chain(sample[header_row_count:], rows), _BLOCK_ROWS):
        extents.append((spool.tell(), spool.write(pickle.dumps(list(chunk)))))

    def read_blocks(projection: Projection) -> Iterator[Block]:
        for offset, size in extents:
            spool.seek(offset)
            yield Block(
                transpose_rows(pickle.loads(spool.read(size)), len(header), projection), size
            )

    weakref.finalize(read_blocks, spool.close)
    header = sample[0] if sample else []
    # The cells of one column may differ in type.
    return BlockSource(header, read_blocks, lambda index: pa.string(), is_spreadsheet=True)


def _format_cells(row: Sequence[Any]) -> list[str]:
    return ["" if value is None else str(value) for value in row]


def _read_sheet(
    path: Path, sheet_name: str | None, expected_columns: Collection[str]
) -> Iterator[list[Any]]:
    """Yield the header, and the rows that are not blank."""
    try:
        _check_uncompressed_size(path)
        with ExitStack() as stack:
            sheets = _open_workbook(path, stack, data_only=False).worksheets
            sheet, header_index, width = _select_sheet(path, sheets, sheet_name, expected_columns)
            # A cell past the header's width is in an unnamed column, and is not read.
            rows = islice(_iter_value_rows(path, sheet, width, stack), header_index, None)
            yield from filterfalse(is_blank_row, rows if width else ())
    except MmedgeError:
        raise
    except Exception as error:  # A corrupt workbook can raise almost any exception.
        raise MmedgeError(
            f"{path} is not a readable .xlsx workbook ({format_value(error)}). Save it again as "
            ".xlsx, without a password."
        ) from error


def _check_uncompressed_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    ratio_limit = max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    if size > min(MAX_UNCOMPRESSED_BYTES, ratio_limit):
        raise MmedgeError(
            f"{path} decompresses to {size / 1e6:,.0f} MB. The limit is "
            f"{MAX_UNCOMPRESSED_BYTES / 1e6:,.0f} MB, and {_MAX_COMPRESSION_RATIO} times the "
            "file's size. Save the sheet as CSV."
        )


def _open_workbook(path: Path, stack: ExitStack, *, data_only: bool) -> Any:
    """With `data_only`, a formula cell holds its cached result instead of the formula."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They concern features that are not read, such as styles.
        workbook = openpyxl.load_workbook(
            path, read_only=True, data_only=data_only, keep_links=False
        )
    return stack.enter_context(closing(workbook))


def _iter_cell_rows(sheet: Any, **options: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Some programs store incorrect dimensions, which would drop rows.
    return islice(sheet.iter_rows(**options), _MAX_ROWS)


def _select_sheet(
    path: Path, sheets: Sequence[Any], sheet_name: str | None, expected_columns: Collection[str]
) -> tuple[Any, int, int]:
    """Return the sheet that best matches `expected_columns`, and its header's index and width."""
    if sheet_name is None:
        candidates = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    else:
        candidates = [
            sheet
            for sheet in sheets
            if normalize_column_name(sheet.title) == normalize_column_name(sheet_name)
        ]
    if not candidates:
        titles = format_value([sheet.title for sheet in sheets])
        raise MmedgeError(f"{path} has no sheet {sheet_name!r}. Pass --sheet, one of {titles}.")
    headers = [_find_sheet_header(sheet, expected_columns) for sheet in candidates]
    ranks = [(match.score.matched_column_count, match.score.width > 0) for match, _ in headers]
    best_rank = matched_column_count, has_rows = max(ranks)
    best_indices = [i for i, rank in enumerate(ranks) if rank == best_rank]
    if len(best_indices) > 1 and has_rows and (matched_column_count or not expected_columns):
        titles = format_value([candidates[i].title for i in best_indices])
        raise MmedgeError(f"{path} has the table's columns in the sheets {titles}. Pass --sheet.")
    match, width = headers[best_indices[0]]
    return candidates[best_indices[0]], match.row_index, width


def _read_sample_rows(sheet: Any) -> list[list[str]]:
    """Trailing empty cells are removed: a styled one in the last column adds 16,384 to its row."""
    rows = []
    for values in islice(_iter_cell_rows(sheet, values_only=True), HEADER_SEARCH_ROWS):
        filled_indices = (i for i, value in enumerate(values) if value is not None)
        indices = [*islice(filled_indices, len(values) - values.count(None))]
        length = max((i + 1 for i in indices if not is_empty(values[i])), default=0)
        rows.append(_format_cells(values[:length]))
    return rows


def _find_sheet_header(sheet: Any, expected_columns: Collection[str]) -> tuple[HeaderMatch, int]:
    """Return the header, and its width."""
    rows = _read_sample_rows(sheet)
    width = max(map(len, rows), default=0)
    match = find_header([row + [""] * (width - len(row)) for row in rows], expected_columns)
    return match, len(rows[match.row_index]) if rows else 0


def _iter_value_rows(path: Path, sheet: Any, width: int, stack: ExitStack) -> Iterator[list[Any]]:
    """Yield each row's values, repeating a vertically merged cell in every row that it spans."""
    merged_ranges = _find_merged_ranges(sheet)
    open_merges: dict[int, tuple[int, Any]] = {}  # Column index -> (last row number, value).
    for row_number, cells in enumerate(_resolve_formulas(path, sheet, width, stack), 1):
        values = [_get_cell_value(cell) for cell in cells]
        open_merges = {
            column: (last_row, value)
            for column, (last_row, value) in open_merges.items()
            if last_row >= row_number
        }
        for column, (_, value) in open_merges.items():
            values[column] = value
        for column, last_row in merged_ranges.get(row_number, ()):
            if column < len(values):
                open_merges[column] = last_row, values[column]
        yield values


def _find_merged_ranges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return each merged range's (column index, last row number), by its first row number."""
    references, overlap = set[bytes](), b""
    # The ranges follow the rows in the XML, and openpyxl's read-only mode skips them.
    with sheet._get_source() as xml:
        while block := xml.read(1 << 20):
            references.update(_MERGED_RANGE.findall(overlap + block))
            overlap = block[-100:]
    ranges: dict[int, list[tuple[int, int]]] = {}
    for cells in (CellRange(reference.decode()) for reference in references):
        ranges.setdefault(cells.min_row, []).append((cells.min_col - 1, cells.max_row))
    return ranges


def _resolve_formulas(path: Path, sheet: Any, width: int, stack: ExitStack) -> Iterator[list[Any]]:
    """Replace formulas by their cached results. Only a sheet with formulas is read twice."""
    cached_rows, next_cached_index, is_zero_placeholder = None, 0, False
    for row_index, row in enumerate(_iter_cell_rows(sheet, max_col=width)):
        cells = list(row)
        if formula_indices := [i for i, cell in enumerate(row) if cell.data_type == "f"]:
            if cached_rows is None:
                workbook = _open_workbook(path, stack, data_only=True)
                cached_rows = _iter_cell_rows(workbook[sheet.title], max_col=width)
                # Programs that request a recalculation on load store 0 for every result.
                with zipfile.ZipFile(path) as archive:
                    is_zero_placeholder = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            cached_row = next(islice(cached_rows, row_index - next_cached_index, None))
            next_cached_index = row_index + 1
            for i in formula_indices:
                cached_cell = cached_row[i]
                is_blank = cached_cell.value is None or (
                    is_zero_placeholder and cached_cell.value == 0
                )
                if not is_blank or cached_cell.data_type == "str":
                    cells[i] = cached_cell
                elif _FORMULA_SYNTAX.search(str(row[i].value)):  # Else, text that starts with "=".
                    raise MmedgeError(
                        f"{path}: the formula in {row[i].coordinate} has no saved result. "
                        "Open the workbook in a spreadsheet program, and save it again."
                    )
        yield cells


def _get_cell_value(cell: Any) -> Any:
    value = cell.value
    if type(value) is int and cell.number_format.strip("0") == "":  # A zero-padded code: 00123.
        padded = f"{value:0{len(cell.number_format)}}"
        return value if padded == str(value) else padded
    if isinstance(value, datetime) and value.time() == time():
        return value.date()
    return str(value) if isinstance(value, time | timedelta) else value
