"""An evaluation as one HTML page."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmedge.runtime.errors import UsageError
from mmedge.runtime.evaluation.html_report.blocks import Section
from mmedge.runtime.evaluation.html_report.calibration import build_calibration_section
from mmedge.runtime.evaluation.html_report.classes import (
    build_class_section,
    build_confusion_section,
)
from mmedge.runtime.evaluation.html_report.formatting import (
    format_count,
    format_name,
    format_text,
)
from mmedge.runtime.evaluation.html_report.mistakes import build_mistake_section
from mmedge.runtime.evaluation.html_report.precision_recall import build_precision_recall_section
from mmedge.runtime.evaluation.html_report.regression import (
    build_coverage_section,
    build_residual_section,
)
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.evaluation.html_report.score import build_score_section
from mmedge.runtime.evaluation.html_report.slices import build_slice_section
from mmedge.runtime.evaluation.results import ScoredRows
from mmedge.runtime.html.rendering import render_page
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.runtime.tables.table_reader import TableReader

if TYPE_CHECKING:
    from mmedge.runtime.model import Model

# In page order. A builder returns None if its section does not apply to the task or to the rows.
SECTION_BUILDERS: tuple[Callable[[ReportData], Section | None], ...] = (
    build_score_section,
    build_confusion_section,
    build_precision_recall_section,
    build_class_section,
    build_calibration_section,
    build_residual_section,
    build_coverage_section,
    build_slice_section,
    build_mistake_section,
)
_ROW_DESCRIPTIONS = {  # By the value of --part.
    "unseen": "that the model was not trained or tuned on",
    "train": "that the model was trained on",
    "val": "that the model was tuned on",
    "test": "in the test split",
    "all": "(including any that the model was trained on)",
}
_MAX_RULE_LENGTH = 200


def render_evaluation(
    model: "Model",
    table: TableReader,
    label_cells: Sequence[Any],
    rows: ScoredRows | None,
    metrics: dict[str, Any],
) -> str:
    if rows is None or not len(rows.targets):
        raise UsageError(
            "--html reports on predictions, and no selected row has a label. Leave it out."
        )
    recipes = (branch.recipe for branch in model.spec.branches)
    level_ranges = {r.column: r.deep_range for r in recipes if isinstance(r, ImageRecipe)}
    name, columns = model.directory.absolute().name, model.spec.columns
    return render_html(ReportData(name, metrics, rows, table, columns, label_cells, level_ranges))


def render_html(data: ReportData) -> str:
    return render_page(
        Path(__file__).with_name("report.html"),
        model_name=format_name(data.model_name),
        description=_describe_evaluation(data),
        sections=[section for build in SECTION_BUILDERS if (section := build(data))],
    )


def _describe_evaluation(data: ReportData) -> str:
    task, metrics = data.rows.task, data.metrics
    table_name = (
        format_name(Path(data.table.display_name).name) if data.table.is_file else "a table"
    )
    target = f", predicting “{format_name(task.column)}”" if task.column else ", zero-shot"
    return (
        f"{task.describe_target().capitalize()}{target}. Scored on "
        f"{format_count(metrics['rows'], 'row')} of {table_name} "
        f"{_ROW_DESCRIPTIONS[metrics['part']]}. "
        f"The prediction is {format_text(metrics['decision_rule'], _MAX_RULE_LENGTH)}."
    )
