"""Evaluation reports on generated outputs, which need no model."""

import numpy as np

from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.evaluation.results import ScoredRows
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.multilabel import MultilabelTask
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.runtime.tasks.target_transform import TargetTransform


def generate_classification_rows(classes, row_count, seed=0, **task_fields):
    """Imbalanced classes, drawn from the outputs, which are therefore calibrated."""
    rng, class_count = np.random.default_rng(seed), len(classes)
    logits = rng.normal(size=(row_count, class_count)) - np.linspace(0, 1, class_count)
    prior = np.exp(-np.linspace(0, 2, class_count))
    likeliest = rng.choice(class_count, row_count, p=prior / prior.sum())
    logits[np.arange(row_count), likeliest] += np.log(class_count) + 2
    outputs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    task = ClassificationTask(column="y", classes=classes, weights=[1] * class_count, **task_fields)
    return ScoredRows(task, np.arange(row_count), targets, outputs.astype(np.float32))


def generate_multilabel_rows(labels, row_count, seed=0, **task_fields):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(row_count, len(labels))) - 2 * np.log(np.arange(len(labels)) + 2)
    outputs = 1 / (1 + np.exp(-logits))
    targets = (rng.random(outputs.shape) < outputs).astype(np.int8)
    thresholds = np.linspace(0.45, 0.25, len(labels)).tolist()
    task = MultilabelTask(column="y", classes=labels, thresholds=thresholds, **task_fields)
    return ScoredRows(task, np.arange(row_count), targets, outputs.astype(np.float32))


def generate_regression_rows(row_count, seed=0, transform=None, **task_fields):
    rng, transform = np.random.default_rng(seed), transform or TargetTransform(width=100, std=0.01)
    outputs = rng.normal([0, -1], [1, 0.3], (row_count, 2)).astype(np.float32)
    targets = transform.invert(rng.normal(outputs[:, 0], np.exp(outputs[:, 1])))
    task = RegressionTask(column="y", transform=transform, interval_factors=[1.645], **task_fields)
    return ScoredRows(task, np.arange(row_count), targets, outputs)


def build_report_data(rows, cells_by_column=None, model_name="m.bundle"):
    """`cells_by_column` maps a column's name and kind to its cells in every row of the table."""
    row_count = rows.row_indices[-1] + 1
    cells_by_column = cells_by_column or {("x", "number"): range(row_count)}
    columns = [ColumnSpec(name=name, kind=kind) for name, kind in cells_by_column]
    names = [column.name for column in columns]
    table = [
        dict(zip(names, row, strict=True)) for row in zip(*cells_by_column.values(), strict=True)
    ]
    metrics = {"part": "unseen", "errors": 0, **rows.compute_metrics()}
    return ReportData(model_name, metrics, rows, TableReader(table), columns, ["?"] * row_count)
