"""What every preprocessor outputs for a row batch: deduplicated inputs, in size-limited buckets."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.errors import CellError
from mmedge.runtime.row_warnings import RowWarnings
from mmedge.runtime.system.threads import parallel_map
from mmedge.runtime.tables.row_batch import RowBatch


@dataclass(frozen=True)
class BucketLimit:
    """The maximum input size for one run of a stage. A bucket always holds at least one row."""

    max_rows: int
    max_tokens: int
    # Pad each text to a multiple of this; with 0, to the longest in its bucket.
    pad_multiple: int = 0
    is_coarse: bool = False  # Whether each new shape is expensive, so that few sizes are used.

    def get_max_rows(self, tokens_per_row: float) -> int:
        row_count = min(self.max_rows, max(1, int(self.max_tokens // tokens_per_row)))
        return round_down_row_count(row_count) if self.is_coarse else row_count

    def get_padded_length(self, length: int, max_length: int) -> int:
        """Coarse lengths are multiples of 16 up to 128, and then four per power of two."""
        if not self.is_coarse:
            return length
        return min(max_length, length + -length % max(16, _get_granularity(length, 3)))


def round_up_row_count(row_count: int) -> int:
    """Round up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return row_count + -row_count % _get_granularity(row_count, 2)


def round_down_row_count(row_count: int) -> int:
    """Round down to a row count that needs no padding."""
    return row_count - row_count % _get_granularity(row_count, 2)


def _get_granularity(value: int, significant_bits: int) -> int:
    return 1 << max(0, value.bit_length() - significant_bits)


SINGLE_BUCKET = BucketLimit(max_rows=1 << 20, max_tokens=1 << 30)


@dataclass
class PreparedBranch:
    """A branch's unique, non-missing inputs, in buckets.

    `index[row]` is a 1-based index into the concatenated buckets, or 0 if the row has no input.
    """

    index: Array
    buckets: list[Arrays]
    errors: dict[int, str] = field(default_factory=dict)
    warnings: RowWarnings = field(default_factory=dict)


class Preprocessor(Protocol):
    def prepare_inputs(self, row_batch: RowBatch, limit: BucketLimit) -> PreparedBranch: ...

    def generate_cells(self, rng: np.random.Generator, row_count: int) -> dict[str, list[Any]]:
        """Synthetic raw cells for each input column."""


def deduplicate_keys[K: Hashable](keys: Iterable[K | None]) -> tuple[list[K], Array]:
    """The unique keys, and each row's 1-based index into them, with 0 for None."""
    key_ids: dict[K, int] = {}
    index = [0 if key is None else key_ids.setdefault(key, len(key_ids) + 1) for key in keys]
    return list(key_ids), np.array(index, np.int32)


def remap_index(index: Array, order: Iterable[int]) -> Array:
    """`index` after the unique inputs are rearranged by `order`. Those not in `order` become 0."""
    old_indices = np.fromiter(order, np.intp)
    mapping = np.zeros(index.max(initial=0) + 1, np.int32)
    mapping[old_indices + 1] = np.arange(1, len(old_indices) + 1)
    new_index: Array = mapping[index]
    return new_index


def decode_cells[K: Hashable, R](
    column: str, cells: Sequence[K | None], decode: Callable[[K], R], use_threads: bool = True
) -> tuple[list[R], Array, dict[int, str]]:
    """Call `decode` once per unique cell. Returns the values, the index, and the errors by row."""

    def try_decode(cell: K) -> R | CellError:
        try:
            return decode(cell)
        except CellError as error:
            return error

    unique_cells, index = deduplicate_keys(cells)
    results = (
        parallel_map(try_decode, unique_cells) if use_threads else [*map(try_decode, unique_cells)]
    )
    values = {i: result for i, result in enumerate(results) if not isinstance(result, CellError)}
    if len(values) == len(results):
        return list(values.values()), index, {}
    failures = ((row, i - 1) for row, i in enumerate(index.tolist()) if i and i - 1 not in values)
    errors = {row: f"column {column!r}: {results[i]}" for row, i in failures}
    return list(values.values()), remap_index(index, values), errors


def split_into_buckets(arrays: Arrays, max_rows: int) -> list[Arrays]:
    row_count = len(next(iter(arrays.values())))
    return [
        {name: array[start : start + max_rows] for name, array in arrays.items()}
        for start in range(0, row_count, max_rows)
    ]
