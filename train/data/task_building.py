"""Building the prediction task of a label column, and fitting it to the training rows."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import MmedgeError, UsageError, format_value
from mmedge.runtime.tables.list_cells import is_list_cell, split_list_cell
from mmedge.runtime.tables.number_parsing import DecimalMark
from mmedge.runtime.tables.value_parsing import is_missing
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.multilabel import MAX_LABELS, MultilabelTask
from mmedge.runtime.tasks.names import METRICS_BY_TASK, TASK_BY_METRIC
from mmedge.runtime.tasks.protocol import MAX_RARE_CLASS_ROWS, PredictionTask
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.runtime.tasks.target_transform import TargetTransform
from mmedge.train.data.class_inference import infer_classes
from mmedge.train.data.column_fitting import fit_number_column
from mmedge.train.data.task_inference import TaskDecision, infer_task

log = logging.getLogger(__name__)

MAX_CLASSES = 10_000


@dataclass(frozen=True)
class TaskOptions:
    """`--task` and `--metric`, which are None if they are not given."""

    name: str | None = None
    metric: str | None = None
    supported_tasks: tuple[str, ...] = tuple(METRICS_BY_TASK)  # Those of the method.

    def __post_init__(self) -> None:
        if self.metric is not None and self.metric not in TASK_BY_METRIC:
            raise UsageError(f"--metric is {self.metric!r}. Expected {', '.join(TASK_BY_METRIC)}.")
        if self.name is not None:
            self.check_task(self.name, f"--task is {self.name}")

    def check_task(self, name: str, context: str) -> None:
        """`context` is a clause that says where `name` comes from."""
        if name not in self.supported_tasks:
            raise UsageError(
                f"{context}, and this --model needs --task {' or '.join(self.supported_tasks)}."
            )
        if self.metric and self.metric not in METRICS_BY_TASK[name]:
            raise UsageError(
                f"{context}, and --metric {self.metric} is for {TASK_BY_METRIC[self.metric]}. Pass "
                f"--task {TASK_BY_METRIC[self.metric]}, or one of the metrics "
                f"{', '.join(METRICS_BY_TASK[name])}."
            )


def build_task(
    column: str, cells: Sequence[Any], options: TaskOptions, decimal: DecimalMark | None = None
) -> PredictionTask:
    """Return the task before `fit_task`, and without its decision rule."""
    if all(map(is_missing, cells)):
        raise MmedgeError(f"The label {column!r} has no value. Choose another --label.")
    if options.name:
        decision = TaskDecision(options.name, "as specified")
    else:
        decision = infer_task(column, cells)
        context = f"The label {column!r} is read as {decision.name} ({decision.reason})"
        options.check_task(decision.name, context)
    fields: Any = {"column": column, "metric": options.metric or METRICS_BY_TASK[decision.name][0]}
    hint = f" Pass --task {decision.alternative} to change it." if decision.alternative else ""
    log.info(f"Task: {decision.name} ({decision.reason}).{hint} Metric: {fields['metric']}.")
    match decision.name:
        case "regression":
            return RegressionTask(**fields, number_column=fit_number_column(column, cells, decimal))
        case "multilabel":
            return _build_multilabel_task(cells, fields)
    return _build_classification_task(cells, fields)


def _build_classification_task(cells: Sequence[Any], fields: Any) -> ClassificationTask:
    class_fields, column = infer_classes(cells), fields["column"]
    classes = class_fields["classes"]
    if len(classes) < 2:
        raise MmedgeError(
            f"The label {column!r} has only one class, {format_value(classes[0])}. "
            "A classifier needs at least two."
        )
    if len(classes) > min(MAX_CLASSES, max(10, len(cells) / 2)):
        raise MmedgeError(
            f"The label {column!r} has {len(classes):,} different values in {len(cells):,} rows. "
            f"Expected classes that repeat, and at most {MAX_CLASSES:,}. For numbers, pass "
            "--task regression. For labels joined by commas, pass --task multilabel."
        )
    return ClassificationTask(**fields, **class_fields, weights=[1.0] * len(classes))


def _build_multilabel_task(cells: Sequence[Any], fields: Any) -> MultilabelTask:
    present_cells, column = [cell for cell in cells if not is_missing(cell)], fields["column"]
    separator = _infer_separator(present_cells)
    label_lists = [split_list_cell(cell, separator) for cell in present_cells]
    class_fields = infer_classes([label for labels in label_lists for label in labels])
    classes = class_fields["classes"]
    if not 0 < len(classes) <= MAX_LABELS:
        raise MmedgeError(
            f"The label {column!r} has {len(classes):,} different labels in its lists. "
            f"Expected 1 to {MAX_LABELS:,}."
        )
    if len(lengths := set(map(len, label_lists))) == 1 and lengths.pop() > len(classes):
        raise MmedgeError(
            f"The label {column!r} has vectors, such as {format_value(label_lists[0])}. "
            "Expected lists of each row's labels."
        )
    thresholds = [0.5] * len(classes)
    return MultilabelTask(**fields, **class_fields, separator=separator, thresholds=thresholds)


def _infer_separator(cells: Sequence[Any]) -> str:
    """The one that the text uses, with its space. For lists, one that no label contains."""
    if any(map(is_list_cell, cells)):
        characters = set("".join(map(str, (x for c in cells for x in split_list_cell(c, "|")))))
        return next((mark for mark in "|;," if mark not in characters), "|")
    texts = [cell for cell in cells if isinstance(cell, str)]
    counts = Counter({mark: sum(mark in text for text in texts) for mark in "|;,"})
    # Labels that are joined by another mark may contain commas.
    mark = max(
        "|;" if 10 * max(counts["|"], counts[";"]) >= counts[","] else ",", key=counts.__getitem__
    )
    has_space = 2 * sum(f"{mark} " in text for text in texts) > counts[mark]
    return f"{mark} " if has_space else mark


def fit_task(task: PredictionTask, training_targets: Array) -> PredictionTask:
    """Set what depends on the training rows, and name the classes that have too few of them."""
    targets = training_targets[task.get_labeled_mask(training_targets)]
    if isinstance(task, RegressionTask):
        if len(np.unique(targets)) < 2:
            raise MmedgeError(
                f"The label {task.column!r} has the same value in every training row. "
                "Regression needs at least two."
            )
        return task.model_copy(update={"transform": TargetTransform.fit(targets)})
    if isinstance(task, MultilabelTask):
        _report_classes(task.classes, targets.sum(axis=0))
        return task
    assert isinstance(task, ClassificationTask)
    counts = np.bincount(targets, minlength=len(task.classes))
    if not counts.all():
        raise MmedgeError(
            f"The class {task.classes[counts.argmin()]!r} has no training row. "
            "Move some of its rows to train, or remove them."
        )
    _report_classes(task.classes, counts)
    return task.model_copy(update={"positive_class": int(counts[1] <= counts[0])})


def _report_classes(classes: Sequence[str], training_counts: Array) -> None:
    log.info(f"Classes: {format_value(classes, 200)}.")
    rare_indices = np.flatnonzero(training_counts <= MAX_RARE_CLASS_ROWS).tolist()
    if rare_indices:
        names = [f"{format_value(classes[i])} ({training_counts[i]})" for i in rare_indices[:20]]
        remainder = f", and {len(rare_indices) - 20:,} more" if len(rare_indices) > 20 else ""
        log.warning(
            f"These classes have at most {MAX_RARE_CLASS_ROWS} training rows, so no decision rule "
            f"favors them: {', '.join(names)}{remainder}. Check that they are not typing errors."
        )
