"""Which rows of a table a checkpoint, or its bundle, takes for its training table's."""

from types import SimpleNamespace

import numpy as np
import pandas
import pytest

from mmedge.runtime.bundle.data_splits import NEW, TEST, DataSplits
from mmedge.runtime.evaluation.row_selection import RowSelection, get_label_column
from mmedge.runtime.row_matching.hashing import hash_rows
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset

WIDE, NARROW, COARSE = ["price", "weight", "region", "count"], ["price"], ["region", "count"]


def generate_table(columns, row_count, seed):
    """The index of a row of the training table is its number there. Others' are negative."""
    rng = np.random.default_rng(seed)
    cells = {
        "price": rng.normal(50, 10, row_count),
        "weight": rng.gamma(2, 3, row_count),
        "region": rng.choice(["north", "south", "east"], row_count),
        "count": rng.integers(5, size=row_count),
        "size": rng.integers(100, size=row_count),
        "y": rng.choice(["yes", "no"], row_count),
    }
    index = np.arange(row_count) - (row_count if seed else 0)
    return pandas.DataFrame(cells, index)[[*columns, "y"]]


@pytest.fixture(params=["checkpoint", "bundle"])
def fit_splits(request, tmp_path):
    """Returns the training table, its splits, and a function that selects another's rows."""

    def fit(columns, frame=None):
        frame = generate_table(columns, 600, 0) if frame is None else frame
        dataset = read_dataset(TableReader(frame), ColumnRoles("y"), seed=0)
        is_bundle = request.param == "bundle"
        (dataset.splits.redact() if is_bundle else dataset.splits).save(tmp_path)
        spec = SimpleNamespace(
            columns=dataset.columns, label=dataset.label, has_optional_columns=False
        )
        return SimpleNamespace(
            frame=frame,
            parts=dataset.splits.parts,
            is_bundle=is_bundle,
            select_rows=lambda table: RowSelection(
                DataSplits.load(tmp_path), spec, table, ReadOptions(), get_label_column(spec)
            ),
        )

    return fit


def shuffle_rows(frame):
    return frame.sample(frac=1, random_state=0)


def append_rows(frame, row_count=200):
    return pandas.concat([frame, generate_table(frame.columns[:-1], row_count, 1)])


def edit_cells(frame):
    frame = frame.copy()
    frame.loc[[3, 200], "price"], frame.loc[[7, 500], "weight"] = 1.0, 2.0
    return frame


EDITS = {
    "shuffled": (WIDE, shuffle_rows),
    "columns reversed": (WIDE, lambda frame: frame.iloc[:, ::-1]),
    "relabeled": (WIDE, lambda frame: shuffle_rows(frame.assign(y="no"))),
    "one column rounded": (WIDE, lambda frame: frame.round({"price": 0})),
    "rounded and shuffled": (WIDE, lambda frame: shuffle_rows(frame.round({"price": 1}))),
    "all columns rounded": (WIDE, lambda frame: frame.round(0)),
    "all rounded and shuffled": (WIDE, lambda frame: shuffle_rows(frame.round(2))),
    "rounded and extended": (WIDE, lambda frame: append_rows(frame.round(1))),
    "the only column rounded": (NARROW, lambda frame: frame.round(0)),
    "a column replaced": (WIDE, lambda frame: frame.assign(region=frame.region + "ern")),
    "cells edited": (WIDE, edit_cells),
    "extended": (NARROW, append_rows),
    "shuffled, then extended": (NARROW, lambda frame: append_rows(shuffle_rows(frame))),
    "extended, then shuffled": (WIDE, lambda frame: shuffle_rows(append_rows(frame, 60))),
    "rows removed": (WIDE, lambda frame: frame.drop([5, 17, 300])),
    "edited and shuffled": (WIDE, lambda frame: shuffle_rows(edit_cells(frame))),
    "concatenated with itself": (WIDE, lambda frame: pandas.concat([frame, frame])),
    "a few rows moved": (WIDE, lambda frame: frame.iloc[[*range(590), *range(599, 589, -1)]]),
    "few distinct rows": (COARSE, lambda frame: frame),
    "few distinct rows, extended": (COARSE, append_rows),
}


