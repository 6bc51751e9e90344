"""The `SearchObjective` of a model with a prediction task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmedge.export.budget.branch_outputs import BranchOutputs
from mmedge.export.budget.candidates import CandidatePool, SelectedPlan
from mmedge.export.budget.cascade.cascade_search import search_cascades
from mmedge.export.budget.cascade.teacher import PredictionTeacher
from mmedge.export.budget.drop_estimation import DropEstimator
from mmedge.export.budget.row_sample import RowSample
from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.budget_report import HoldoutResult, PlanSummary, RecallChange
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, VAL
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.tasks.classification_metrics import compute_macro_weights
from mmedge.train.stage import HEAD, Stage
from mmedge.train.tasks import create_task_loss


class PredictionObjective:
    """Bounds the task's metric: over all rows, and with equal weight for each language."""

    max_rows_by_split: Mapping[int, int] = {TRAIN: 30_000, VAL: 6_000, TEST: 6_000}

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._task = spec, spec.require_label()
        self.is_loss = self._task.is_loss

    def get_usable_row_mask(self, targets: Array) -> Array:
        return self._task.get_labeled_mask(targets)

    def can_score(self, rows: RowSample) -> bool:
        outputs = np.zeros((len(rows), self._task.output_width), np.float32)
        return len(rows) > 0 and not np.isnan(self._task.compute_score(outputs, rows.targets))

    def get_metric_names(self, rows: RowSample) -> list[str]:
        return list(self._compute_row_weights(rows))

    def build_teacher(
        self,
        stages: Mapping[str, Stage],
        rows: RowSample,
        branch_outputs: Mapping[str, BranchOutputs],
    ) -> PredictionTeacher:
        return PredictionTeacher(stages[HEAD], create_task_loss(self._task), rows, branch_outputs)

    def select_plan(
        self, candidates: CandidatePool, teacher: PredictionTeacher, max_drop: float
    ) -> tuple[list[PlanSummary], SelectedPlan | None]:
        metric_row_weights = list(self._compute_row_weights(candidates.validation).values())
        return search_cascades(self._spec, candidates, teacher, metric_row_weights, max_drop)

    def compare_results(
        self,
        spec: ModelSpec,
        expected: InferenceResult,
        actual: InferenceResult,
        rows: RowSample,
        split_name: str,
        run_description: str,
    ) -> list[HoldoutResult]:
        task, baseline, outputs = self._task, expected.outputs, actual.outputs
        before = task.compute_metrics(baseline, rows.targets)
        after = spec.require_label().compute_metrics(outputs, rows.targets)

        def get_pair(key: str) -> tuple[float, float] | None:
            return (before[key], after[key]) if key in before else None

        return [
            HoldoutResult(
                ran=run_description,
                part=split_name,
                rows=len(rows),
                figure=metric,
                is_loss=task.is_loss,
                before=task.compute_score(baseline, rows.targets, row_weights),
                after=task.compute_score(outputs, rows.targets, row_weights),
                interval=DropEstimator(task, baseline, rows.targets, rows.groups, row_weights)
                .measure_drop(outputs)
                .interval,
                calibration_errors=get_pair("calibration_error"),
                interval_coverages=get_pair("interval_coverage"),
                classes=_compare_recalls(before, after),
            )
            for metric, row_weights in self._compute_row_weights(rows).items()
        ]

    def _compute_row_weights(self, rows: RowSample) -> dict[str, Array | None]:
        """Return the `row_weights` of a `DropEstimator`, by metric name."""
        metric, language_column = self._task.metric, self._spec.language_column
        languages = list(rows.batch.columns[language_column]) if language_column else []
        if len(set(filter(None, languages))) < 2:
            return {metric: None}
        return {metric: None, f"{metric} over languages": compute_macro_weights(languages)}


def _compare_recalls(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[RecallChange]:
    """From two results of `compute_metrics`, for each class or label that has rows."""
    return [
        RecallChange(
            label=name,
            rows=metrics["rows"],
            before=metrics["recall"],
            after=after[key][name]["recall"],
        )
        for key in ("classes", "labels")
        for name, metrics in before.get(key, {}).items()
        if metrics["rows"]
    ]
