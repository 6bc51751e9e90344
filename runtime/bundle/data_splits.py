"""The split of a model's training table, and the indexes that find its rows again."""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.row_matching.hash_index import NO_ROW, HashIndex
from mmedge.runtime.row_matching.hashing import HASH_VERSION, combine_hashes, hash_targets
from mmedge.runtime.row_matching.index_keys import IndexKey, list_index_keys, list_subset_keys
from mmedge.runtime.row_matching.order_sketch import OrderSketch, get_sketch_values
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch

SPLIT_NAMES = ("train", "val", "test")
TRAIN, VAL, TEST, NEW = range(4)
SPLITS_FILE = "parts.npz"

# Columns identify the rows if they have this many distinct values per row.
_MIN_DISTINCT_FRACTION = 0.8
# In a bundle, one guessed row in 16 matches the exact index, and every guess matches the
# other indexes, whose buckets each hold 16 rows.
_BUCKETS_PER_ROW, _ROWS_PER_BUCKET, _MIN_BUCKET_COUNT = 16, 16, 8


@dataclass(frozen=True)
class DataSplits:
    parts: Array  # Each row's split: TRAIN, VAL or TEST.
    # The first is of all columns, exactly. The others tolerate edited or absent columns.
    indexes: Sequence[HashIndex]
    sketch: OrderSketch | None = None
    digest: bytes = b""  # Of the rows, their targets and their splits.
    hash_version: int = HASH_VERSION
    # [rows, columns]: each cell's hash, while training a model whose columns are optional.
    cells: Array = field(default_factory=lambda: np.empty((0, 0), np.uint64))

    @classmethod
    def build(
        cls,
        parts: Array,
        rows: RowBatch,
        columns: Sequence[ColumnSpec],
        cell_hashes: Array,
        targets: Array,
    ) -> Self:
        keys, target_hashes = list_index_keys(columns), hash_targets(targets)
        row_hashes = (key.hash_rows(rows, columns, cell_hashes) for key in keys)
        indexes = _build_indexes(keys, row_hashes, target_hashes)
        sketch = OrderSketch.build(get_sketch_values(rows, columns, cell_hashes))
        digest = hashlib.sha256(b"".join([combine_hashes(cell_hashes), target_hashes, parts]))
        splits = cls(parts, indexes, sketch, digest.digest())
        return replace(splits, cells=cell_hashes) if columns[0].optional else splits

    def redact(self) -> Self:
        """Return the copy for a bundle, from which no row's values or target can be recovered."""
        exact_index, *other_indexes = self.indexes
        bucket_count = max(_MIN_BUCKET_COUNT, len(self.parts) // _ROWS_PER_BUCKET)
        indexes = [
            exact_index.widen_buckets(_BUCKETS_PER_ROW * exact_index.count_buckets()),
            *(index.widen_buckets(bucket_count) for index in other_indexes),
        ]
        # Row indices would link a row's buckets, so each becomes the first index in its split.
        first_rows = np.array([np.argmax(self.parts == split) for split in range(NEW)], np.int32)
        indexes = [
            replace(index, row_indices=first_rows[self.parts[index.row_indices]])
            for index in indexes
        ]
        return replace(self, indexes=indexes, digest=b"")

    def save(self, directory: Path) -> None:
        arrays: dict[str, Any] = {
            "parts": self.parts,
            "digest": np.frombuffer(self.digest, np.uint8),
            "hash_version": self.hash_version,
            "column_masks": [index.key.column_mask for index in self.indexes],
            "decimals": [index.key.decimals for index in self.indexes],
            "bucket_gaps": [np.diff(index.buckets, prepend=np.uint64(0)) for index in self.indexes],
            "row_indices": [index.row_indices for index in self.indexes],
            "bucket_widths": np.array([index.bucket_width for index in self.indexes], np.uint64),
            **(vars(self.sketch) if self.sketch else {}),
        }
        is_compressible = self.indexes[0].bucket_width > 1
        (np.savez_compressed if is_compressible else np.savez)(directory / SPLITS_FILE, **arrays)

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls.from_bytes((directory / SPLITS_FILE).read_bytes())

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as file:
            arrays = dict(file)
        if "hash_version" not in arrays:  # Written by 0.1.0.
            cells = arrays.get("cells", np.empty(0))
            cells = cells if cells.size else arrays["hashes"][:, None]
            keys = list_subset_keys(cells.shape[1])
            row_hashes = (combine_hashes(cells[:, key.column_mask]) for key in keys)
            indexes = _build_indexes(keys, row_hashes, hash_targets(arrays["labels"]))
            return cls(arrays["parts"], indexes, hash_version=1)
        stored_keys = map(IndexKey, arrays["column_masks"], arrays["decimals"].tolist())
        buckets, widths = arrays["bucket_gaps"].cumsum(axis=1), arrays["bucket_widths"].tolist()
        indexes = list(map(HashIndex, stored_keys, buckets, arrays["row_indices"], widths))
        sketch = OrderSketch(arrays["signs"], arrays["means"]) if "signs" in arrays else None
        digest, hash_version = arrays["digest"].tobytes(), int(arrays["hash_version"])
        return cls(arrays["parts"], indexes, sketch, digest, hash_version)

    def get_splits(self, row_indices: Array) -> Array:
        """The split of each row of the training table, or NEW for NO_ROW."""
        return np.where(row_indices == NO_ROW, NEW, self.parts[row_indices]).astype(np.int8)


def _build_indexes(
    keys: Sequence[IndexKey], row_hashes: Iterable[Array], target_hashes: Array
) -> list[HashIndex]:
    """Keep the first, and each other one that tells most rows apart and is not a duplicate."""
    indexes: list[HashIndex] = []
    for key, hashes in zip(keys, row_hashes, strict=True):
        index = HashIndex.build(key, hashes, target_hashes)
        is_distinct = index.count_buckets() >= _MIN_DISTINCT_FRACTION * len(hashes)
        is_duplicate = any(np.array_equal(index.buckets, other.buckets) for other in indexes)
        if not indexes or (is_distinct and not is_duplicate):
            indexes.append(index)
    return indexes
