"""What classification and multilabel share: named classes, each with a probability column."""

from collections.abc import Collection
from typing import Literal

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.tables.value_parsing import normalize_category
from mmedge.runtime.tasks.protocol import PredictionTask

type ClassDtype = Literal["string", "int64", "double", "bool"]

UNLABELED, UNKNOWN_CLASS = -1, -2


class CategoricalTask(PredictionTask):
    classes: list[str]
    dtype: ClassDtype = "string"
    match_case: bool = False

    @property
    def output_width(self) -> int:
        return len(self.classes)

    def _get_class_values(self) -> pa.Array:
        """The classes in the type that the training table had."""
        return pa.array(self.classes).cast(self.dtype)

    def _get_probability_fields(self) -> list[pa.Field]:
        return [pa.field(f"p_{name}", pa.float32()) for name in self.classes]

    def _build_class_index(self) -> dict[str, int]:
        return {self._normalize_cell(name): i for i, name in enumerate(self.classes)}

    def _normalize_cell(self, cell: object) -> str:
        return normalize_category(cell, match_case=self.match_case)


def to_float_columns(values: Array, failed_rows: Collection[int]) -> list[pa.Array]:
    """From [columns, rows], with NaN in the failed rows, to slices of one Arrow array.

    Arrow takes microseconds to build an array, and a row may have thousands of columns.
    """
    flat_values, row_count = values.ravel(), values.shape[1]
    array = pa.array(flat_values, mask=np.isnan(flat_values) if failed_rows else None)
    return [array.slice(offset, row_count) for offset in range(0, len(array), row_count)]
