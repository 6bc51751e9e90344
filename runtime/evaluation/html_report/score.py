"""The score with its interval, beside a constant guess, and the other metrics."""

from mmedge.runtime.evaluation.constant_baseline import compute_constant_scores
from mmedge.runtime.evaluation.html_report.blocks import Block, ScoreCard, Section, Table
from mmedge.runtime.evaluation.html_report.formatting import format_name, format_number
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.evaluation.report_tables import list_metric_names
from mmedge.runtime.evaluation.score_interval import compute_score_interval
from mmedge.runtime.tasks.names import LOSS_METRICS
from mmedge.runtime.tasks.protocol import PredictionTask

_METRIC_TITLES = {
    "f1": "F1",
    "f1_macro": "Macro-F1",
    "f1_micro": "Micro-F1",
    "auroc": "AUROC",
    "top5": "Top-5 accuracy",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "MAE",
}


def _get_metric_title(name: str) -> str:
    return _METRIC_TITLES.get(name, name.replace("_", " ").capitalize())


def _format_score(score: float | None, task: PredictionTask) -> str:
    return format_number(score, None if task.name == "regression" else 1)


def build_score_section(data: ReportData) -> Section:
    rows, metrics, task = data.rows, data.metrics, data.rows.task
    baselines, score = compute_constant_scores(task, rows.targets), metrics["score"]
    title, baseline = _get_metric_title(task.metric), baselines[task.metric]
    blocks: list[Block] = []
    if score is None:
        summary = f"{title}, the model's metric, is undefined on these rows."
    else:
        interval = compute_score_interval(task, rows.outputs, rows.targets, score)
        summary = _describe_comparison(interval, baseline, task.is_loss)
        blocks += _build_score_cards(title, score, interval, baseline, task)
    if task.name == "classification":
        positive = metrics["positive_class"]
        scope = (
            "averaged over classes" if positive is None else f"of class “{format_name(positive)}”"
        )
        summary += f" F1, AUROC and average precision are {scope}."
    table_rows = [
        [
            _get_metric_title(name) + " (lower is better)" * (name in LOSS_METRICS),
            _format_score(metrics[name], task),
            _format_score(None if metrics[name] is None else baselines.get(name), task),
        ]
        for name in list_metric_names(task.name)
        if name != "top5" or task.output_width > 5
    ]
    blocks.append(Table("Metrics", ("metric", "model", "constant guess"), table_rows))
    blocks.append(Table("Rows", ("rows", "count"), _list_row_counts(data)))
    return Section("Score", summary, blocks)


def _describe_comparison(
    interval: tuple[float, float] | None, baseline: float, is_loss: bool
) -> str:
    if interval is None:
        return "There are too few rows to compare the model with a constant guess."
    if interval[0] <= baseline <= interval[1]:
        return "These rows do not show that the model is better than a constant guess."
    is_better = (interval[1] < baseline) == is_loss
    return (
        f"The model is {'better' if is_better else 'worse'} than a constant guess. "
        "The interval assumes independent rows."
    )


def _build_score_cards(
    title: str,
    score: float,
    interval: tuple[float, float] | None,
    baseline: float,
    task: PredictionTask,
) -> list[ScoreCard]:
    maximum = (max(score, baseline, *(interval or ())) or 1) if task.is_loss else 1

    def normalize_score(value: float) -> float:
        return max(value / maximum, 0)

    detail, limits = "no interval", None
    if interval:
        detail = "95% interval: {} to {}".format(*(_format_score(x, task) for x in interval))
        limits = normalize_score(interval[0]), normalize_score(interval[1])
    return [
        ScoreCard(
            f"{title} of the model" + " (lower is better)" * task.is_loss,
            _format_score(score, task),
            detail,
            normalize_score(score),
            limits,
        ),
        ScoreCard(
            f"{title} of a constant guess",
            _format_score(baseline, task),
            "the best answer that ignores the inputs",
            normalize_score(baseline),
            is_baseline=True,
        ),
    ]


def _list_row_counts(data: ReportData) -> list[list[str]]:
    metrics = data.metrics
    counts = {
        "In the table": len(data.label_cells),
        "Scored": metrics["rows"],
        "Not scored, because of an error": metrics.get("errors"),
        f"With a {data.class_noun[0]} that the model lacks": metrics.get("unknown_class_rows"),
        "With the inputs of a training row": metrics.get("repeated_row_count"),
    }
    return [[name, f"{count:,}"] for name, count in counts.items() if count]
