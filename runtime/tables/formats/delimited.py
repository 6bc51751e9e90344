"""CSV and TSV files, with detection of the separator, the quoting and the header row.

Arrow's parser silently merges the rows between two stray quotes. So the file is cut into chunks of
rows with valid quoting first, and Arrow parses those.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.column_arrays import STRING_TYPE, ArrowColumn, Column
from mmedge.runtime.tables.formats.block_source import (
    Block,
    BlockSource,
    Projection,
    is_blank_row,
    transpose_rows,
)
from mmedge.runtime.tables.formats.header_detection import (
    HEADER_SEARCH_ROWS,
    count_header_rows,
    find_header,
)
from mmedge.runtime.tables.formats.text_lines import (
    MAX_LINE_CHARACTERS,
    build_line_length_error,
    open_text,
    read_lines,
)
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.value_parsing import MAX_CELL_CHARACTERS

_MAX_SAMPLE_CHARACTERS = 1 << 22
_CHUNK_CHARACTERS = 1 << 20
_CODE_FENCE = ["```"]  # The last line of a table that was copied from Markdown.


def open_delimited(
    path: Path, encoding: str | None, expected_columns: Collection[str]
) -> BlockSource:
    csv.field_size_limit(max(MAX_LINE_CHARACTERS, csv.field_size_limit()))
    sample_lines = list(_take_sample_lines(read_lines(path, encoding)))
    matches = {
        separator: find_header([*csv.reader(sample_lines, delimiter=separator)], expected_columns)
        for separator in ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
    }
    separator = max(matches, key=lambda candidate: matches[candidate].score)
    quote = None if separator == "\t" and _has_literal_quotes(sample_lines) else '"'
    reader = csv.reader(sample_lines, delimiter=separator, quotechar=quote)
    numbered_rows = [(row, reader.line_num) for row in reader][matches[separator].row_index :]
    rows = [row for row, _ in numbered_rows]
    if not rows or is_blank_row(rows[0]):
        return BlockSource([], lambda projection: iter(()))
    header_line_count = numbered_rows[count_header_rows(rows) - 1][1]
    body = _DelimitedBody(path, encoding, separator, quote, header_line_count, len(rows[0]))
    return BlockSource(
        rows[0],
        body.read_blocks,
        lambda index: pa.string(),
        separator=separator,
        is_spreadsheet=True,
    )


@dataclass(frozen=True)
class _DelimitedBody:
    path: Path
    encoding: str | None
    separator: str
    quote: str | None
    header_line_count: int
    width: int

    def read_blocks(self, projection: Projection) -> Iterator[Block]:
        for chunk, line_number in self._iter_chunks():
            batch = None
            if self.separator != "\t" or not self._has_quotes(chunk):
                with suppress(pa.ArrowInvalid):
                    batch = self._parse_regular_rows(chunk, projection)
            batch = batch or self._parse_irregular_rows(chunk, line_number, projection)
            yield Block(batch, len(chunk))

    def _has_quotes(self, text: str) -> bool:
        return self.quote is not None and self.quote in text

    def _iter_chunks(self) -> Iterator[tuple[str, int]]:
        """Yield whole rows, with the number of their first line."""
        cell_character = f"[^{re.escape(self.separator)}\r\n]"
        quoted_cell = f'(?<!{cell_character})"(?:[^"]++|"")*+"(?!{cell_character})'
        row_pattern = f'(?:[^"\r\n]++|{quoted_cell}|(?<={cell_character})")*+(?:\r\n?|\n)'
        valid_rows = re.compile(f"(?:{row_pattern})*+")
        with open_text(self.path, self.encoding) as file:
            for _ in range(self.header_line_count):
                file.readline()
            text, line_number, is_at_end = "", self.header_line_count + 1, False
            while not is_at_end:
                size = min(max(_CHUNK_CHARACTERS, len(text)), MAX_LINE_CHARACTERS + 1 - len(text))
                is_at_end = len(new_text := file.read(size)) < size
                text += new_text + "\n" * is_at_end
                if self._has_quotes(text) and (match := valid_rows.match(text)):
                    end = match.end()
                else:
                    end = max(text.rfind("\n"), text.rfind("\r")) + 1
                if end:
                    yield text[:end], line_number
                line_number += text.count("\n", 0, end) or text.count("\r", 0, end)
                text = text[end:]
                if len(text) > MAX_LINE_CHARACTERS or (text and is_at_end):
                    if self._has_quotes(text):
                        raise self._build_quote_error(line_number)
                    raise build_line_length_error(self.path, line_number)

    def _build_quote_error(self, line_number: int) -> MmedgeError:
        return MmedgeError(
            f"{self.path}, line {line_number} has an unclosed quote. A cell that starts with a "
            "quote must end with one, with quotes inside it doubled and at most "
            f"{MAX_CELL_CHARACTERS:,} characters."
        )

    def _parse_regular_rows(self, chunk: str, projection: Projection) -> RowBatch:
        """Raises `ArrowInvalid` unless every row has the header's width."""
        content, names = chunk.encode(), [*map(str, range(self.width))]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(content) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator, quote_char=self.quote or False, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, STRING_TYPE)
            ),
        )
        is_blank = pa.scalar(True)
        for array in table.itercolumns():
            is_empty = pc.utf8_is_space(array)
            if self.width > 1:  # A single column's missing value is written as "", not as a blank.
                is_empty = pc.or_(is_empty, pc.equal(array, ""))
            if not pc.any(is_blank := pc.and_(is_blank, is_empty)).as_py():
                break
        else:
            table = table.filter(pc.invert(is_blank))
        columns: dict[str, Column] = {
            name: ArrowColumn(table[index].combine_chunks()) for name, index in projection.items()
        }
        return RowBatch(len(table), columns)

    def _parse_irregular_rows(
        self, chunk: str, line_number: int, projection: Projection
    ) -> RowBatch:
        lines = io.StringIO(chunk, newline="")
        reader = csv.reader(lines, delimiter=self.separator, quotechar=self.quote)
        rows: list[Sequence[str]] = []
        line_count = 0
        for row in reader:
            if self.separator == "\t" and any("\n" in cell and "\t" in cell for cell in row):
                raise self._build_quote_error(line_number + line_count)
            line_count = reader.line_num
            if row != _CODE_FENCE and (not is_blank_row(row) or row == [""] * self.width == [""]):
                rows.append(row)
        return transpose_rows(rows, self.width, projection)


def _take_sample_lines(lines: Iterator[str]) -> Iterator[str]:
    character_count = 0
    for line in islice(lines, HEADER_SEARCH_ROWS):
        yield line
        character_count += len(line)
        if character_count > _MAX_SAMPLE_CHARACTERS:
            return


def _has_literal_quotes(sample_lines: list[str]) -> bool:
    """Detect unquoted TSV, in which each line is a row and `"` is an ordinary character."""
    lines = [line for line in sample_lines if line.strip()]
    if len({line.count("\t") for line in lines}) > 1:
        return False
    try:
        return len(list(csv.reader(lines, delimiter="\t", strict=True))) < len(lines)
    except csv.Error:
        return True
