"""Tables with one dict per row: JSON Lines files and lists of dicts."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.column_arrays import convert_cells
from mmedge.runtime.tables.formats.block_source import Block, BlockSource, Projection
from mmedge.runtime.tables.formats.text_lines import read_lines
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.value_parsing import normalize_column_name

type DictRows = Sequence[Mapping[Any, Any]]
type DictChunks = Iterable[tuple[DictRows, int]]  # Each with its size in bytes.

_CHUNK_CHARACTERS = 1 << 18


def open_dict_rows(rows: DictRows, expected_columns: Sequence[str]) -> BlockSource:
    return _open_chunks(lambda: [(rows, 0)], expected_columns, len(rows))


def open_json_lines(
    path: Path, encoding: str | None, expected_columns: Sequence[str]
) -> BlockSource:
    return _open_chunks(lambda: _read_json_chunks(path, encoding), expected_columns)


def _read_json_chunks(path: Path, encoding: str | None) -> DictChunks:
    rows, character_count = [], 0
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        if line.isspace():
            continue
        try:
            rows.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise MmedgeError(f"{path}, line {line_number} is not JSON: {error}") from error
        if not isinstance(rows[-1], dict):
            raise MmedgeError(f"{path}, line {line_number}: expected one JSON object per line.")
        if (character_count := character_count + len(line)) > _CHUNK_CHARACTERS:
            yield rows, character_count
            rows, character_count = [], 0
    yield rows, character_count


def _open_chunks(
    read_chunks: Callable[[], DictChunks],
    expected_columns: Sequence[str],
    row_count: int | None = None,
) -> BlockSource:
    """The header is the union of all keys. It needs a full pass: a key may be in the last row."""
    all_keys, key_counts = dict[Any, Any](), set[int]()
    for rows, _ in read_chunks():
        for row in rows:
            if row.keys() != all_keys.keys():
                all_keys |= dict.fromkeys(row)
                key_counts |= {len(row), len(all_keys)}  # One element if all rows have all keys.
    header, canonical_keys = list(all_keys) or expected_columns, None
    if len(key_counts) > 1 and len({*map(normalize_column_name, map(str, header))}) < len(header):
        all_rows = (row for rows, _ in read_chunks() for row in rows)
        canonical_keys = _find_canonical_keys(all_rows, header)
        header = list(dict.fromkeys(canonical_keys.values()))

    def read_blocks(projection: Projection) -> Iterator[Block]:
        keys = {name: header[index] for name, index in projection.items()}
        for rows, byte_count in read_chunks():
            if canonical_keys:
                rows = [{canonical_keys.get(key): row[key] for key in row} for row in rows]
            columns = {
                name: convert_cells([row.get(key) for row in rows]) for name, key in keys.items()
            }
            yield Block(RowBatch(len(rows), columns), byte_count)

    return BlockSource(header, read_blocks, row_count=row_count)


def _find_canonical_keys(rows: Iterable[Mapping[Any, Any]], keys: Sequence[Any]) -> dict[Any, Any]:
    """Map key variants such as `Age` and `age` to the first of them, unless one row has both."""
    normalized_keys = {key: normalize_column_name(str(key)) for key in keys}
    conflicts = set[str]()
    for row in rows:
        counts = Counter(normalized_keys[key] for key in row)
        conflicts.update(name for name, count in counts.items() if count > 1)
    first_variants: dict[str, Any] = {}
    return {
        key: key if name in conflicts else first_variants.setdefault(name, key)
        for key, name in normalized_keys.items()
    }
