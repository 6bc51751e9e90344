"""Finding the header among a file's first rows, between a title and a row of units."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mmedge.runtime.tables.number_parsing import is_unit, parse_number_candidates
from mmedge.runtime.tables.value_parsing import is_missing, normalize_column_name

HEADER_SEARCH_ROWS = 200
_BRACKETED = re.compile(r"\[.*\]|\(.*\)")


class TableScore(NamedTuple):
    """How closely some rows resemble the expected table. Compared as a tuple; higher is better."""

    matched_column_count: int  # How many of the expected columns the header has.
    regular_row_fraction: float  # The fraction of non-empty rows that have `width` cells.
    width: int


class HeaderMatch(NamedTuple):
    score: TableScore
    row_index: int


def find_header(rows: Sequence[Sequence[str]], expected_columns: Collection[str]) -> HeaderMatch:
    filled_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    widths = Counter(len(row) for row, count in zip(rows, filled_counts, strict=True) if count)
    if not widths:
        return HeaderMatch(TableScore(0, 0.0, 0), 0)
    width = max(widths, key=lambda candidate: (widths[candidate], candidate))  # The most common.
    expected_keys = set(map(normalize_column_name, expected_columns))
    max_name_length = 2 * max(map(len, expected_columns), default=0) + 100
    match_counts = [
        len(
            expected_keys
            & {normalize_column_name(cell) for cell in row if len(cell) < max_name_length}
        )
        for row in rows
    ]
    # A title fills one or two cells, and a header fills more than half of them.
    half_width = min(width, max(filled_counts)) / 2
    is_header_like = [
        count > half_width or (count > 0 and len(row) == width and _is_narrow_header(row))
        for row, count in zip(rows, filled_counts, strict=True)
    ]
    row_index = max(range(len(rows)), key=lambda i: (match_counts[i], is_header_like[i], -i))
    regular_row_fraction = widths[width] / widths.total() if width > 1 else 0.0
    return HeaderMatch(TableScore(max(match_counts), regular_row_fraction, width), row_index)


def _is_narrow_header(row: Sequence[str]) -> bool:
    """Whether it is like `,text`, which a frame's unnamed index gives, or like `name,`.

    A title starts in the first column, and has several words.
    """
    if row[-1].strip():
        return len(row) <= 3
    return len(row) == 2 and len(row[0].split()) == 1


def count_header_rows(rows: Sequence[Sequence[str]]) -> int:
    """Return 2 if the header, `rows[0]`, is followed by the units of its numbers, and else 1."""
    if len(rows) < 3 or len(rows[1]) != len(rows[0]):
        return 1
    filled_cells = {i: cell.strip() for i, cell in enumerate(rows[1]) if not is_missing(cell)}
    has_numbers = False
    for index, cell in filled_cells.items():
        if any(map(str.isdecimal, cell)):
            return 1
        below = [row[index] for row in rows[2:] if index < len(row) and not is_missing(row[index])]
        if below and all(map(parse_number_candidates, below)):
            has_numbers |= is_unit(cell.strip("[]()"))
        elif not _BRACKETED.fullmatch(cell):
            return 1
    return 1 + has_numbers
