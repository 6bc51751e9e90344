"""The `SearchObjective` of a model with a shared embedding space."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np

from mmedge.export.budget.branch_outputs import BranchOutputs
from mmedge.export.budget.candidates import CandidatePool, SelectedPlan
from mmedge.export.budget.retrieval.recall_drop import RecallDropEstimator
from mmedge.export.budget.retrieval.teacher import EmbeddingTeacher
from mmedge.export.budget.retrieval.variant_search import search_variants
from mmedge.export.budget.row_sample import RowSample
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.bundle.budget_report import (
    MEAN_RECALL_AT_1,
    HoldoutResult,
    PlanSummary,
    RecallChange,
)
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, VAL
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.evaluation.retrieval_metrics import compute_ranks_by_direction, compute_recalls
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.row_matching.hashing import hash_rows
from mmedge.train.stage import Stage


class RetrievalObjective:
    """Bounds Recall@1, averaged over the retrieval directions. It needs no labels."""

    # Scoring a candidate is quadratic in the number of validation rows.
    max_rows_by_split: Mapping[int, int] = {TRAIN: 30_000, VAL: 2_000, TEST: 6_000}
    is_loss = False

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    def get_usable_row_mask(self, targets: Array) -> Array:
        return np.ones(len(targets), bool)

    def can_score(self, rows: RowSample) -> bool:
        return len(rows) > 0

    def get_metric_names(self, rows: RowSample) -> list[str]:
        return [MEAN_RECALL_AT_1]

    def build_teacher(
        self,
        stages: Mapping[str, Stage],
        rows: RowSample,
        branch_outputs: Mapping[str, BranchOutputs],
    ) -> EmbeddingTeacher:
        return EmbeddingTeacher(stages, self._spec.embeddings, rows, branch_outputs)

    def select_plan(
        self, candidates: CandidatePool, teacher: EmbeddingTeacher, max_drop: float
    ) -> tuple[list[PlanSummary], SelectedPlan | None]:
        target_keys = self._hash_targets(candidates.validation)
        return search_variants(self._spec, candidates, teacher.stages, target_keys, max_drop)

    def compare_results(
        self,
        spec: ModelSpec,
        expected: InferenceResult,
        actual: InferenceResult,
        rows: RowSample,
        split_name: str,
        run_description: str,
    ) -> list[HoldoutResult]:
        target_keys = self._hash_targets(rows)
        baseline_ranks = compute_ranks_by_direction(
            self._spec.embeddings, expected.embeddings, target_keys
        )
        plan_ranks = compute_ranks_by_direction(
            self._spec.embeddings, actual.embeddings, target_keys
        )
        estimate = RecallDropEstimator(baseline_ranks, rows.groups).estimate_drop(plan_ranks)
        direction_recalls = [
            RecallChange(
                label=direction,
                rows=baseline["rows"],
                before=baseline["r1"],
                after=compute_recalls(plan_ranks[direction])["r1"],
            )
            for direction, ranks in baseline_ranks.items()
            if (baseline := compute_recalls(ranks))["rows"]
        ]
        outcome = HoldoutResult(
            ran=run_description,
            part=split_name,
            rows=len(rows),
            figure=MEAN_RECALL_AT_1,
            before=fmean(recall.before for recall in direction_recalls),
            after=fmean(recall.after for recall in direction_recalls),
            interval=estimate.interval,
            classes=direction_recalls,
        )
        return [outcome]

    def _hash_targets(self, rows: RowSample) -> Arrays:
        """Return each cell's hash, by column name. Rows with equal hashes share a target."""
        return {column.name: hash_rows(rows.batch, [column]) for column in self._spec.columns}
