"""64-bit hashes of parsed cells and rows, independent of row order and file format.

Models store these hashes, so a change to any of them needs a new `HASH_VERSION`.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.media.references import Media, compute_content_hash
from mmedge.runtime.tables.columns import MEDIA_KINDS, ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.value_parsing import MISSING_VALUE_MARKERS, normalize_category

HASH_VERSION = 2

type ContentHasher = Callable[[Media], bytes]


def mix_hashes(values: Array) -> Array:
    """SplitMix64's output function: a bijection of uint64 that looks random."""
    hashes = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(multiplier)
    mixed: Array = hashes ^ hashes >> np.uint64(31)
    return mixed


def hash_values(values: Iterable[object]) -> Array:
    """Hash strings, bytes, or tuples of them. Equal values are hashed once."""

    @cache
    def compute_digest(value: object) -> bytes:
        return hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()

    return np.frombuffer(b"".join(map(compute_digest, values)), "<u8")


def hash_numbers(values: Array) -> Array:
    """All NaNs have one hash, and so have both zeros."""
    canonical = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0)
    return mix_hashes(canonical.view(np.uint64))


def hash_targets(targets: Array) -> Array:
    """[rows], from the targets of any task."""
    return combine_hashes(hash_numbers(targets if targets.ndim > 1 else targets[:, None]))


def hash_cells(
    batch: RowBatch, columns: Sequence[ColumnSpec], hash_content: ContentHasher | None = None
) -> Array:
    """[rows, columns]. A caller that has already read the media files passes `hash_content`."""
    hash_content = hash_content or cache(compute_content_hash)
    hashes = np.empty((batch.row_count, len(columns)), np.uint64)
    for index, column in enumerate(columns):
        cells = _normalize_cells(batch.columns[column.name], column, hash_content)
        is_numeric = isinstance(cells, np.ndarray)
        hashes[:, index] = hash_numbers(cells) if is_numeric else hash_values(cells)
    return hashes


def hash_rows(batch: RowBatch, columns: Sequence[ColumnSpec]) -> Array:
    return combine_hashes(hash_cells(batch, columns))


def combine_hashes(cell_hashes: Array) -> Array:
    """From [rows, columns] to [rows]."""
    multipliers = mix_hashes(np.arange(cell_hashes.shape[1])) | np.uint64(1)
    return mix_hashes(cell_hashes @ multipliers)


def hash_cells_v1(batch: RowBatch, columns: Sequence[ColumnSpec]) -> Array:
    """What 0.1.0 stored: [rows, columns] for optional columns, else [rows, 1] of whole rows."""
    hash_content = cache(compute_content_hash)
    normalized = (
        _normalize_cells(batch.columns[column.name], column, hash_content) for column in columns
    )
    lists = [cells.tolist() if isinstance(cells, np.ndarray) else cells for cells in normalized]
    column_sets = [[cells] for cells in lists] if columns[0].optional else [lists]
    return np.stack([hash_values(zip(*cells, strict=True)) for cells in column_sets], axis=1)


def _normalize_cells(cells: Sequence[Any], column: ColumnSpec, hash_content: ContentHasher) -> Any:
    """An array for numbers and dates, and otherwise a list."""
    if column.kind in MEDIA_KINDS:
        return [cell and hash_content(cell) for cell in cells]
    if column.kind == "date":
        return np.asarray(cells, np.float64)
    if column.kind == "number":  # Single precision: formats differ in the last digits.
        with np.errstate(over="ignore"):
            return np.asarray(cells, np.float32) + 0
    if column.kind == "text":
        return [normalize_category(cell) for cell in cells]
    return ["" if cell in MISSING_VALUE_MARKERS else str(cell) for cell in cells]
