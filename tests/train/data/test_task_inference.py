import logging
from functools import partial

import numpy as np
import pandas
import pytest

from mmedge.runtime.errors import MmedgeError, UsageError
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset
from mmedge.train.data.task_building import TaskOptions, build_task, fit_task
from mmedge.train.data.task_inference import infer_task

ROW_COUNT = 1000


def choose(*values):
    return lambda rng: [values[i] for i in rng.integers(len(values), size=ROW_COUNT)]


@pytest.mark.parametrize(
    ("name", "generate_cells", "expected"),
    [
        ("y", choose("yes", "no"), "classification"),
        ("price", choose(0.0, 1.0), "classification"),
        ("price_range", choose(0, 1, 2, 3), "classification"),
        ("rating", choose(1, 2, 3, 4, 5), "classification"),
        ("stars", choose(*np.arange(1, 11) / 2), "classification"),
        ("y", choose(*range(77)), "classification"),
        ("y", choose(*range(1000, 9000, 173)), "classification"),
        ("y", lambda rng: np.repeat(np.arange(44), np.arange(44, 0, -1)), "classification"),
        ("y", choose(*(f"{code:03}" for code in range(0, 900, 3))), "classification"),
        ("price_class", choose(*range(0, 150, 5)), "classification"),
        ("y", choose("Shoes, women", "Shoes, men", "Hats"), "classification"),
        ("y", choose("R&amp;D", "Sales"), "classification"),
        ("y", lambda rng: ["a;b", *choose("a", "b")(rng)], "classification"),
        ("y", lambda rng: rng.normal(size=ROW_COUNT), "regression"),
        ("y", choose("$10", "$1,200", "$35"), "regression"),
        ("y", choose(9.99, 19.99, 49.99), "regression"),
        ("unitPrice", choose(10, 20, 35), "regression"),
        ("y", lambda rng: rng.lognormal(12, 1, ROW_COUNT).astype(int), "regression"),
        ("y", lambda rng: rng.normal(40, 8, ROW_COUNT).astype(int), "regression"),
        ("y", lambda rng: rng.exponential(15, ROW_COUNT).astype(int), "regression"),
        ("y", choose(*range(-15, 15)), "regression"),
        ("y", choose(*range(100, 3000, 100)), "regression"),
        ("delay_minutes", choose(*range(60)), "regression"),
        ("y", lambda rng: ["oops", *map(str, rng.normal(size=ROW_COUNT))], "regression"),
        ("y", choose(["a"], ["a", "b"], []), "multilabel"),
        ("y", choose([1], [1, 7], None), "multilabel"),
        ("y", choose("['a', 'b']", "['b']", "[]"), "multilabel"),
        ("y", choose("a|b", "b", ""), "multilabel"),
        ("y", choose("1; 2", "2", "3"), "multilabel"),
    ],
)
def test_infer_task(name, generate_cells, expected):
    assert infer_task(name, list(generate_cells(np.random.default_rng(0)))).name == expected


def test_an_ambiguous_label_is_logged_with_its_cause_and_the_option(caplog):
    with caplog.at_level(logging.INFO, "mmedge"):
        build_task("y", ["a,b", "b", "a"] * 9, TaskOptions())
    assert "a comma may be part of a class name" in caplog.text
    assert "--task multilabel" in caplog.text


@pytest.mark.parametrize(
    ("cells", "separator", "classes"),
    [
        (["a,b", "b"], ",", ["a", "b"]),
        (["a; b", "b"], "; ", ["a", "b"]),
        (["Shoes, women|Sale", "Sale"], "|", ["Sale", "Shoes, women"]),
        ([["a|b", "c"], []], ";", ["a|b", "c"]),
    ],
)
def test_multilabel_keeps_the_separator_of_the_table(cells, separator, classes):
    task = build_task("y", cells, TaskOptions("multilabel"))
    assert (task.separator, task.classes) == (separator, classes)


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl", ".csv"])
def test_lists_from_pandas_have_the_same_targets_in_every_format(suffix, tmp_path):
    frame = pandas.DataFrame({"x": np.arange(80) * 0.37, "y": [["a"], [], ["b", "a"], None] * 20})
    path = tmp_path / f"table{suffix}"
    writers = {
        ".parquet": frame.to_parquet,
        ".jsonl": partial(frame.to_json, orient="records", lines=True),
        ".csv": frame.to_csv,
    }
    writers[suffix](path, index=False)
    dataset = read_dataset(TableReader(path), ColumnRoles("y"), seed=0)
    assert dataset.label.classes == ["a", "b"]
    assert dataset.targets.tolist() == [[1, 0], [0, 0], [1, 1]] * 20


def test_the_spellings_of_a_boolean_label_are_two_classes():
    task = build_task("y", ["yes", "no"] * 5 + ["Y", "N"], TaskOptions())
    assert task.classes == ["no", "yes"] and task.parse_labels(["Y", "N"]).tolist() == [1, 0]
    assert len(build_task("y", [*"TFN"] * 5, TaskOptions()).classes) == 3


def test_a_metric_or_model_that_does_not_fit_the_task_is_a_usage_error():
    with pytest.raises(UsageError, match="--task is regression, and --metric f1 is for class"):
        TaskOptions("regression", "f1")
    with pytest.raises(UsageError, match=r"only 5 different numbers.*Pass --task regression"):
        build_task("y", [1, 2, 3, 4, 5] * 9, TaskOptions(metric="mae"))
    with pytest.raises(UsageError, match="this --model needs --task classification"):
        build_task("y", [["a"], ["b"]], TaskOptions(supported_tasks=("classification",)))


def test_indicator_vectors_are_not_read_as_the_labels_0_and_1():
    with pytest.raises(MmedgeError, match="has vectors"):
        build_task("y", [[0, 1, 1], [1, 0, 0]], TaskOptions())


def test_a_class_with_a_handful_of_rows_is_named(caplog):
    cells = ["yes"] * 50 + ["no"] * 80 + ["yse"]
    task = build_task("y", cells, TaskOptions())
    fit_task(task, task.parse_labels(cells))
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "'yse' (1)" in warning.message and "'yes'" not in warning.message


def test_a_copy_of_a_numeric_label_is_excluded_and_a_strong_input_is_not():
    rows = [
        {"y": i * 1.37, "copy": i * 1.37, "x": i * 0.7, "half": "ab"[i > 25]} for i in range(50)
    ]
    dataset = read_dataset(TableReader(rows), ColumnRoles("y"), seed=0)
    assert [column.name for column in dataset.columns] == ["x", "half"]


def test_an_unreadable_numeric_label_stops_training_with_its_row():
    rows = [{"y": "soon" if i == 7 else str(i * 1.5), "x": i % 5} for i in range(50)]
    with pytest.raises(MmedgeError, match="row 8: column 'y': 'soon' is not a number"):
        read_dataset(TableReader(rows), ColumnRoles("y"), seed=0)
