"""Fitted recipes hold no value of fewer than five rows, and still tell the values apart."""

import logging
from collections import Counter

import numpy as np
import pytest
from scipy.stats import rankdata

from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.preprocessing.categories import MISSING_CODE, UNKNOWN_CODE, CodeMap
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.data import recipe_fitting
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset
from mmedge.train.data.media_fitting import fit_signal_recipe
from mmedge.train.data.recipe_fitting import fit_tabular_recipe

NUMBER_GENERATORS = {
    "salaries": lambda rng, count: rng.integers(30_000, 150_000, count),
    "prices": lambda rng, count: rng.uniform(0, 20, count).round(2),
    "dense integers": lambda rng, count: rng.integers(count // 2, size=count),
    "round numbers": lambda rng, count: 500 * rng.integers(count, size=count),
    "heavy tail": lambda rng, count: -rng.lognormal(0, 4, count),
    "mostly zero": lambda rng, count: rng.integers(9999, size=count) * (rng.random(count) < 0.2),
}


def read_column(cells, kind):
    rows = [{"c": cell, "x": index * 0.37, "y": index % 2} for index, cell in enumerate(cells)]
    return read_dataset(TableReader(rows), ColumnRoles("y", [("c", kind)]), seed=0)


def fit_column(cells, kind):
    dataset = read_column(cells, kind)
    return fit_tabular_recipe(dataset, dataset.columns[:1])


@pytest.mark.parametrize("row_count", [40, 1000])
@pytest.mark.parametrize("name", NUMBER_GENERATORS)
def test_knots_are_no_rare_value_and_keep_the_order(name, row_count):
    values = NUMBER_GENERATORS[name](np.random.default_rng(0), row_count)
    (scale,) = fit_column(values.tolist(), "number").scales
    rare_values = [value for value, count in Counter(values).items() if count < 5]
    assert not np.isclose(np.c_[scale.values], rare_values, rtol=1e-7, atol=0).any()
    margin = np.ptp(values) / 5
    assert values.min() - margin < scale.values[0] and scale.values[-1] < values.max() + margin
    ranks = np.interp(values, scale.values, scale.ranks)
    assert np.corrcoef(ranks, rankdata(values, "dense"))[0, 1] > 0.9


def test_the_recipe_does_not_depend_on_the_column_order():
    dataset = read_column(range(40), "number")
    columns = dataset.columns
    assert fit_tabular_recipe(dataset, columns) == fit_tabular_recipe(dataset, columns[::-1])


def test_common_numbers_are_exact_knots():
    (scale,) = fit_column([1, 2, 3.5] * 20, "number").scales
    assert (scale.values, scale.ranks) == ([1, 2, 3.5], [0, 0.5, 1])


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("number", [12_345.0] * 4 + [None] * 36),
        ("number", [-1.7e308, 1.7e308, 0, 5e-324] + [1] * 36),
        ("date", ["0001-01-01", "9999-12-31"] * 2 + ["2024-05-01"] * 36),
    ],
)
def test_extreme_or_nearly_empty_columns_have_usable_knots(kind, cells):
    recipe = fit_column(cells, kind)
    knots = recipe.scales[0].values
    assert np.isfinite(knots).all() and 12_345 not in knots
    assert recipe.load_preprocessor(None).generate_cells(np.random.default_rng(0), 500)


@pytest.mark.parametrize(("rare_count", "is_warned"), [(2, True), (30, False)])
def test_rare_categories_share_the_unknown_code(rare_count, is_warned):
    rare_values = [f"person {index}" for index in range(rare_count)]
    recipe = fit_column(["a", "b", ""] * 300 + ["c"] * 5 + rare_values * 2, "category")
    assert recipe.vocabularies[0].values == ["a", "b", "c"]
    batch = RowBatch(2, {"c": ["person 1", "new"]})
    prepared = recipe.load_preprocessor(None).prepare_inputs(batch, SINGLE_BUCKET)
    assert (prepared.buckets[0]["categories"] == UNKNOWN_CODE).all()
    assert bool(prepared.warnings) == is_warned


def test_the_category_limit_keeps_the_most_common_and_is_stated(monkeypatch, caplog):
    monkeypatch.setattr(recipe_fitting, "MAX_CATEGORIES", 2)
    monkeypatch.setattr(recipe_fitting.log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, recipe_fitting.log.name):
        recipe = fit_column(list("abbccc") * 10, "category")
    assert recipe.vocabularies[0].values == ["b", "c"]
    assert "'c' has 3 values" in caplog.text and "At most 2 values" in caplog.text


def test_a_redacted_vocabulary_is_unreadable_and_has_the_same_codes():
    (vocabulary,) = fit_column(["ann@example.com", "none", "bob"] * 20, "category").vocabularies
    assert "example" not in vocabulary.redact().model_dump_json()
    code_map, cells = CodeMap(vocabulary.redact()), ["bob", "ann@example.com", "none", "n/a", "x"]
    assert [code_map[cell] for cell in cells * 2] == [3, 2, 4, MISSING_CODE, UNKNOWN_CODE] * 2


def test_signal_statistics_do_not_give_the_value_of_a_sparse_channel():
    cells = [[index * 0.37, 87_654.0 * (index == 3)] for index in range(60)]
    dataset = read_column(cells, "signal")
    recipe = fit_signal_recipe(dataset, "c", has_custom_encoder=False)
    training_values = np.array(cells)[dataset.get_split_indices(0), 1]
    for stored, exact in zip(
        (recipe.centres[1], recipe.spreads[1]),
        (training_values.mean(), training_values.std()),
        strict=True,
    ):
        assert stored % 100 == 0 and 0 < abs(stored - exact) < recipe.spreads[1] / 10
