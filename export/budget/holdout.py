"""Testing a written plan against the checkpoint on held-out rows."""

import numpy as np

from mmedge.export.budget.objective import select_objective
from mmedge.export.budget.row_sample import BATCH_SIZE, RowSample
from mmedge.runtime.bundle.budget_report import HoldoutResult
from mmedge.runtime.bundle.verification import compute_verification_result
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import Model
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.tables.row_batch import iter_row_batches


class HoldoutTest:
    def __init__(self, checkpoint_model: Model, split_name: str, rows: RowSample) -> None:
        self._objective, self._split_name = select_objective(checkpoint_model.spec), split_name
        # The rows of a group often share an image, which is encoded once per batch.
        self._rows = rows.take(np.argsort(rows.groups, kind="stable"))
        self.batches = list(iter_row_batches(self._rows.batch, BATCH_SIZE))
        self._expected = self._run_pipeline(checkpoint_model.pipeline)

    def _run_pipeline(self, pipeline: Pipeline) -> InferenceResult:
        result = compute_verification_result(pipeline, self.batches)
        if len(result.outputs) < len(self._rows):
            raise MmedgeError("A file of the table changed during the export. Export again.")
        return result

    def evaluate_pipeline(self, pipeline: Pipeline, run_description: str) -> list[HoldoutResult]:
        """Return one outcome per metric, or none if an output of `pipeline` is not finite."""
        actual, expected = self._run_pipeline(pipeline), self._expected
        if not np.isfinite(actual.outputs).all() or any(
            not np.array_equal(np.isfinite(actual.embeddings[name]), np.isfinite(vectors))
            for name, vectors in expected.embeddings.items()
        ):
            return []
        return self._objective.compare_results(
            pipeline.spec, expected, actual, self._rows, self._split_name, run_description
        )
