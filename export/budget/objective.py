"""The interface to every part of the search that depends on what the model predicts."""

from collections.abc import Mapping
from typing import Any, Protocol

from mmedge.export.budget.branch_outputs import BranchOutputs
from mmedge.export.budget.candidates import CandidatePool, SelectedPlan
from mmedge.export.budget.cascade.objective import PredictionObjective
from mmedge.export.budget.distillation import Teacher
from mmedge.export.budget.retrieval.objective import RetrievalObjective
from mmedge.export.budget.row_sample import RowSample
from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.budget_report import HoldoutResult, PlanSummary
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.request import InferenceResult
from mmedge.train.stage import Stage


class SearchObjective[T: Teacher](Protocol):
    @property
    def max_rows_by_split(self) -> Mapping[int, int]: ...

    @property
    def is_loss(self) -> bool:
        """Whether a point is a percent of a loss, and not a hundredth of a score."""

    def get_usable_row_mask(self, targets: Array) -> Array:
        """Return which rows, given their `targets`, can be trained and scored on."""

    def can_score(self, rows: RowSample) -> bool:
        """Whether the metric is defined on `rows`. AUROC, for example, needs two classes."""

    def get_metric_names(self, rows: RowSample) -> list[str]:
        """Return the metrics whose drop the budget bounds."""

    def build_teacher(
        self,
        stages: Mapping[str, Stage],
        rows: RowSample,
        branch_outputs: Mapping[str, BranchOutputs],
    ) -> T:
        """Wrap the checkpoint's `stages` and its `branch_outputs` on the training `rows`."""

    def select_plan(
        self, candidates: CandidatePool, teacher: T, max_drop: float
    ) -> tuple[list[PlanSummary], SelectedPlan | None]:
        """Return the Pareto front, and the cheapest plan within `max_drop` if there is one."""

    def compare_results(
        self,
        spec: ModelSpec,
        expected: InferenceResult,
        actual: InferenceResult,
        rows: RowSample,
        split_name: str,
        run_description: str,
    ) -> list[HoldoutResult]:
        """Score the results of the checkpoint and of the plan `spec`, once per metric."""


def select_objective(spec: ModelSpec) -> SearchObjective[Any]:
    return RetrievalObjective(spec) if spec.shared_embeddings else PredictionObjective(spec)
