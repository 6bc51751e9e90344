"""The metrics of a model's task: overall, and by language and view if the model has them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.batch_inference.stream import run_batches
from mmedge.runtime.evaluation.results import EvaluationResult, ScoredRows
from mmedge.runtime.evaluation.row_selection import RowSelection
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.request import OutputRequest
from mmedge.runtime.tasks.classification_metrics import (
    compute_label_ranks,
    compute_language_metrics,
    compute_top_k_metrics,
)
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.runtime.tasks.scorers import to_json_number


@dataclass(frozen=True)
class PredictedRows:
    """The selected rows that have no error, in table order, and the errors of the others."""

    row_indices: Array  # Into the table.
    targets: Array
    outputs: Array
    languages: Array  # Empty without a language column.
    # By view: its outputs, or for classes the rank of the label. NaN where the view has none.
    view_values: Arrays
    errors: list[str]


def predict_rows(
    pipeline: Pipeline, selection: RowSelection, targets: Array, row_mask: Array
) -> PredictedRows:
    """`targets` cover the table. The outputs are held once: they may take most of the memory."""
    spec, task = pipeline.spec, pipeline.spec.require_label()
    views = [view for view in spec.embeddings if pipeline.branches[view.branches[0]].is_view]
    row_indices = np.flatnonzero(row_mask)
    outputs = np.empty((len(row_indices), task.output_width), np.float32)
    view_chunks: dict[str, list[Array]] = {view.name: [] for view in views}
    languages, errors, input_offset, row_count = list[str](), list[str](), 0, 0
    batches = ((batch, batch) for batch in selection.iter_batches(row_mask))
    for batch, result in run_batches(pipeline, batches, OutputRequest(embeddings=views)):
        positions = np.delete(np.arange(batch.row_count), list(result.errors))
        batch_rows = row_indices[input_offset + positions]
        span = slice(row_count, row_count + len(positions))
        row_indices[span], outputs[span] = batch_rows, result.outputs[positions]
        for name, vectors in result.embeddings.items():
            view_chunks[name].append(_reduce_view(task, targets[batch_rows], vectors[positions]))
        if spec.language_column:
            languages += (batch.columns[spec.language_column][i] for i in positions.tolist())
        errors += result.errors.values()
        input_offset, row_count = input_offset + batch.row_count, span.stop
    return PredictedRows(
        row_indices[:row_count],
        targets[row_indices[:row_count]],
        outputs[:row_count],
        np.array(languages, np.object_),
        {name: np.concatenate(chunks) for name, chunks in view_chunks.items()},
        errors,
    )


def _reduce_view(task: PredictionTask, targets: Array, outputs: Array) -> Array:
    if task.name != "classification":
        return outputs
    return np.where(
        np.isnan(outputs[:, :1]), np.nan, compute_label_ranks(targets, outputs)[:, None]
    )


class PredictionEvaluator:
    def __init__(self, pipeline: Pipeline, task: PredictionTask) -> None:
        self._pipeline, self._task = pipeline, task

    def get_scorable_row_mask(self, targets: Array) -> Array:
        return self._task.get_labeled_mask(targets)

    def compute_metrics(
        self, selection: RowSelection, targets: Array, row_mask: Array
    ) -> EvaluationResult:
        task, rows = self._task, predict_rows(self._pipeline, selection, targets, row_mask)
        if not len(rows.targets):
            return EvaluationResult(rows.errors, {})
        scored_rows = ScoredRows(task, rows.row_indices, rows.targets, rows.outputs)
        metrics = scored_rows.compute_metrics()
        if len(rows.languages):
            values = _reduce_view(task, rows.targets, rows.outputs)
            metrics = self._compute_view_metrics(rows, values) | metrics
        for name, values in rows.view_values.items():
            metrics.setdefault("views", {})[name] = self._compute_view_metrics(rows, values)
        return EvaluationResult(rows.errors, metrics, scored_rows)

    def _compute_view_metrics(self, rows: PredictedRows, values: Array) -> dict[str, Any]:
        """Overall and by language, from what `_reduce_view` returned."""
        has_values = ~np.isnan(values[:, 0])
        values, targets = values[has_values], rows.targets[has_values]
        languages = rows.languages[has_values]
        if self._task.name == "classification":
            ranks = values[:, 0]
            return compute_top_k_metrics(ranks) | compute_language_metrics(ranks, languages)

        def score_rows(mask: Array) -> dict[str, Any]:
            score = self._task.compute_score(values[mask], targets[mask]) if mask.any() else np.nan
            return {"rows": int(mask.sum()), "score": to_json_number(score)}

        names = sorted(set(languages.tolist()) - {""})
        by_language = {name: score_rows(languages == name) for name in names}
        return score_rows(np.ones(len(targets), bool)) | {"languages": by_language}
