"""A profile's measurements as tables, for the terminal and the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmedge.runtime.profiling.records import ModelProfile, ProfileScore
from mmedge.runtime.profiling.step_timer import MODALITY_STEPS, SHARED_STEPS
from mmedge.runtime.system.console import escape_control_characters, format_table


@dataclass(frozen=True)
class ReportTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __str__(self) -> str:
        return format_table(self.header, self.rows)


def format_number(value: float) -> str:
    """With about three significant digits."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def format_summary(profile: ModelProfile) -> str:
    memory = profile.peak_memory_mb
    return (
        f"{profile.backend} on {profile.device}, rows: {profile.rows}. It loads in "
        f"{profile.load_s:.2f} s{f', and peaks at {memory:,.0f} MB' if memory else ''}."
    ) + (f" Its metric is {profile.metric}." if profile.metric else "")


def build_speed_table(profile: ModelProfile) -> ReportTable:
    rows = [
        [
            f"{b.batch_size:,}",
            f"{b.calls:,}",
            *map(format_number, (b.rows_per_s, b.p50_ms, b.p99_ms)),
        ]
        for b in profile.batches
    ]
    return ReportTable(("batch", "calls", "rows/s", "p50 ms", "p99 ms"), rows)


def build_step_table(profile: ModelProfile) -> ReportTable:
    batches = profile.batches
    step_times = [batch.get_step_times() for batch in batches]
    keys = [(name, step) for name in batches[0].modalities for step in MODALITY_STEPS]
    rows = [
        [modality or "", step, *(format_number(times[modality, step]) for times in step_times)]
        for modality, step in (*keys, *((None, step) for step in SHARED_STEPS))
    ]
    rows.append(["", "all steps", *(format_number(batch.steps_ms) for batch in batches)])
    rows.append(["", "end to end", *(format_number(batch.mean_ms) for batch in batches)])
    return ReportTable(("modality", "mean ms", *(f"batch {b.batch_size:,}" for b in batches)), rows)


def format_score(score: ProfileScore) -> str:
    return (
        f"On {score.rows:,} rows that it was not trained on, {score.figure} is "
        f"{score.value:.3f}, at {format_number(score.ms_per_row)} ms a row."
    )


def build_ablation_table(score: ProfileScore) -> ReportTable:
    rows = [
        [
            name,
            f"{ablation.points_lost:.1f}",
            "{:.1f} to {:.1f}".format(*ablation.interval),
            format_number(ablation.ms_saved),
        ]
        for name, ablation in score.without.items()
    ]
    return ReportTable(("without", "points lost", "95% interval", "ms saved a row"), rows)


def build_comparison_table(first: ModelProfile, second: ModelProfile) -> ReportTable:
    metrics: list[tuple[str, float | None, float | None]] = []
    for first_batch, second_batch in zip(first.batches, second.batches, strict=True):
        metrics.append(
            (
                f"rows/s, batch {first_batch.batch_size:,}",
                first_batch.rows_per_s,
                second_batch.rows_per_s,
            )
        )
    first_batch, second_batch = first.batches[0], second.batches[0]
    metrics.append(
        (f"p50 ms, batch {first_batch.batch_size:,}", first_batch.p50_ms, second_batch.p50_ms)
    )
    metrics.append(
        (f"p99 ms, batch {first_batch.batch_size:,}", first_batch.p99_ms, second_batch.p99_ms)
    )
    metrics.append(("load, s", first.load_s, second.load_s))
    metrics.append(("peak memory, MB", first.peak_memory_mb, second.peak_memory_mb))
    rows = [
        [name, format_number(a), format_number(b), f"{a / b:.2f}x"]
        for name, a, b in metrics
        if a and b
    ]
    if first.score and second.score and first.score.figure == second.score.figure:
        values = (f"{score.value:.3f}" for score in (first.score, second.score))
        rows.append([first.score.figure, *values, ""])
    return ReportTable(("", first.model, second.model, "ratio"), rows)


def render_text(profiles: Sequence[ModelProfile]) -> str:
    sections: list[object] = []
    for profile in profiles:
        sections += [
            escape_control_characters(f"{profile.model}: {format_summary(profile)}"),
            build_speed_table(profile),
            build_step_table(profile),
        ]
        sections += (
            [f"{format_score(profile.score)}\n{build_ablation_table(profile.score)}"]
            if profile.score
            else []
        )
        sections.append(profile.bottleneck)
    sections += [build_comparison_table(*profiles)] if len(profiles) > 1 else []
    return "\n\n".join(map(str, sections))
