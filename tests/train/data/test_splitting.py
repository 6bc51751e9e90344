from datetime import date, timedelta

import numpy as np
import pytest

from mmedge import MmedgeError
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, VAL
from mmedge.runtime.row_matching.hashing import mix_hashes
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset
from mmedge.train.data.grouping import NO_KEY, GroupConstraint, compute_groups
from mmedge.train.data.splitting import SplitInputs, Strata, assign_splits
from mmedge.train.data.stratification import stratify_groups
from mmedge.train.data.time_splitting import RowTimes, is_sorted_by_time


def split_rows(labels, keys=None, *, rows=None, times=None, user_splits=None, seed=0, **options):
    """`rows` identifies each row's inputs, and `keys` its group."""
    is_required = options.get("is_required", False)
    inputs = SplitInputs(
        mix_hashes(np.arange(len(labels)) if rows is None else rows),
        Strata(labels, options.get("are_classes", True)),
        [] if keys is None else [GroupConstraint("id", mix_hashes(keys), is_required)],
        None if times is None else RowTimes("day", times, options.get("requires_time", False)),
    )
    return assign_splits(inputs, user_splits, seed).splits


def read_splits(rows, **roles):
    return read_dataset(TableReader(rows), ColumnRoles("y", **roles), seed=0).splits.parts


