"""Formatting evaluation metrics as text tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmedge.runtime.evaluation.linear_probes import SEED_COUNT, SHOT_COUNTS
from mmedge.runtime.system.console import escape_control_characters, format_table
from mmedge.runtime.tasks.names import METRICS_BY_TASK

type MetricValues = Mapping[str, Any]

_EXTRA_METRICS = {
    "classification": ("top5", "calibration_error"),
    "regression": ("interval_coverage", "interval_width"),
    "multilabel": ("average_precision",),
}
_CLASS_METRICS = "rows", "recall", "precision", "f1", "auroc", "average_precision"
_MAX_CONFUSION_MATRIX_CLASSES = 10


def list_metric_names(task_name: str) -> tuple[str, ...]:
    return *METRICS_BY_TASK[task_name], *_EXTRA_METRICS[task_name]


def format_metrics(metrics: MetricValues) -> str:
    formatters = (
        _format_task_tables,
        _format_language_tables,
        _format_embedding_tables,
        _format_repeats,
    )
    return "\n\n".join(table for format_tables in formatters for table in format_tables(metrics))


def _format_value(value: object) -> str:
    if isinstance(value, float):  # An error is in the units of the target, which may be tiny.
        return f"{value:.3e}" if 0 < abs(value) < 1e-3 else f"{value:,.4f}"
    return "-" if value is None else str(value)


def _format_table(title: str, rows: Mapping[str, MetricValues], metric_names: Sequence[str]) -> str:
    cells = (
        [row_name, *(_format_value(metrics.get(name)) for name in metric_names)]
        for row_name, metrics in rows.items()
    )
    return format_table([title, *(name.replace("_", " ") for name in metric_names)], cells)


def _format_repeats(metrics: MetricValues) -> Iterator[str]:
    if row_count := metrics.get("repeated_row_count"):
        yield f"{row_count:,} of the scored rows repeat the inputs of a row of the training table."


def _format_task_tables(metrics: MetricValues) -> Iterator[str]:
    if task := metrics.get("task"):
        yield escape_control_characters(
            f"The model's metric, {metrics['metric']}, is {_format_value(metrics['score'])}. "
            f"The prediction is {metrics['decision_rule']}."
        )
        names = "rows", *list_metric_names(task)
        header = [name.replace("_", " ") for name in names]
        yield format_table(header, [[_format_value(metrics[name]) for name in names]])
    if labels := metrics.get("labels"):
        yield _format_table("label", labels, (*_CLASS_METRICS, "threshold"))
    if classes := metrics.get("classes"):
        yield _format_table("class", classes, _CLASS_METRICS)
        if len(classes) <= _MAX_CONFUSION_MATRIX_CLASSES:
            rows = ([name, *row] for name, row in zip(classes, metrics["confusion"], strict=True))
            yield format_table(("actual \\ predicted", *classes), rows)


def _format_language_tables(metrics: MetricValues) -> Iterator[str]:
    if "languages" in metrics:
        views = metrics.get("views", {})
        if metrics["task"] == "classification":
            view_keys = ["micro", "macro", "micro_top5", "macro_top5"]
            language_keys = ["accuracy", "top5"]
        else:
            view_keys = language_keys = ["score"]
        yield _format_table("view", {"all views": metrics, **views}, ("rows", *view_keys))
        rows = {}
        for language, language_metrics in metrics["languages"].items():
            rows[language] = language_metrics | {
                name: view["languages"].get(language, {}).get(language_keys[0])
                for name, view in views.items()
            }
        yield _format_table("language", rows, ("rows", *language_keys, *views))


def _format_embedding_tables(metrics: MetricValues) -> Iterator[str]:
    if "retrieval" in metrics:
        yield _format_table("retrieval", metrics["retrieval"], ("rows", "r1", "r5", "r10"))
    if metrics.get("zero_shot"):
        yield _format_table("zero-shot from", metrics["zero_shot"], ("rows", "accuracy", "top5"))
    if metrics.get("linear_probe"):
        rows = []
        for name, linear_probe in metrics["linear_probe"].items():
            probes = *metrics["few_shot"][name].values(), linear_probe
            rows.append([name, *(f"{probe['mean']:.3f} ± {probe['std']:.3f}" for probe in probes)])
        shot_names = (f"{shot_count}-shot" for shot_count in SHOT_COUNTS)
        yield format_table((f"probes, {SEED_COUNT} seeds", *shot_names, "linear"), rows)
