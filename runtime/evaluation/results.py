"""What an evaluator returns: the metrics, and the rows that they were computed from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.protocol import PredictionTask


@dataclass(frozen=True)
class ScoredRows:
    """The rows that have a label and no error, in table order."""

    task: PredictionTask
    row_indices: Array  # Into the table.
    targets: Array
    outputs: Array

    def compute_metrics(self) -> dict[str, Any]:
        return self.task.compute_metrics(self.outputs, self.targets) if len(self.targets) else {}


@dataclass(frozen=True)
class EvaluationResult:
    errors: Sequence[str]  # One for each selected row that failed.
    metrics: dict[str, Any]
    scored_rows: ScoredRows | None = None  # None if only embeddings were evaluated.
