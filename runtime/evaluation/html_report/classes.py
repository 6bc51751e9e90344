"""The confusion matrix, and the metrics of each class or label."""

from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.evaluation.html_report.blocks import Block, ConfusionMatrix, Section, Table
from mmedge.runtime.evaluation.html_report.formatting import (
    format_count,
    format_name,
    format_number,
)
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.tasks.classification_metrics import map_row_chunks
from mmedge.runtime.tasks.multilabel import MultilabelTask

_MAX_MATRIX_CLASSES, _MAX_PAIRS = 16, 8
_MAX_COLUMN_NAME_LENGTH, _MAX_LISTED_NAME_LENGTH = 20, 160
_MAX_VISIBLE_CLASSES, _MAX_LISTED_CLASSES = 12, 2000
_CLASS_METRIC_TITLES = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "auroc": "AUROC",
    "average_precision": "average precision",
    "threshold": "threshold",
}


def build_confusion_section(data: ReportData) -> Section | None:
    if isinstance(data.rows.task, MultilabelTask):
        return _build_label_confusion_section(data, data.rows.task)
    if "confusion" not in data.metrics:
        return None
    confusion = np.array(data.metrics["confusion"])
    names, pairs = [*map(format_name, data.class_metrics)], _rank_confused_pairs(confusion)
    summary = "Each row is an actual class, and is shaded by the share of each prediction."
    if unknown_count := data.metrics["unknown_class_rows"]:
        summary += (
            f" It omits {format_count(unknown_count, 'row')} of classes that the model lacks."
        )
    blocks: list[Block] = [_build_matrix(list(data.class_metrics), confusion, pairs)]
    if len(names) > 2 and len(pairs):
        rows = [
            [
                names[i],
                names[j],
                f"{confusion[i, j]:,}",
                f"{confusion[i, j] / confusion[i].sum():.1%}",
            ]
            for i, j in pairs[:_MAX_PAIRS].tolist()
        ]
        header = "actual", "predicted", "rows", "of the class"
        blocks.append(Table("The most frequent confusions", header, rows, 2, is_wide=True))
    return Section("Confusion matrix", summary, blocks)


def _build_matrix(classes: list[str], confusion: Array, pairs: Array) -> ConfusionMatrix:
    title, indices, counts, extra_columns = "", list(range(len(classes))), confusion, []
    if len(classes) > _MAX_MATRIX_CLASSES:
        # The two classes of a pair are adjacent, unless one is in an earlier pair.
        candidates = [*pairs.ravel().tolist(), *np.argsort(-confusion.sum(axis=1)).tolist()]
        indices = list(dict.fromkeys(candidates))[:_MAX_MATRIX_CLASSES]
        counts = confusion[np.ix_(indices, indices)]
        counts = np.column_stack([counts, confusion[indices].sum(axis=1) - counts.sum(axis=1)])
        title = f"The {len(indices)} most confused of {len(classes):,} classes"
        extra_columns = ["(any other class)"]
    names = [classes[i] for i in indices]
    return _format_matrix(title, names, extra_columns, counts, counts.sum(axis=1))


def _build_label_confusion_section(data: ReportData, task: MultilabelTask) -> Section:
    indices = rank_classes(data)[:_MAX_MATRIX_CLASSES]
    is_actual = data.rows.targets[:, indices] > 0
    is_predicted = map_row_chunks(lambda x: task.predict_labels(x)[:, indices], data.rows.outputs)
    is_missed, is_spurious = is_actual & ~is_predicted, is_predicted & ~is_actual
    counts = np.array([[*is_spurious[mask].sum(axis=0), mask.sum()] for mask in is_missed.T])
    np.fill_diagonal(counts, (is_actual & is_predicted).sum(axis=0))
    title = ""
    if len(indices) < task.output_width:
        title = f"The {len(indices)} of {task.output_width:,} labels with the most missed rows"
    summary = (
        "The diagonal counts the rows in which a label was found. Another cell counts those in "
        "which it was missed, and the column's label was wrongly predicted."
    )
    names = [task.classes[i] for i in indices]
    matrix = _format_matrix(title, names, ["(missed in total)"], counts, is_actual.sum(axis=0))
    return Section("Confusion matrix", summary, [matrix])


def _format_matrix(
    title: str, names: list[str], extra_columns: list[str], counts: Array, row_totals: Array
) -> ConfusionMatrix:
    column_names = [format_name(name, _MAX_COLUMN_NAME_LENGTH) for name in names] + extra_columns
    row_names = [*map(format_name, names)]
    return ConfusionMatrix(title, row_names, column_names, counts.tolist(), row_totals.tolist())


def _rank_confused_pairs(confusion: Array) -> Array:
    """[pairs, 2]: the actual and the predicted class of each off-diagonal count, largest first."""
    pairs = np.argwhere(confusion)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    ranked_pairs: Array = pairs[np.argsort(-confusion[pairs[:, 0], pairs[:, 1]], kind="stable")]
    return ranked_pairs


def rank_classes(data: ReportData) -> list[int]:
    """Class indices by descending number of missed rows, which a rare class cannot dominate."""
    summaries = list(data.class_metrics.values())

    def get_sort_key(index: int) -> tuple[int, int]:
        row_count, recall = summaries[index]["rows"], summaries[index]["recall"] or 0
        return -round(row_count * (1 - recall)), -row_count

    return sorted(range(len(summaries)), key=get_sort_key)


def build_class_section(data: ReportData) -> Section | None:
    if not (items := list(data.class_metrics.items())):
        return None
    singular, plural = data.class_noun
    keys = [key for key in _CLASS_METRIC_TITLES if key in items[0][1]]

    def format_row(name: str, summary: dict[str, Any]) -> list[str]:
        scores = (format_number(summary[key], scale=1) for key in keys)
        return [format_name(name, _MAX_LISTED_NAME_LENGTH), f"{summary['rows']:,}", *scores]

    header = singular, "rows", *(_CLASS_METRIC_TITLES[key] for key in keys)
    rows = [format_row(*items[i]) for i in rank_classes(data)[:_MAX_LISTED_CLASSES]]
    blocks = [Table("", header, rows[:_MAX_VISIBLE_CLASSES], is_wide=True)]
    if other_rows := rows[_MAX_VISIBLE_CLASSES:]:
        title = f"The next {format_count(len(other_rows), singular, plural)}"
        blocks.append(Table(title, header, other_rows, is_wide=True, is_collapsed=True))
    return Section(
        plural.capitalize(), f"The {singular} with the most missed rows is first.", blocks
    )
