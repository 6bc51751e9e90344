"""Predicted against actual values, the residuals, and the coverage of the prediction intervals."""

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.evaluation.html_report.blocks import Section, Table
from mmedge.runtime.evaluation.html_report.formatting import format_count, format_number
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.evaluation.score_interval import compute_wilson_interval
from mmedge.runtime.html.plots import Axis, Plot, Point, Series, build_linear_axis, build_log_axis
from mmedge.runtime.tasks.conformal import COVERAGE
from mmedge.runtime.tasks.regression import RegressionTask

_MAX_SCATTER_POINTS, _MAX_HISTOGRAM_BINS = 2000, 50
_MAX_COVERAGE_BINS, _MIN_COVERAGE_BIN_ROWS = 10, 30
_AXIS_QUANTILES = 0.005, 0.995  # A few outliers would squeeze the other rows into a corner.
_MIN_LOG_RATIO = 10  # Of the upper quantile to the median, for a logarithmic axis.


def build_residual_section(data: ReportData) -> Section | None:
    if not isinstance(task := data.rows.task, RegressionTask):
        return None
    targets, predictions = data.rows.targets, task.predict_labels(data.rows.outputs)
    residuals = targets - predictions
    median_error, large_error = np.quantile(np.abs(residuals), [0.5, 0.9]).tolist()
    summary = (
        f"Half of the predictions are within {format_number(median_error)} of the actual value, "
        f"and 90% within {format_number(large_error)}. The mean residual, actual minus predicted, "
        f"is {format_number(residuals.mean(), large_error)}."
    )
    plots = [_build_scatter_plot(targets, predictions), _build_histogram(residuals)]
    return Section("Predictions and residuals", summary, plots)


def _build_value_axis(title: str, values: Array) -> Axis:
    low, high = _find_axis_limits(values)
    if low > 0 and high > _MIN_LOG_RATIO * np.median(values):
        return build_log_axis(title, [low, high])
    return build_linear_axis(title, [low, high])


def _find_axis_limits(values: Array) -> list[float]:
    return [float(x) for x in np.quantile(values, _AXIS_QUANTILES, method="nearest")]


def _build_scatter_plot(targets: Array, predictions: Array) -> Plot:
    values = np.concatenate([targets, predictions])
    x_axis, y_axis = (_build_value_axis(title, values) for title in ("actual", "predicted"))
    limits = x_axis.ticks[0], x_axis.ticks[-1]
    is_within_axes = (values == values.clip(*limits)).reshape(2, -1).all(axis=0)
    sample = np.random.default_rng(0).permutation(np.flatnonzero(is_within_axes))
    sample = sample[:_MAX_SCATTER_POINTS]
    legend = format_count(len(sample), "row")
    legend += f", sampled from {len(targets):,}" if len(sample) < is_within_axes.sum() else ""
    legend += _describe_outliers(is_within_axes)
    points = [*map(Point, targets[sample].tolist(), predictions[sample].tolist())]
    series = [
        Series(legend, points, 0, "scatter"),
        Series("a perfect prediction", [Point(x, x) for x in limits], 1, "dashed"),
    ]
    return Plot(x_axis, y_axis, series, "Predicted against actual")


def _build_histogram(residuals: Array) -> Plot:
    x_axis = build_linear_axis("actual minus predicted", [0, *_find_axis_limits(residuals)])
    limits = x_axis.ticks[0], x_axis.ticks[-1]
    bin_count = min(max(int(len(residuals) ** 0.5), 10), _MAX_HISTOGRAM_BINS)
    counts, edges = np.histogram(residuals, bin_count, limits)
    outline = [*map(Point, edges.repeat(2).tolist(), [0, *counts.repeat(2).tolist(), 0])]
    y_axis = build_linear_axis("rows", [0, max(int(counts.max()), 5)])
    legend = format_count(int(counts.sum()), "row")
    series = [
        Series(
            legend + _describe_outliers(residuals == residuals.clip(*limits)), outline, 0, "area"
        ),
        Series("no error", [Point(0, 0), Point(0, y_axis.ticks[-1])], 1, "dashed"),
    ]
    return Plot(x_axis, y_axis, series, "Residuals")


def _describe_outliers(is_within_axes: Array) -> str:
    count = np.count_nonzero(~is_within_axes)
    return f"; {count:,} off the plot" if count else ""


def build_coverage_section(data: ReportData) -> Section | None:
    if not isinstance(task := data.rows.task, RegressionTask):
        return None
    targets, (predictions, lower, upper) = (
        data.rows.targets,
        task.predict_intervals(data.rows.outputs),
    )
    is_covered, widths = (lower <= targets) & (targets <= upper), upper - lower
    bin_count = min(max(len(targets) // _MIN_COVERAGE_BIN_ROWS, 1), _MAX_COVERAGE_BINS)
    points, table_rows, scale = [], [], data.metrics["interval_width"]
    for rows in np.array_split(predictions.argsort(kind="stable"), bin_count):
        coverage, center = float(is_covered[rows].mean()), float(np.median(predictions[rows]))
        interval = compute_wilson_interval(coverage, len(rows))
        tooltip = f"{coverage:.1%} of {format_count(len(rows), 'row')}"
        points.append(Point(center, coverage, tooltip, interval))
        numbers = center, (targets[rows] - predictions[rows]).mean(), widths[rows].mean()
        table_rows.append([*(format_number(x, scale) for x in numbers), f"{coverage:.1%}"])
    x_axis = _build_value_axis("prediction", np.array([point.x for point in points]))
    lowest = min(point.interval[0] for point in points if point.interval)
    y_axis = build_linear_axis("share of rows in their interval", [min(lowest, 0.76), 1])
    nominal = [Point(x, COVERAGE) for x in (x_axis.ticks[0], x_axis.ticks[-1])]
    series = [
        Series("coverage, with 95% intervals", points),
        Series(f"the target of {COVERAGE:.0%}", nominal, 1, "dashed"),
    ]
    summary = (
        f"{data.metrics['interval_coverage']:.1%} of the actual values lie in their "
        f"{COVERAGE:.0%} prediction interval, whose mean width is {format_number(scale)}. "
        "Below, the rows are sorted by prediction into bins of equal size."
    )
    header = "median prediction", "mean residual", "mean width", "coverage"
    blocks = Plot(x_axis, y_axis, series), Table("", header, table_rows)
    return Section("Prediction intervals", summary, blocks)
