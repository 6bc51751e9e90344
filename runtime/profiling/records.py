"""The records of a profile, which are also its JSON schema."""

from mmedge.runtime.bundle.budget_report import BudgetReport
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.profiling.step_timer import MODALITY_STEPS, SHARED_STEPS, StepKey

_ADVICE = {
    "read": "Faster storage or smaller files would help.",
    "decode": "Smaller inputs or more cores would help.",
    "copy": "Larger batches or smaller inputs would help.",
    "encoder": "A smaller encoder would help, or an export with more --max-drop.",
}


class BatchProfile(Record):
    """From raw rows to outputs. Step times are in ms per batch, from separate calls."""

    batch_size: int
    calls: int
    rows_per_s: float
    mean_ms: float
    p50_ms: float
    p99_ms: float
    modalities: dict[str, dict[str, float]]  # `ms`, and each of STEPS as `<step>_ms`.
    table_ms: float
    routing_ms: float
    head_ms: float
    output_ms: float
    steps_ms: float  # Their sum, for comparison with `mean_ms`.

    def get_step_times(self) -> dict[StepKey, float]:
        modality_steps: dict[StepKey, float] = {
            (name, step): times[f"{step}_ms"]
            for name, times in self.modalities.items()
            for step in MODALITY_STEPS
        }
        return modality_steps | {(None, step): getattr(self, f"{step}_ms") for step in SHARED_STEPS}

    def describe_bottleneck(self) -> str:
        (modality, step), step_ms = max(self.get_step_times().items(), key=lambda item: item[1])
        description = f"the {step} step" + (f" of {modality!r}" if modality else "")
        return (
            f"At batch size {self.batch_size:,}, the bottleneck is {description}, with "
            f"{step_ms / self.steps_ms:.0%} of the time. {_ADVICE.get(step, '')}"
        ).strip()


class Ablation(Record):
    """What changes when one modality is missing from every row."""

    points_lost: float
    interval: tuple[float, float]  # At 95%.
    ms_saved: float  # Per row.


class ProfileScore(Record):
    figure: str
    value: float
    rows: int
    ms_per_row: float
    without: dict[str, Ablation]


class ModelProfile(Record):
    model: str
    backend: str
    device: str
    rows: str  # The table's path, or "generated".
    load_s: float
    peak_memory_mb: float | None
    bottleneck: str
    batches: list[BatchProfile]
    metric: str | None  # The one that the model was trained for.
    score: ProfileScore | None
    budget: BudgetReport | None
