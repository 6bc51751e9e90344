"""Fitting the tabular recipe to the training rows. It keeps no value of only a few rows."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import TRAIN
from mmedge.runtime.bundle.privacy import MIN_SHARING_ROWS, get_decimal_unit, round_outward
from mmedge.runtime.preprocessing.categories import CategoryVocabulary
from mmedge.runtime.preprocessing.tabular import QuantileScale, TabularRecipe
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.value_parsing import (
    MISSING_VALUE_MARKERS,
    SPREADSHEET_ERROR_KEYS,
    normalize_column_name,
)
from mmedge.train.data.dataset import Dataset

log = logging.getLogger(__name__)

MAX_CATEGORIES = 10_000
_MAX_KNOTS = 65
# The fraction of a table's rows that may get a warning for a value that was too rare to keep.
_MAX_WARNED_FRACTION = 0.005
_NUMBER_LIMITS = -1e300, 1e300  # Their difference is finite.
_DATE_LIMITS = -62_135_500_000, 253_402_300_000  # The Unix times that `datetime` can represent.


def fit_tabular_recipe(dataset: Dataset, columns: Sequence[ColumnSpec]) -> TabularRecipe | None:
    """Return None if `columns` has no number, date or category column. Their order is ignored."""
    cells, is_training = dataset.rows.columns, dataset.splits.parts == TRAIN
    columns = sorted(columns, key=lambda column: normalize_column_name(column.name))
    scales = [
        _fit_scale(column, np.asarray(cells[column.name], np.float64), is_training)
        for column in columns
        if column.kind in ("number", "date")
    ]
    categories = {
        column.name: cells[column.name] for column in columns if column.kind == "category"
    }
    if not scales and not categories:
        return None
    return TabularRecipe(scales=scales, vocabularies=_fit_vocabularies(categories, is_training))


def _fit_vocabularies(
    categories: dict[str, Sequence[str]], is_training: Array
) -> list[CategoryVocabulary]:
    """The values that are left out train the embedding of unknown values."""
    values, unknown_counts = {}, {}
    for name, cells in categories.items():
        counts = Counter(cells)
        training_values = set(compress(cells, is_training)) - SPREADSHEET_ERROR_KEYS
        common_values = [
            value
            for value, count in counts.most_common()
            if value and count >= MIN_SHARING_ROWS and value in training_values
        ]
        values[name] = sorted(common_values[:MAX_CATEGORIES])
        unknown_values = counts.keys() - values[name] - MISSING_VALUE_MARKERS
        unknown_counts[name] = sum(counts[value] for value in unknown_values)
        if unknown_values:
            log.info(
                f"{name!r} has {len(values[name]) + len(unknown_values):,} values, and "
                f"{len(unknown_values):,} of them, in {unknown_counts[name]:,} rows, share one "
                f"embedding. At most {MAX_CATEGORIES:,} values get their own, each of which needs "
                f"{MIN_SHARING_ROWS} rows."
            )
    names = sorted(categories, key=unknown_counts.__getitem__)
    warned_fractions = np.cumsum([unknown_counts[name] for name in names]) / len(is_training)
    silent_names = set(compress(names, warned_fractions > _MAX_WARNED_FRACTION))
    return [
        CategoryVocabulary(
            column=name, values=values[name], expects_unknown_values=name in silent_names
        )
        for name in categories
    ]


def _fit_scale(column: ColumnSpec, cells: Array, is_training: Array) -> QuantileScale:
    is_date, is_finite = column.kind == "date", np.isfinite(cells)
    limits = _DATE_LIMITS if is_date else _NUMBER_LIMITS
    knots = np.zeros(1)
    if len(values := np.sort(cells[is_finite & is_training].clip(*limits))):
        knots = np.unique(_compute_knots(values, cells[is_finite]).clip(*limits))
    # Unlike empirical ranks, evenly spaced ones separate a rare value from its neighbor.
    ranks = np.linspace(0, 1, len(knots)).tolist()
    return QuantileScale(column=column.name, is_date=is_date, values=knots.tolist(), ranks=ranks)


def _compute_knots(sorted_values: Array, table_values: Array) -> Array:
    """Quantiles of `sorted_values`. One that few `table_values` equal becomes a round number.

    The first and last knots are rounded outward, and the others at the scale of their spacing.
    """
    distinct_values, counts = np.unique(table_values, return_counts=True)
    rare_values = distinct_values[counts < MIN_SHARING_ROWS]
    knot_count = min(_MAX_KNOTS, 2 + len(sorted_values) // MIN_SHARING_ROWS)
    indices = np.linspace(0, len(sorted_values) - 1, knot_count).round().astype(int)
    quantiles, first_knots = np.unique(sorted_values[indices], return_index=True)
    low = round_outward(quantiles[0], quantiles[len(quantiles) // 2])[0]
    high = round_outward(quantiles[(len(quantiles) - 1) // 2], quantiles[-1])[1]
    gaps, inner_indices = np.diff(quantiles), indices[first_knots[1:-1]]
    units = get_decimal_unit(np.minimum(gaps[:-1], gaps[1:]))
    centers = sorted_values.take(inner_indices + np.c_[[-2, 2]], mode="clip").mean(axis=0)
    rounded = np.r_[low, ((np.floor(centers / units) + 0.5) * units).clip(low, high), high]
    rounded = np.array([float(f"{knot:.15g}") for knot in rounded])
    # A round number can be a rare value by coincidence.
    nudges = np.r_[low - quantiles[0], units, high - quantiles[-1]] / 37
    rounded += np.isin(rounded, rare_values) * nudges
    exact = np.r_[quantiles[0], quantiles[1:-1], quantiles[-1]]
    return np.where(np.isin(exact, distinct_values[counts >= MIN_SHARING_ROWS]), exact, rounded)