@pytest.mark.parametrize("name", EDITS)
def test_every_row_of_an_edited_training_table_keeps_its_split(name, fit_splits):
    columns, edit_table = EDITS[name]
    model = fit_splits(columns)
    table = edit_table(model.frame)
    expected = np.where(table.index < 0, NEW, model.parts[table.index])
    assert model.select_rows(table).splits.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "edit_table",
    [
        lambda frame: frame[100:300],
        lambda frame: frame[frame.region == "east"],
        lambda frame: shuffle_rows(append_rows(frame)),
    ],
)
def test_no_training_row_is_scored_after_rows_are_removed_or_inserted(edit_table, fit_splits):
    model = fit_splits(WIDE)
    table = edit_table(model.frame)
    expected = np.where(table.index < 0, NEW, model.parts[table.index])
    actual = model.select_rows(table).splits
    assert (actual <= expected).all()
    assert (actual == expected)[expected >= TEST].mean() >= (0.85 if model.is_bundle else 1)


def test_shuffled_equal_rows_give_the_same_test_rows(fit_splits):
    model = fit_splits(COARSE)
    table = shuffle_rows(model.frame)
    actual, expected = (
        table[model.select_rows(table).splits == TEST],
        model.frame[model.parts == TEST],
    )
    assert sorted(actual.values.tolist()) == sorted(expected.values.tolist())


def test_rows_without_a_label_do_not_shift_the_others(fit_splits):
    frame = generate_table(WIDE, 600, 0)
    frame.loc[::10, "y"] = None
    model = fit_splits(WIDE, frame)
    assert (model.select_rows(frame.round(1)).splits[frame.y.notna()] == model.parts).all()


@pytest.mark.parametrize("row_count", [40, 600, 3000])
@pytest.mark.parametrize("columns", [WIDE, COARSE, [*COARSE, "size"]])
def test_another_table_is_new_and_its_repeats_are_counted(columns, row_count, fit_splits):
    model, table = fit_splits(columns), generate_table(columns, row_count, 2)
    selection = model.select_rows(table)
    assert (selection.splits == NEW).all()
    expected = len(table.merge(model.frame[columns].drop_duplicates()))
    tolerance = row_count**0.5 if model.is_bundle and expected else 0
    actual = selection.count_repeated_rows(np.ones(row_count, bool))
    assert actual == pytest.approx(expected, abs=tolerance)


def test_a_table_with_the_same_design_and_other_measurements_is_new(fit_splits):
    def generate_experiment(seed, first_trial):
        trials, noise = np.arange(600), np.random.default_rng(seed).normal(size=600)
        days = (20_000 + first_trial + trials).astype("datetime64[D]")
        cells = {"day": days.astype(str), "dose": trials % 4, "x": trials % 2 * 4 + noise}
        return pandas.DataFrame(cells | {"y": trials % 2})

    model = fit_splits(None, generate_experiment(0, 0))
    assert (model.select_rows(generate_experiment(1, 600)).splits == NEW).all()


def test_a_bundle_confirms_no_guess_of_a_cell_and_holds_no_label():
    frame = generate_table(WIDE, 600, 0)
    dataset = read_dataset(TableReader(frame), ColumnRoles("y"), seed=0)
    guesses = {name: [cells[0]] * 4000 for name, cells in dataset.rows.columns.items()}
    guesses["price"] = frame.price[0] + np.arange(4000) / 100
    hashes = hash_rows(RowBatch(4000, guesses), dataset.columns)

    def count_confirmed_guesses(index):
        return np.isin(hashes // np.uint64(index.bucket_width), index.buckets).sum()

    assert count_confirmed_guesses(dataset.splits.indexes[0]) == 1
    redacted = dataset.splits.redact()
    assert min(map(count_confirmed_guesses, redacted.indexes)) > 4000 / 20
    assert all(len(set(index.row_indices)) == 3 for index in redacted.indexes)
    assert not redacted.digest


def test_row_hashes_normalize_whitespace_and_unicode():
    batch = RowBatch(3, {"a": ["un caf\xe9", "un\xa0cafe\u0301", "un cafe"]})
    first, second, third = hash_rows(batch, [ColumnSpec(name="a", kind="text")])
    assert first == second != third