def generate_log(row_count=300):
    rng = np.random.default_rng(0)
    days = [date(2024, 1, 1) + timedelta(index // 7) for index in range(row_count)]
    return [{"day": str(day), "x": rng.normal(), "y": int(rng.integers(2))} for day in days]


def keeps_keys_together(keys, splits):
    return len(set(zip(keys, splits, strict=True))) == len(set(keys))


def is_chronological(times, splits):
    train, val, test = (np.sort(np.array(times)[splits == split]) for split in (TRAIN, VAL, TEST))
    return train[-1] < val[0] and val[-1] < test[0]


def test_groups_are_the_transitive_closure_of_all_constraints():
    keys = np.array([[1, 1, 2, 2, NO_KEY, NO_KEY], [7, 8, 8, NO_KEY, NO_KEY, 9]], np.uint64)
    groups = compute_groups([GroupConstraint("id", row) for row in keys], 6)
    assert len(set(groups[:4])) == 1 and len(set(groups)) == 3


@pytest.mark.parametrize("seed", range(10))
def test_split_keeps_groups_together_and_is_stratified(seed):
    rng = np.random.default_rng(seed)
    labels, keys = rng.choice(3, 2000, p=[0.8, 0.15, 0.05]), rng.integers(400, size=2000)
    splits = split_rows(labels, keys, seed=seed)
    assert keeps_keys_together(keys, splits)
    for label in range(3):
        fractions = np.bincount(splits[labels == label]) / (labels == label).sum()
        np.testing.assert_allclose(fractions, [0.7, 0.15, 0.15], atol=0.04)


@pytest.mark.parametrize(
    ("row_count", "expected"),
    [(1, [1, 0, 0]), (2, [2, 0, 0]), (3, [2, 1, 0]), (4, [2, 1, 1]), (20, [14, 3, 3])],
)
def test_a_rare_class_is_in_every_split_that_it_can_fill(row_count, expected):
    splits = split_rows(np.array([0, 1] * 20 + [2] * row_count))
    assert np.bincount(splits[40:], minlength=3).tolist() == expected


@pytest.mark.parametrize(
    ("class_count", "key_count", "distinct_count"),
    [(2, None, 10**9), (20, None, 10**9), (2, None, 12), (2, 400, 10**9)],
)
def test_test_rows_stay_test_rows_when_rows_are_appended(class_count, key_count, distinct_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        labels, rows = rng.integers([[class_count], [distinct_count]], size=(2, 2100))
        keys = rng.integers(key_count, size=2100) if key_count else rows + np.arange(2100) * 10**9
        before = split_rows(labels[:2000], keys[:2000], rows=rows[:2000], seed=seed)
        after = split_rows(labels, keys, rows=rows, seed=seed)[:2000]
        assert (after[before == TEST] == TEST).mean() >= 0.9
        assert TRAIN not in after[before == TEST]


def test_the_split_depends_on_the_seed_and_not_on_the_row_order():
    rng = np.random.default_rng(0)
    labels, keys = rng.integers([[3], [300]], size=(2, 600))
    order, splits = rng.permutation(600), split_rows(labels, keys)
    assert (split_rows(labels[order], keys[order], rows=order) == splits[order]).all()
    assert (split_rows(labels, keys, seed=1)[splits == TEST] == TEST).mean() < 0.4


def test_user_split_is_kept_and_gains_validation_rows():
    labels, user_splits = np.arange(120) % 3, np.array([TRAIN] * 100 + [TEST] * 20, np.int8)
    splits = split_rows(labels, user_splits=user_splits)
    assert (splits[100:] == TEST).all() and (splits[:100] == VAL).sum() == 15
    splits = split_rows(labels, user_splits=user_splits, times=np.arange(120.0))
    assert splits.tolist() == [TRAIN] * 85 + [VAL] * 15 + [TEST] * 20


def test_a_required_group_needs_three_values():
    labels = np.arange(120) % 2
    assert len(set(split_rows(labels, np.arange(120) // 40, is_required=True))) == 3
    with pytest.raises(MmedgeError, match="too few"):
        split_rows(labels, np.arange(120) // 60, is_required=True)


def test_folds_are_balanced_even_if_every_class_is_smaller_than_the_fold_count():
    folds = stratify_groups(np.arange(600), np.arange(600) // 3, [0.2] * 5, seed=0)
    np.testing.assert_allclose(np.bincount(folds), 120, atol=25)
    assert all(len(set(class_folds)) == 3 for class_folds in folds.reshape(-1, 3))


def test_duplicate_rows_share_a_split():
    splits = read_splits([{"x": i * 0.37, "y": i % 2} for i in range(300)] * 2)
    assert (splits[:300] == splits[300:]).all()


def test_the_split_does_not_depend_on_the_order_or_case_of_the_columns():
    rows = [{"a": i * 0.37, "b": i % 7 / 2, "y": i % 2} for i in range(100)]
    reordered = [{"y": row["y"], "B": row["b"], "a": row["a"]} for row in rows]
    assert (read_splits(rows) == read_splits(reordered)).all()


def test_an_input_groups_the_rows_only_if_it_is_also_a_group():
    rows = [{"store": f"S{i % 60}", "x": i * 0.37, "y": i % 60 % 2} for i in range(600)]
    stores, kinds = [row["store"] for row in rows], [("store", "category")]
    assert not keeps_keys_together(stores, read_splits(rows, kinds=kinds))
    assert keeps_keys_together(stores, read_splits(rows, kinds=kinds, groups=["store"]))


def test_time_order_tolerates_late_rows_but_not_a_constant():
    rng = np.random.default_rng(0)
    assert is_sorted_by_time(np.arange(500) + rng.normal(0, 5, 500))
    assert is_sorted_by_time(np.array([3, 3, 3, 3, np.nan, 2, 1]))
    assert not is_sorted_by_time(rng.random(500))
    assert not is_sorted_by_time(np.zeros(500))
    assert not is_sorted_by_time(np.where(rng.random(500) < 0.99, 0, rng.random(500)))


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("kinds", [[], [("day", None)]])
def test_rows_sorted_by_a_date_are_split_by_time(step, kinds):
    rows = generate_log()[::step]
    days, splits = [row["day"] for row in rows], read_splits(rows, kinds=kinds)
    assert is_chronological(days, splits)
    np.testing.assert_allclose(np.bincount(splits), [210, 45, 45], atol=7)
    assert not is_chronological(days, read_splits(rows, kinds=kinds, infers_time_column=False))


def test_time_column_orders_shuffled_rows_by_dates_or_numbers():
    rows = [row | {"step": index, "note": "soon"} for index, row in enumerate(generate_log())]
    np.random.default_rng(0).shuffle(rows)
    assert not is_chronological([row["day"] for row in rows], read_splits(rows))
    for name in ("day", "step"):
        assert is_chronological([row[name] for row in rows], read_splits(rows, time_column=name))
    with pytest.raises(MmedgeError, match=r"--time-column needs dates or numbers.*'soon'"):
        read_splits(rows, time_column="note")


def test_a_row_without_a_time_is_a_training_row():
    times = np.where(np.arange(200) % 9, np.arange(200), np.nan)
    assert (split_rows(np.arange(200) % 2, times=times)[::9] == TRAIN).all()


def test_time_overrides_only_inferred_groups_that_span_the_table():
    labels, times = np.random.default_rng(0).integers(2, size=600), np.arange(600.0)
    visits, customers = np.arange(600) // 7, np.arange(600) % 20
    splits = split_rows(labels, visits, times=times)
    assert keeps_keys_together(visits, splits) and is_chronological(times, splits)
    assert is_chronological(times, split_rows(labels, customers, times=times))
    for requires_time in (False, True):
        options = {"times": times, "is_required": True, "requires_time": requires_time}
        assert keeps_keys_together(customers, split_rows(labels, customers, **options))


def test_a_class_that_appears_late_trains_on_its_earliest_rows():
    labels, times = np.arange(400) % 2, np.arange(400.0)
    labels[320::4] = 2
    splits = split_rows(labels, times=times)
    assert (splits[320::4] == TRAIN).tolist() == [True] * 14 + [False] * 6
    assert is_chronological(times[labels < 2], splits[labels < 2])
    assert is_chronological(times, split_rows(labels, times=times, are_classes=False))


def test_classes_in_separate_periods_are_each_split_by_time():
    labels, times = np.arange(400) // 200, np.arange(400.0)
    splits = split_rows(labels, times=times)
    assert all(is_chronological(times[labels == i], splits[labels == i]) for i in (0, 1))


def test_too_few_distinct_times_are_an_error_only_if_requested():
    labels, times = np.arange(400) % 2, np.arange(400.0) // 200
    assert (split_rows(labels, times=times) == split_rows(labels)).all()
    with pytest.raises(MmedgeError, match="Cannot split by --time-column 'day'"):
        split_rows(labels, times=times, requires_time=True)
