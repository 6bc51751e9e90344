"""Precision against recall, with the decision rule's operating point marked."""

from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.evaluation.html_report.blocks import Section
from mmedge.runtime.evaluation.html_report.classes import rank_classes
from mmedge.runtime.evaluation.html_report.formatting import format_count, format_name
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.html.plots import Plot, Point, Series, build_linear_axis
from mmedge.runtime.tasks.classification import ClassificationTask

_TITLE = "Precision and recall"
_MAX_CURVES, _MAX_CLASS_MARKERS = 5, 1000
_QUANTILES = np.linspace(0, 1, 121)
_RECALL_AXIS = build_linear_axis("recall", [0, 1])
_PRECISION_AXIS = build_linear_axis("precision", [0, 1])


def compute_precision_recall(scores: Array, is_positive: Array, thresholds: Array) -> Array:
    """Return [3, points]: each threshold that a score reaches, its precision and its recall."""
    predicted_counts, true_positives = (
        len(values) - np.searchsorted(np.sort(values), thresholds)
        for values in (scores, scores[is_positive])
    )
    precisions = true_positives / np.maximum(predicted_counts, 1)
    curve = np.array([thresholds, precisions, true_positives / is_positive.sum()])
    return curve[:, predicted_counts > 0]


def build_precision_recall_section(data: ReportData) -> Section | None:
    task, summaries = data.rows.task, list(data.class_metrics.values())
    if isinstance(task, ClassificationTask) and len(summaries) == 2:
        return _build_binary_section(data, task)
    if not (indices := [i for i in rank_classes(data) if summaries[i]["rows"]]):
        return None
    singular, plural = data.class_noun
    title = f"Each {singular} against the rest"
    if len(indices) > _MAX_CURVES:
        title = f"The {_MAX_CURVES} {plural} with the most missed rows"
    series = [
        item
        for color, index in enumerate(indices[:_MAX_CURVES])
        for item in _build_curve(data, index, color, summaries[index].get("threshold"))
    ]
    if task.name == "multilabel":
        summary = "A ring marks each label's threshold."
    else:
        summary = "A ring marks the model's decisions, which compare classes and use no threshold."
    curves = Plot(_RECALL_AXIS, _PRECISION_AXIS, series, title)
    return Section(_TITLE, summary, [curves, _build_class_plot(data, indices)])


def _build_binary_section(data: ReportData, task: ClassificationTask) -> Section | None:
    index = task.positive_class
    name, metrics = format_name(task.classes[index]), data.class_metrics[task.classes[index]]
    if not metrics["rows"]:
        return None
    threshold = 1 - task.weights[index] / sum(task.weights)
    thresholds, precisions, recalls = compute_precision_recall(
        data.rows.outputs[:, index],
        data.get_positive_mask(index),
        np.union1d(_QUANTILES, threshold),
    ).tolist()
    by_threshold = [
        Series("precision", [*map(Point, thresholds, precisions)], 2),
        Series("recall", [*map(Point, thresholds, recalls)], 3),
        Series(
            f"threshold {threshold:.3g}",
            [Point(threshold, y) for y in (0, 1)],
            "reference",
            "dashed",
        ),
    ]
    prevalence = [Point(x, metrics["rows"] / data.metrics["rows"]) for x in (0, 1)]
    curve = [
        *_build_curve(data, index, 0, threshold),
        Series("a constant guess", prevalence, "reference", "dashed"),
    ]
    threshold_axis = build_linear_axis("threshold", [0, 1])
    score_axis = build_linear_axis("precision and recall", [0, 1])
    summary = f"At the threshold of {threshold:.3g}, "
    if metrics["precision"] is None:
        summary += f"the model never predicts “{name}”."
    else:
        summary += (
            f"marked by the ring, the model finds {metrics['recall']:.1%} of the rows of class "
            f"“{name}”, and {metrics['precision']:.1%} of its predictions of that class are right."
        )
    plots = [
        Plot(_RECALL_AXIS, _PRECISION_AXIS, curve, "Precision against recall"),
        Plot(threshold_axis, score_axis, by_threshold, "Both, by threshold"),
    ]
    return Section(_TITLE, summary, plots)


def _build_curve(data: ReportData, index: int, color: int, threshold: float | None) -> list[Series]:
    """The curve of one class at a bounded number of thresholds, and its operating point."""
    name, metrics = list(data.class_metrics.items())[index]
    scores, is_positive = data.rows.outputs[:, index].astype(float), data.get_positive_mask(index)
    thresholds = np.quantile(scores[is_positive], _QUANTILES, method="lower")
    # Just above each, so that no line cuts across the drop in precision between two positive rows.
    thresholds = np.union1d(thresholds, np.nextafter(thresholds, np.inf))
    thresholds = np.union1d(thresholds, [] if threshold is None else threshold)
    _, precisions, recalls = compute_precision_recall(scores, is_positive, thresholds).tolist()
    points = [*map(Point, recalls, precisions), Point(0, precisions[-1])]
    series = [Series(format_name(name), points, color)]
    if metrics["precision"] is not None:
        tooltip = _describe_class(name, metrics)
        tooltip += "" if threshold is None else f", threshold {threshold:.3g}"
        marker = Point(metrics["recall"], metrics["precision"], tooltip, is_marked=True)
        series.append(Series("", [marker], color))
    return series


def _build_class_plot(data: ReportData, indices: list[int]) -> Plot:
    items = list(data.class_metrics.items())
    shown = [items[index] for index in indices[:_MAX_CLASS_MARKERS]]
    points = [
        Point(m["recall"], m["precision"] or 0, _describe_class(name, m)) for name, m in shown
    ]
    legend = f"one {data.class_noun[0]}; at precision 0 if it is never predicted"
    title = f"{format_count(len(points), *data.class_noun)}, as the model decides"
    return Plot(_RECALL_AXIS, _PRECISION_AXIS, [Series(legend, points, 0, "markers")], title)


def _describe_class(name: str, metrics: dict[str, Any]) -> str:
    precision = metrics["precision"]
    return (
        f"{format_name(name)}: {format_count(metrics['rows'], 'row')}, "
        f"recall {metrics['recall']:.4f}, "
        + ("never predicted" if precision is None else f"precision {precision:.4f}")
    )
