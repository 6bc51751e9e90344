"""Profiles as one HTML page, with no script and nothing to fetch."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from mmedge.runtime.bundle.budget_report import BudgetReport
from mmedge.runtime.html.plots import Axis, Plot, Point, Series, build_linear_axis, build_log_axis
from mmedge.runtime.html.rendering import render_page
from mmedge.runtime.profiling import report_tables
from mmedge.runtime.profiling.records import BatchProfile, ModelProfile
from mmedge.runtime.profiling.step_timer import MODALITY_STEPS, SHARED_STEPS


def _build_batch_size_plot(
    profiles: Sequence[ModelProfile], title: str, metrics: dict[str, str]
) -> Plot:
    lines = []
    for color, profile in enumerate(profiles):
        for i, (metric, name) in enumerate(metrics.items()):
            values = ((batch.batch_size, getattr(batch, metric)) for batch in profile.batches)
            points = [
                Point(size, y, f"batch {size}: {report_tables.format_number(y)}")
                for size, y in values
            ]
            legend = f"{Path(profile.model).name} {name}"
            lines.append(Series(legend, points, color, "dashed" if i else "solid"))
    y_values = [point.y for line in lines for point in line.points]
    y_axis = (
        build_log_axis(title, y_values)
        if len(metrics) > 1
        else build_linear_axis(title, [0, *y_values])
    )
    x_axis = Axis("batch size", [batch.batch_size for batch in profiles[0].batches], True)
    return Plot(x_axis, y_axis, lines)


def _build_pareto_plot(report: BudgetReport) -> Plot:
    plans = sorted(report.front, key=lambda plan: plan.speed_up)
    intervals = [(plan.drop - plan.error, plan.drop + plan.error) for plan in plans]
    points = [
        Point(plan.speed_up, plan.drop, str(plan), interval, plan == report.chosen)
        for plan, interval in zip(plans, intervals, strict=True)
    ]
    x_axis = build_log_axis("speed, against the exact plan", [1, *(p.x for p in points)])
    y_axis = build_linear_axis("expected points lost", [0, report.max_drop, *chain(*intervals)])
    budget = [Point(end, report.max_drop) for end in (x_axis.ticks[0], x_axis.ticks[-1])]
    lines = [
        Series("plans; the chosen one is circled", points),
        Series("the budget", budget, 1, "dashed"),
    ]
    return Plot(x_axis, y_axis, lines)


def _build_bars(batch: BatchProfile) -> list[tuple[str, float, dict[str, float]]]:
    """Each modality's name, total ms and ms by step, followed by the shared steps."""
    steps = batch.get_step_times()
    bars = [
        (name, {step: steps[name, step] for step in MODALITY_STEPS}) for name in batch.modalities
    ]
    bars.append(("shared", {step: steps[None, step] for step in SHARED_STEPS}))
    return [(name, sum(times.values()), times) for name, times in bars]


def render_html(profiles: Sequence[ModelProfile]) -> str:
    return render_page(
        Path(__file__).with_suffix(".html"),
        profiles=profiles,
        throughput=_build_batch_size_plot(profiles, "rows per second", {"rows_per_s": ""}),
        latency=_build_batch_size_plot(
            profiles, "ms for a batch", {"p50_ms": "p50", "p99_ms": "p99"}
        ),
        build_pareto_plot=_build_pareto_plot,
        build_bars=_build_bars,
        tables=report_tables,
        step_names=(*MODALITY_STEPS, *SHARED_STEPS),
    )
