"""The values of each category column on which the model is worst."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.evaluation.html_report.blocks import Bar, BarChart, Section
from mmedge.runtime.evaluation.html_report.formatting import format_name, format_number
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.evaluation.results import ScoredRows
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tasks.classification_metrics import map_row_chunks

_MAX_COLUMNS, _MAX_SLICES_PER_COLUMN, _MIN_SLICE_ROWS = 12, 5, 10
_LOSS_TITLES = {
    "classification": "error rate",
    "multilabel": "wrong labels per row",
    "regression": "mean absolute error",
}


@dataclass(slots=True)
class Slice:
    name: str  # The first spelling of its value.
    row_count: int = 0
    loss_sum: float = 0.0
    squared_loss_sum: float = 0.0

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / self.row_count

    def compute_standard_error(self, min_variance: float) -> float:
        """Without `min_variance`, a few rows with equal losses would have no uncertainty."""
        variance = max(self.squared_loss_sum / self.row_count - self.mean_loss**2, min_variance)
        return math.sqrt(variance / self.row_count)


def compute_row_losses(rows: ScoredRows) -> Array:
    task = rows.task
    if task.name == "regression":
        errors: Array = np.abs(task.predict_labels(rows.outputs) - rows.targets)
        return errors
    if task.name == "classification":
        return np.not_equal(task.predict_labels(rows.outputs), rows.targets).astype(float)

    def count_wrong_labels(outputs: Array, targets: Array) -> Array:
        known, unknown = np.hsplit(targets, [task.output_width])
        counts: Array = (task.predict_labels(outputs) != known).sum(axis=1) + unknown.sum(axis=1)
        return counts

    return map_row_chunks(count_wrong_labels, rows.outputs, rows.targets)


def build_slice_section(data: ReportData) -> Section | None:
    """Significant slices come first, by a Bonferroni-corrected lower bound on their loss."""
    columns = [column for column in data.columns if column.kind in ("category", "language")]
    if not columns or not np.ptp(losses := compute_row_losses(data.rows)):
        return None
    slices_by_column = _collect_slices(data, columns, losses)
    if not (slice_count := sum(map(len, slices_by_column.values()))):
        return None
    z_score = NormalDist().inv_cdf(1 - 0.05 / slice_count)
    overall_loss, variance = float(losses.mean()), float(losses.var())

    def compute_significant_gap(item: Slice) -> float:
        return max(
            item.mean_loss - z_score * item.compute_standard_error(variance) - overall_loss, 0
        )

    def get_sort_key(item: Slice) -> tuple[float, float]:
        t_statistic = (item.mean_loss - overall_loss) / item.compute_standard_error(variance)
        return -compute_significant_gap(item), -t_statistic

    def format_loss(loss: float) -> str:
        is_rate = data.rows.task.name == "classification"
        return f"{loss:.1%}" if is_rate else format_number(loss, overall_loss)

    worst_by_column = [
        (name, sorted(worse, key=get_sort_key)[:_MAX_SLICES_PER_COLUMN])
        for name, slices in slices_by_column.items()
        if (worse := [item for item in slices if item.mean_loss > overall_loss])
    ]
    worst_by_column.sort(key=lambda entry: get_sort_key(entry[1][0]))
    if not (shown := worst_by_column[:_MAX_COLUMNS]):
        return None
    max_loss = max(item.mean_loss for _, slices in shown for item in slices)
    loss_title, charts = _LOSS_TITLES[data.rows.task.name], []
    for name, slices in shown:
        bars = [
            Bar(
                format_name(item.name) or "(missing)",
                item.row_count,
                format_loss(item.mean_loss),
                item.mean_loss / max_loss,
                compute_significant_gap(item) > 0,
            )
            for item in slices
        ]
        charts.append(BarChart(format_name(name), loss_title, bars, overall_loss / max_loss))
    summary = (
        "The category values on which the model is worst. The vertical line marks the overall "
        f"{loss_title}, {format_loss(overall_loss)}. The ranking allows for noise, so a small "
        "slice needs a larger gap. An orange bar is significant at 5%; a gray one may be chance."
    )
    if len(shown) < len(worst_by_column):
        summary += f" These are the worst {len(shown)} of {len(columns):,} columns."
    return Section("Worst slices", summary, charts)


def _collect_slices(
    data: ReportData, columns: Sequence[ColumnSpec], losses: Array
) -> dict[str, list[Slice]]:
    """By column name, the slices that are large enough. Only their sums are held in memory."""
    slices_by_column, offset = {column.name: dict[str, Slice]() for column in columns}, 0
    for raw_batch, batch in data.read_rows(columns, data.rows.row_indices):
        batch_losses = losses[offset : offset + batch.row_count].tolist()
        offset += batch.row_count
        for name, slices in slices_by_column.items():
            for index, (key, loss) in enumerate(
                zip(batch.columns[name], batch_losses, strict=True)
            ):
                if (item := slices.get(key)) is None:
                    item = slices[key] = Slice(key and str(raw_batch.columns[name][index]).strip())
                item.row_count += 1
                item.loss_sum += loss
                item.squared_loss_sum += loss * loss
    return {
        name: [item for item in slices.values() if _MIN_SLICE_ROWS <= item.row_count < len(losses)]
        for name, slices in slices_by_column.items()
    }
