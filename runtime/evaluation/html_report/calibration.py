"""The reliability diagram: how often an outcome occurs, by its predicted probability."""

from collections.abc import Iterable

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.evaluation.html_report.blocks import Section, Table
from mmedge.runtime.evaluation.html_report.formatting import format_name
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.evaluation.score_interval import compute_wilson_interval
from mmedge.runtime.html.plots import Plot, Point, Series, build_linear_axis
from mmedge.runtime.tasks.classification import ClassificationTask

_BIN_EDGES = np.linspace(0, 1, 11)
_CHUNK_ROWS = 256


def build_calibration_section(data: ReportData) -> Section | None:
    task, outputs, targets = data.rows.task, data.rows.outputs, data.rows.targets
    chunks: Iterable[tuple[Array, Array]]
    if task.name == "regression":
        return None
    if not isinstance(task, ClassificationTask):
        subject, unit = "The probability of each label in each row", "row-label pairs"
        spans = (slice(i, i + _CHUNK_ROWS) for i in range(0, len(targets), _CHUNK_ROWS))
        chunks = ((outputs[s].ravel(), targets[s, : task.output_width].ravel()) for s in spans)
    elif task.output_width == 2:
        index = task.positive_class
        subject, unit = f"The probability of class “{format_name(task.classes[index])}”", "rows"
        chunks = [(outputs[:, index], targets == index)]
    else:
        subject, unit = "The probability of each row's likeliest class", "rows"
        chunks = [(outputs.max(axis=1), outputs.argmax(axis=1) == targets)]
    sums = np.sum([_sum_by_bin(*chunk) for chunk in chunks], axis=0)
    points, table_rows = [], []
    for index in np.flatnonzero(sums[0]).tolist():
        count, (probability, frequency) = int(sums[0, index]), sums[1:, index] / sums[0, index]
        tooltip = f"predicted {probability:.1%}, observed {frequency:.1%} of {count:,}"
        interval = compute_wilson_interval(frequency, count)
        points.append(Point(probability, frequency, tooltip, interval))
        bin_name = f"{_BIN_EDGES[index]:.1f} to {_BIN_EDGES[index + 1]:.1f}"
        table_rows.append([bin_name, f"{count:,}", f"{probability:.1%}", f"{frequency:.1%}"])
    series = [
        Series("perfect calibration", [Point(0, 0), Point(1, 1)], "reference", "dashed"),
        Series("the model, with 95% intervals", points, 0, "markers"),
    ]
    x_axis = build_linear_axis("predicted probability", [0, 1])
    y_axis = build_linear_axis("observed frequency", [0, 1])
    return Section(
        "Calibration",
        f"{subject}, against how often that outcome occurs. Below the diagonal, it is too high.",
        [
            Plot(x_axis, y_axis, series),
            Table("", ("probability", unit, "predicted", "observed"), table_rows),
        ],
    )


def _sum_by_bin(probabilities: Array, outcomes: Array) -> Array:
    """[3, bins]: the count, the sum of `probabilities` and the sum of `outcomes`."""
    bins, bin_count = np.searchsorted(_BIN_EDGES[1:-1], probabilities), len(_BIN_EDGES) - 1
    return np.array([np.bincount(bins, x, bin_count) for x in (None, probabilities, outcomes)])
