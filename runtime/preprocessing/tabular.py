"""Number, date and category columns, which together form one modality."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.preprocessing.buckets import BucketLimit, PreparedBranch, split_into_buckets
from mmedge.runtime.preprocessing.categories import UNKNOWN_CODE, CategoryVocabulary, CodeMap
from mmedge.runtime.row_warnings import RowWarning, RowWarnings, WarningCause
from mmedge.runtime.tables.column_arrays import Column, DictionaryColumn
from mmedge.runtime.tables.row_batch import RowBatch

# A number's features are its quantile among the training values and a presence indicator. A date
# adds the sine and cosine of its phase in the day, the week and the year.
NUMERIC_FEATURE_COUNT = 8
_PERIOD_SECONDS = np.array([1, 7, 365.2425]) * 86400

_COLUMNS_PER_TOKEN = 16  # Converts a column count to the unit of a bucket's token limit.
_MIN_DATE_MARGIN_SECONDS = 5 * _PERIOD_SECONDS[-1]  # A served model's rows are later by nature.


class QuantileScale(Record):
    """Maps `values` to `ranks` in [0, 1] by linear interpolation, clamped at both ends."""

    column: str
    is_date: bool
    values: list[float]
    ranks: list[float]

    def compute_limits(self) -> tuple[float, float]:
        """Beyond these, a value is far outside the training range.

        The margin is the range's width. A positive range also excludes values a tenth as large.
        """
        low, high = self.values[0], self.values[-1]
        margin = max(high - low, _MIN_DATE_MARGIN_SECONDS if self.is_date else 1e-6 * abs(high))
        is_positive = low > 0 and not self.is_date
        return max(low - margin, low / 10) if is_positive else low - margin, high + margin


class TabularRecipe(Record):
    kind: Literal["tabular"] = "tabular"
    scales: list[QuantileScale]
    vocabularies: list[CategoryVocabulary]

    @property
    def input_columns(self) -> list[str]:
        numeric_columns = [scale.column for scale in self.scales]
        return numeric_columns + [vocabulary.column for vocabulary in self.vocabularies]

    def load_preprocessor(self, model_directory: Path) -> "TabularPreprocessor":
        return TabularPreprocessor(self)


class TabularPreprocessor:
    def __init__(self, recipe: TabularRecipe) -> None:
        self.recipe = recipe
        self._knots = [(np.array(scale.values), np.array(scale.ranks)) for scale in recipe.scales]
        limits = np.reshape([scale.compute_limits() for scale in recipe.scales], (-1, 2, 1))
        self._lower_limits, self._upper_limits = limits[:, 0], limits[:, 1]
        self._unexpected_codes = np.array(
            [[-1 if item.expects_unknown_values else UNKNOWN_CODE] for item in recipe.vocabularies]
        )
        self._date_indices = [i for i, scale in enumerate(recipe.scales) if scale.is_date]
        self._code_maps = [CodeMap(vocabulary) for vocabulary in recipe.vocabularies]

    def prepare_inputs(self, row_batch: RowBatch, limit: BucketLimit) -> PreparedBranch:
        arrays: Arrays = {}
        warnings: RowWarnings = {}
        presence_masks = []  # Each is [columns, rows].
        if scales := self.recipe.scales:
            values = np.array([row_batch.columns[scale.column] for scale in scales], np.float64)
            presence_masks.append(values == values)
            arrays["numbers"] = self._compute_features(values, presence_masks[-1])
            is_outlier = (values < self._lower_limits) | (values > self._upper_limits)
            warnings |= _list_warnings(scales, is_outlier, WarningCause.OUT_OF_RANGE)
        if vocabularies := self.recipe.vocabularies:
            columns = (row_batch.columns[vocabulary.column] for vocabulary in vocabularies)
            codes = np.array([*map(_encode_categories, columns, self._code_maps)], np.int32)
            presence_masks.append(codes)
            arrays["categories"] = codes.T.copy()
            is_unseen = codes == self._unexpected_codes
            warnings |= _list_warnings(vocabularies, is_unseen, WarningCause.UNSEEN_CATEGORY)
        # Fast path: one column without missing values proves that every row has an input.
        if np.count_nonzero(presence_masks[0][0]) == row_batch.row_count:
            index = np.arange(1, row_batch.row_count + 1, dtype=np.int32)
        else:
            has_input = np.concatenate(presence_masks).any(axis=0)
            index = has_input.cumsum(dtype=np.int32) * has_input
            arrays = {name: array[has_input] for name, array in arrays.items()}
        max_rows = limit.get_max_rows((len(scales) + len(vocabularies)) / _COLUMNS_PER_TOKEN)
        return PreparedBranch(index, split_into_buckets(arrays, max_rows), warnings=warnings)

    def _compute_features(self, values: Array, is_present: Array) -> Array:
        """From [columns, rows] to [rows, columns, features]."""
        features = np.zeros((values.shape[1], len(values), NUMERIC_FEATURE_COUNT), np.float32)
        features[:, :, 1] = 1
        features[:, :, 0].T[:] = [
            np.interp(column, *knots) for column, knots in zip(values, self._knots, strict=True)
        ]
        if date_indices := self._date_indices:
            angles = 2 * np.pi * values[date_indices].T[..., None] / _PERIOD_SECONDS
            features[:, date_indices, 2:] = np.concatenate([np.sin(angles), np.cos(angles)], 2)
        features[~is_present.T] = 0
        return features

    def generate_cells(self, rng: np.random.Generator, row_count: int) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {}
        for scale in self.recipe.scales:
            cells = np.interp(rng.random(row_count), scale.ranks, scale.values).tolist()
            if scale.is_date:
                cells = [datetime.fromtimestamp(cell, UTC) for cell in cells]
            columns[scale.column] = cells
        for vocabulary in self.recipe.vocabularies:
            columns[vocabulary.column] = rng.choice(vocabulary.values or ["a"], row_count).tolist()
        return columns


def _encode_categories(cells: Column, code_map: CodeMap) -> Array | list[int]:
    if isinstance(cells, DictionaryColumn):
        codes: Array = np.array(_encode_categories(cells.values, code_map), np.int32)[cells.indices]
        return codes
    return [code_map[cell] for cell in cells]


def _list_warnings(
    columns: Sequence[QuantileScale | CategoryVocabulary], mask: Array, cause: WarningCause
) -> RowWarnings:
    """`mask` is [columns, rows]."""
    if not np.count_nonzero(mask):
        return {}
    return {
        RowWarning(columns[index].column, cause): np.flatnonzero(mask[index])
        for index in np.flatnonzero(mask.any(axis=1)).tolist()
    }
