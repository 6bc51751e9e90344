"""The rows on which the model is wrong and most confident."""

from collections.abc import Sequence

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.evaluation.html_report.blocks import Section
from mmedge.runtime.evaluation.html_report.formatting import (
    format_count,
    format_name,
    format_number,
)
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.evaluation.html_report.row_cards import Outcome, build_row_cards
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.classification_metrics import map_row_chunks
from mmedge.runtime.tasks.multilabel import MultilabelTask
from mmedge.runtime.tasks.regression import RegressionTask

_MAX_MISTAKES, _MAX_LISTED_LABELS = 12, 5

# A summary, and by position among the scored rows, the outcome of each mistake that is shown.
type Mistakes = tuple[str, dict[int, Outcome]]


def build_mistake_section(data: ReportData) -> Section | None:
    match task := data.rows.task:
        case ClassificationTask():
            summary, outcomes = _find_classification_mistakes(data, task)
        case MultilabelTask():
            summary, outcomes = _find_multilabel_mistakes(data, task)
        case RegressionTask():
            summary, outcomes = _find_regression_mistakes(data, task)
    if not outcomes:
        return None
    outcomes_by_row = {int(data.rows.row_indices[i]): outcome for i, outcome in outcomes.items()}
    summary += " Check their labels too: a confident mistake may be a mislabeled row."
    return Section("Most confident mistakes", summary, build_row_cards(data, outcomes_by_row))


def _select_mistakes(is_wrong: Array, confidences: Array, tie_breakers: Array) -> list[int]:
    positions = np.flatnonzero(is_wrong)
    order = np.lexsort((-tie_breakers[positions], -confidences[positions]))
    return [int(position) for position in positions[order[:_MAX_MISTAKES]]]


def _find_classification_mistakes(data: ReportData, task: ClassificationTask) -> Mistakes:
    outputs, targets = data.rows.outputs, data.rows.targets
    predictions, positions = task.predict_labels(outputs), np.arange(len(targets))
    is_wrong, is_known = predictions != targets, targets < task.output_width
    confidences = outputs[positions, predictions]
    target_probabilities = outputs[positions, targets * is_known] * is_known
    outcomes: dict[int, Outcome] = {}
    for i in _select_mistakes(is_wrong, confidences, -target_probabilities):
        if is_known[i]:
            actual = _format_class(task.classes[targets[i]], target_probabilities[i])
        else:
            cell = data.label_cells[data.rows.row_indices[i]]
            actual = f"{format_name(str(cell))} (unknown to the model)"
        predicted = _format_class(task.classes[predictions[i]], confidences[i])
        outcomes[i] = [("predicted", predicted), ("actual", actual)]
    summary = (
        f"The model is wrong on {format_count(int(is_wrong.sum()), 'row')}. "
        "These have the highest probability for the predicted class."
    )
    return summary, outcomes


def _find_multilabel_mistakes(data: ReportData, task: MultilabelTask) -> Mistakes:
    outputs, targets = data.rows.outputs, data.rows.targets[:, : task.output_width]

    def measure_errors(outputs: Array, targets: Array) -> Array:
        """[rows, 2]: the largest error of a wrong label's probability, and the number of those."""
        is_wrong = task.predict_labels(outputs) != targets
        errors = np.abs(outputs - targets) * is_wrong
        return np.column_stack([errors.max(axis=1), is_wrong.sum(axis=1)])

    largest_errors, wrong_counts = map_row_chunks(measure_errors, outputs, targets).T
    outcomes: dict[int, Outcome] = {}
    for i in _select_mistakes(wrong_counts > 0, largest_errors, wrong_counts):
        is_predicted, is_actual = task.predict_labels(outputs[i]), targets[i] > 0
        masks = {
            "spurious": is_predicted & ~is_actual,
            "missed": is_actual & ~is_predicted,
            "correct": is_actual & is_predicted,
        }
        order = np.argsort(-np.abs(outputs[i] - targets[i]), kind="stable")
        outcomes[i] = [
            (name, _format_labels(task.classes, outputs[i], order[mask[order]]))
            for name, mask in masks.items()
            if mask.any()
        ]
    summary = (
        f"The model gets at least one label wrong on "
        f"{format_count(int(np.count_nonzero(wrong_counts)), 'row')}. "
        "These have the probability that is furthest from the truth."
    )
    return summary, outcomes


def _find_regression_mistakes(data: ReportData, task: RegressionTask) -> Mistakes:
    targets = data.rows.targets
    predictions, lower, upper = task.predict_intervals(data.rows.outputs)
    errors, is_wrong = np.abs(predictions - targets), (targets < lower) | (targets > upper)
    relative_errors = np.arctan2(errors, upper - lower)  # Ordered as the ratio, for any width.
    outcomes: dict[int, Outcome] = {}
    for i in _select_mistakes(is_wrong, relative_errors, errors):
        scale = min(errors[i], upper[i] - lower[i]) or errors[i]
        actual, predicted, *limits = (
            format_number(values[i], scale) for values in (targets, predictions, lower, upper)
        )
        outcomes[i] = [
            ("predicted", predicted),
            ("interval", " to ".join(limits)),
            ("actual", actual),
        ]
    summary = (
        f"The actual value is outside the interval on {format_count(int(is_wrong.sum()), 'row')}. "
        "These have the largest error for the width of their interval."
    )
    return summary, outcomes


def _format_class(name: str, probability: float) -> str:
    return f"{format_name(name)} ({probability:.1%})"


def _format_labels(names: Sequence[str], probabilities: Array, indices: Array) -> str:
    labels = [_format_class(names[i], probabilities[i]) for i in indices[:_MAX_LISTED_LABELS]]
    omitted_count = len(indices) - len(labels)
    return ", ".join(labels) + (f" and {omitted_count:,} more" if omitted_count else "")
