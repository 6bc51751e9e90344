"""A SimHash of each column in row order, which recognizes a table whose numbers were rounded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.privacy import round_to_scale
from mmedge.runtime.row_matching.hashing import mix_hashes
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch

_MAX_COLUMNS = 16
_MAX_SIGNS = 256  # Per column.
_MIN_ROWS_PER_SIGN = 8
_MIN_NONZERO_SIGNS = 32  # Fewer could agree by chance.


def get_sketch_values(batch: RowBatch, columns: Sequence[ColumnSpec], cell_hashes: Array) -> Array:
    """[rows, sketched columns]: a number or date itself, and 10 bits of any other cell's hash."""
    indices = range(len(columns))[:: 1 + (len(columns) - 1) // _MAX_COLUMNS]
    values = [
        np.asarray(batch.columns[columns[index].name], np.float64)
        if columns[index].kind in ("number", "date")
        else cell_hashes[:, index] % 1024
        for index in indices
    ]
    finite: Array = np.nan_to_num(np.stack(values, axis=1, dtype=np.float64).clip(-1e30, 1e30))
    return finite


@dataclass(frozen=True)
class OrderSketch:
    """Each sign compares a column's sums over two random sets of rows."""

    signs: Array  # [signs, columns]
    means: Array  # [columns], rounded. The signs do not change if a constant is added.

    @classmethod
    def build(cls, values: Array) -> Self:
        return cls(_compute_signs(values), round_to_scale(values.mean(axis=0), values.std(axis=0)))

    def matches(self, values: Array) -> bool:
        """Whether every column is the sketched one, up to rounding and a few edited cells."""
        if np.count_nonzero(self.signs) < _MIN_NONZERO_SIGNS:
            return False
        stds = values.std(axis=0)
        gaps = np.diff(np.sort(values, axis=0), axis=0)
        rounding_steps = np.minimum(gaps.min(axis=0, where=gaps > 0, initial=np.inf), stds)
        if not np.isclose(values.mean(axis=0), self.means, 1e-6, 1.5 * stds).all():
            return False
        signs = _compute_signs(values)
        products = (signs * self.signs).sum(axis=0)
        norms = np.sqrt(np.count_nonzero(signs, axis=0) * np.count_nonzero(self.signs, axis=0))
        # Unrelated columns have a cosine near 0. Rounding to half a standard deviation leaves 0.9.
        min_cosines = 0.9 - 0.3 * rounding_steps / np.maximum(stds, 1e-30)
        is_constant = ~signs.any(axis=0) & ~self.signs.any(axis=0)
        return bool((is_constant | (products > min_cosines * norms)).all())


def _compute_signs(values: Array) -> Array:
    sign_count = min(_MAX_SIGNS, len(values) // _MIN_ROWS_PER_SIGN)
    set_size = len(values) // max(1, 2 * sign_count)
    shuffled = np.argsort(mix_hashes(np.arange(len(values))))[: 2 * sign_count * set_size]
    first, second = values[shuffled.reshape(2, sign_count, set_size)].sum(axis=2)
    signs: Array = np.sign(first - second).astype(np.int8)
    return signs
