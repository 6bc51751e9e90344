"""The plan selected under a budget, and its drop in the metric.

Drops are in points: hundredths of a score, or percent of a loss.
"""

from mmedge.runtime.bundle.record import Record
from mmedge.runtime.system.console import escape_control_characters, format_table

MEAN_RECALL_AT_1 = "mean Recall@1"
_FORMAT_1_METRIC = "balanced accuracy"  # Of a stored report that names none.
_MAX_PRINTED_CLASSES = 20


class PassSummary(Record):
    """One pass of a plan."""

    runs: str
    reached: float  # The fraction of validation rows that reach this pass.


class PlanSummary(Record):
    steps: list[PassSummary]
    speed_up: float  # Over the exact plan, from the sum of its branches' costs.
    drop: float  # Expected, on validation rows, in the metric that is nearest the budget.
    error: float  # The drop's standard error.

    def format_cells(self) -> tuple[str, str, str]:
        return f"{self.speed_up:.1f}x", f"{self.drop:.2f} ± {self.error:.2f}", str(self)

    def __str__(self) -> str:
        later_passes = (f"{step.reached:.0%} go on to {step.runs}" for step in self.steps[1:])
        return escape_control_characters("; ".join([self.steps[0].runs, *later_passes]))


class RecallChange(Record):
    label: str
    rows: int
    before: float
    after: float


class HoldoutResult(Record):
    """One target's graphs against the checkpoint on one metric, on labeled held-out rows."""

    ran: str
    part: str
    rows: int
    figure: str = _FORMAT_1_METRIC
    is_loss: bool = False
    before: float
    after: float
    interval: tuple[float, float]  # Of the drop, at 95%.
    calibration_errors: tuple[float, float] | None = None
    interval_coverages: tuple[float, float] | None = None  # For regression: before, and after.
    classes: list[RecallChange]  # For retrieval, the directions.

    @property
    def drop(self) -> float:
        if self.is_loss:
            return 100 * (self.after - self.before) / max(self.before, 1e-30)
        return 100 * (self.before - self.after)

    def __str__(self) -> str:
        low, high = self.interval
        change = (
            f"a rise of {self.drop:.2f}%" if self.is_loss else f"a drop of {self.drop:.2f} points"
        )
        number_format = ".5g" if self.is_loss else ".4f"
        return (
            f"{self.ran} against the checkpoint on {self.rows:,} {self.part} rows: "
            f"{self.figure} {self.before:{number_format}} to {self.after:{number_format}}, "
            f"{change} (95% interval {low:.2f} to {high:.2f})"
            + ("" if self.part == "test" else ", optimistic, as those rows selected the plan")
        )

    def format_details(self) -> list[str]:
        if self.interval_coverages:
            before, after = self.interval_coverages
            return [f"Prediction intervals cover {after:.1%} of the rows, from {before:.1%}."]
        worst_first = sorted(self.classes, key=lambda row: row.after - row.before)
        recalls = [
            (row.label, row.rows, f"{row.before:.3f}", f"{row.after:.3f}")
            for row in worst_first[:_MAX_PRINTED_CLASSES]
        ]
        return [format_table(("", "rows", "recall before", "after"), recalls)] if recalls else []


class BudgetReport(Record):
    max_drop: float
    bounds: str = _FORMAT_1_METRIC  # The metrics that `max_drop` applies to.
    is_loss: bool = False
    backend: str  # The plan was selected for it.
    costs: str  # How the costs were measured or estimated.
    seconds: float
    validation_rows: int
    independent_rows: int
    kept_exact: str | None = None  # The reason, if the exact plan was kept.
    chosen: PlanSummary | None = None
    # The Pareto front of speed and drop.
    front: list[PlanSummary] = []  # noqa: RUF012 (pydantic copies it)
    outcomes: list[HoldoutResult] = []  # noqa: RUF012

    def __str__(self) -> str:
        unit = "%" if self.is_loss else " point" if self.max_drop == 1 else " points"
        sections = [
            f"Budget: {self.max_drop:g}{unit} of {self.bounds}, evaluated on "
            f"{self.validation_rows:,} validation rows ({self.independent_rows:,} independent) "
            f"in {self.seconds:.0f} s."
        ]
        if self.kept_exact:
            sections.append(f"Kept the exact plan: {self.kept_exact}.")
        if self.front:
            rows = (("*" * (plan == self.chosen), *plan.format_cells()) for plan in self.front)
            sections.append(format_table(("", "speed", "expected drop", "plan"), rows))
        if self.chosen:
            sections.append(
                f"Plan: {self.chosen}.\nSpeed: {self.chosen.speed_up:.1f}x the exact plan, "
                f"{self.costs}."
            )
        if self.outcomes:
            sections.append("\n".join(f"{outcome}." for outcome in self.outcomes))
            sections += self.outcomes[0].format_details()
        return "\n\n".join(sections)
