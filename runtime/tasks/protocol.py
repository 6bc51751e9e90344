"""What every layer needs from a prediction task, so that none of them assumes classes.

A task relates three things. *Outputs* are what a head computes: float32 [rows, output_width].
*Targets* are the parsed label cells, with rows on the first axis. *Predictions* are what the
decision rule makes of outputs, in the representation of targets.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.errors import UsageError
from mmedge.runtime.tables.number_parsing import DecimalMark
from mmedge.runtime.tasks.names import LOSS_METRICS
from mmedge.runtime.tasks.scorers import Scorer

# From outputs, and the indices of the rows that have an error, to the columns of `predict`.
type ColumnBuilder = Callable[[Array, Collection[int]], list[pa.Array]]

# A class with at most this many training rows may be a typo, so no decision rule favors it.
MAX_RARE_CLASS_ROWS = 5


class PredictionTask(Record):
    output_name: ClassVar[str] = "probabilities"  # The name of a head's output tensor.

    name: str
    column: str
    metric: str  # What training, the decision rule and the budget optimize.

    @property
    @abstractmethod
    def output_width(self) -> int: ...

    # Targets.

    @abstractmethod
    def parse_labels(self, cells: Sequence[Any], *, keeps_unknown: bool = False) -> Array:
        """Return the targets. With `keeps_unknown`, classes that the model lacks follow its own.

        Only the metrics accept such targets, and they count those classes as missed.
        """

    def apply_decimal_mark(self, cells: list[Any], decimal: DecimalMark) -> list[Any]:
        """Return label cells that no longer depend on `--decimal`."""
        return cells

    def find_label_errors(self, cells: Sequence[Any]) -> dict[int, str]:
        """By row index, why a cell that is not missing has no target."""
        return {}

    @abstractmethod
    def get_labeled_mask(self, targets: Array) -> Array: ...

    @abstractmethod
    def compute_strata(self, targets: Array) -> Array:
        """Return each row's stratum for sampling, as int64, or -1 if it has no label."""

    # The decision.

    @abstractmethod
    def predict_labels(self, outputs: Array) -> Array: ...

    @abstractmethod
    def compute_confidence(self, outputs: Array) -> Array:
        """From 0 to 1. A cascade passes on the rows whose confidence is below a threshold."""

    @abstractmethod
    def fit_decision_rule(self, outputs: Array, targets: Array, training_targets: Array) -> Self:
        """Return the task with its rule for `metric`. `outputs` are calibrated and held out."""

    def fit_intervals(self, outputs: Array, targets: Array) -> Self:
        """Calibrate any prediction intervals. Predictions and confidences do not change."""
        return self

    def override_threshold(self, threshold: float | None) -> Self:
        """Return the task with `--decision-threshold` in place of its stored rule."""
        if threshold is None:
            return self
        if not 0 <= threshold <= 1:
            raise UsageError(f"--decision-threshold is {threshold}. Expected 0 to 1.")
        return self._replace_threshold(threshold)

    def _replace_threshold(self, threshold: float) -> Self:
        raise UsageError(
            "--decision-threshold needs a multilabel model or one of two classes, and this is "
            f"{self.describe_target()}. Leave it out."
        )

    @abstractmethod
    def describe_target(self) -> str:
        """A noun phrase, such as "classification into 3 classes"."""

    @abstractmethod
    def describe_decision_rule(self) -> str: ...

    # Output columns.

    @abstractmethod
    def get_output_schema(self) -> pa.Schema:
        """The columns of `predict` that precede `warning` and `error`."""

    @abstractmethod
    def create_column_builder(self) -> ColumnBuilder: ...

    # Metrics.

    @property
    def is_loss(self) -> bool:
        """Whether a lower value of `metric` is better."""
        return self.metric in LOSS_METRICS

    @abstractmethod
    def create_scorer(self, outputs: Array, targets: Array) -> Scorer:
        """Return `metric` as a function of row weights. Every row must have a label."""

    def compute_score(
        self, outputs: Array, targets: Array, row_weights: Array | None = None
    ) -> float:
        """Return `metric`, or NaN where it is undefined, as AUROC is for a single class."""
        weights = np.ones(len(targets)) if row_weights is None else row_weights
        return float(self.create_scorer(outputs, targets)(weights))

    def compute_drop(self, baseline_score: Any, score: Any) -> Any:
        """In points: hundredths of a score, or percent of a loss. Scores may be arrays."""
        if self.is_loss:
            return 100 * (score - baseline_score) / np.maximum(baseline_score, 1e-30)
        return 100 * (baseline_score - score)

    def compute_metrics(self, outputs: Array, targets: Array) -> dict[str, Any]:
        """Return the keys of `evaluate --json`. An undefined metric is None."""
        metrics = self._compute_task_metrics(outputs, targets)
        return {
            "rows": len(targets),
            "task": self.name,
            "metric": self.metric,
            "score": metrics[self.metric],
            "decision_rule": self.describe_decision_rule(),
            **metrics,
        }

    @abstractmethod
    def _compute_task_metrics(self, outputs: Array, targets: Array) -> dict[str, Any]: ...

    # The search under a budget, which compares outputs before it looks at any target.

    @abstractmethod
    def sample_targets(self, outputs: Array, quantiles: Array) -> Array:
        """Draw targets as `outputs` predict them, from one uniform quantile per element."""

    @abstractmethod
    def compute_regrets(self, actual: Array, expected: Array) -> Array:
        """For each row, what `actual` loses if `expected` is right. Sums only rank plans."""

    # Verification, which has two runs' outputs and no targets.

    @abstractmethod
    def compute_agreement(self, actual: Array, expected: Array) -> Array:
        """For each row, from 0 to 1, how far the two outputs make the same prediction."""

    @abstractmethod
    def compute_expected_drop(self, actual: Array, expected: Array) -> float:
        """The points that `actual` loses if the targets are distributed as `expected` predicts."""
