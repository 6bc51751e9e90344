"""The metrics of a shared embedding space: retrieval, zero-shot accuracy and linear probes."""

import logging
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.batch_inference.stream import run_batches
from mmedge.runtime.bundle.data_splits import TRAIN
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.evaluation.linear_probes import compute_index_in_class, compute_probe_metrics
from mmedge.runtime.evaluation.results import EvaluationResult, ScoredRows
from mmedge.runtime.evaluation.retrieval_metrics import compute_ranks_by_direction, compute_recalls
from mmedge.runtime.evaluation.row_selection import RowSelection
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.preprocessing.buckets import deduplicate_keys
from mmedge.runtime.request import InferenceResult, OutputRequest
from mmedge.runtime.row_matching.hashing import combine_hashes
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.value_parsing import is_missing, normalize_category
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.runtime.tasks.zero_shot import ClassTexts, ZeroShotClassifier, find_class_text_column

log = logging.getLogger(__name__)

_MAX_PROBE_ROWS_PER_CLASS, _MAX_PROBE_ROWS = 100, 10_000  # Training rows that probes sample from.


class EmbeddingEvaluator:
    def __init__(
        self, pipeline: Pipeline, class_texts: ClassTexts | None, threshold: float | None
    ) -> None:
        """With `class_texts`, the top-level classification metrics are the zero-shot ones."""
        self._pipeline, self._spec, self._class_texts = pipeline, pipeline.spec, class_texts
        self._text_column, self._threshold = find_class_text_column(pipeline.spec), threshold
        self._task = None
        if not class_texts and (self._spec.label or threshold is not None):
            self._task = self._spec.require_label().override_threshold(threshold)

    def get_scorable_row_mask(self, targets: Array) -> Array:
        """Retrieval needs no label."""
        return np.ones(len(targets), bool)

    def compute_metrics(
        self, selection: RowSelection, targets: Array, row_mask: Array
    ) -> EvaluationResult:
        spec, task, targets = self._spec, self._task, targets[row_mask]
        uses_head = bool(task and task.get_labeled_mask(targets).any())
        result, row_texts = self._run_inference(selection.iter_batches(row_mask), uses_head)
        column_names = (column.name for column in spec.columns)
        target_keys = dict(zip(column_names, selection.cell_hashes[row_mask].T, strict=True))
        ranks_by_direction = compute_ranks_by_direction(
            spec.embeddings, result.embeddings, target_keys
        )
        errors = list(result.errors.values())
        metrics: dict[str, Any] = {"rows": int(row_mask.sum()) - len(errors)}
        scored_rows = None
        if task and uses_head:
            scored_rows = _select_labeled_rows(task, row_mask, targets, result.outputs)
            metrics |= scored_rows.compute_metrics()
        metrics["retrieval"] = {
            name: compute_recalls(ranks) for name, ranks in ranks_by_direction.items()
        }
        label_cells = list(compress(selection.label_cells, row_mask))
        if all(map(is_missing, label_cells)):
            return EvaluationResult(errors, metrics, scored_rows)
        if self._class_texts:
            classifier = ZeroShotClassifier(self._pipeline, self._class_texts)
            scored_rows = self._classify_zero_shot(classifier, row_mask, label_cells, result)
            metrics |= scored_rows.compute_metrics()
            metrics |= _compute_zero_shot_metrics(classifier, row_mask, label_cells, result)
        elif len(class_texts := self._infer_class_texts(label_cells, row_texts)) > 1:
            try:
                classifier = ZeroShotClassifier(self._pipeline, class_texts)
                metrics |= _compute_zero_shot_metrics(classifier, row_mask, label_cells, result)
            except MmedgeError as error:
                log.info(f"Skipping the zero-shot metrics. {error}")
        metrics |= self._compute_probe_metrics(selection, row_mask, result.embeddings)
        return EvaluationResult(errors, metrics, scored_rows)

    def _run_inference(
        self, batches: Iterator[RowBatch], uses_head: bool
    ) -> tuple[InferenceResult, list[str]]:
        """Return all embeddings, and the cells of the class text column."""
        results = []
        row_texts = list[str]()
        request = OutputRequest(uses_head, self._spec.embeddings)
        keyed_batches = ((batch, batch) for batch in batches)
        for batch, result in run_batches(self._pipeline, keyed_batches, request):
            results.append(result)
            row_texts += batch.columns[self._text_column.name] if self._text_column else []
        return InferenceResult.concat(results), row_texts

    def _infer_class_texts(self, label_cells: list[Any], row_texts: list[str]) -> ClassTexts:
        """Use the rows' texts if each class has exactly one, and otherwise the class names."""
        if self._text_column is None:
            return {}
        texts_by_class: dict[str, set[str]] = {}
        for cell, text in zip(label_cells, row_texts, strict=True):
            if not is_missing(cell):
                texts_by_class.setdefault(normalize_category(cell), set()).update(
                    [text] if text else []
                )
        if all(len(texts) == 1 for texts in texts_by_class.values()):
            return {name: list(texts) for name, texts in texts_by_class.items()}
        return {name: [name] for name in texts_by_class} if self._text_column.kind == "text" else {}

    def _classify_zero_shot(
        self,
        classifier: ZeroShotClassifier,
        row_mask: Array,
        label_cells: list[Any],
        result: InferenceResult,
    ) -> ScoredRows:
        # `classify_result` records errors, which must not be added to `result`.
        probabilities = classifier.classify_result(
            InferenceResult(result.outputs, {}, embeddings=result.embeddings)
        )
        task = classifier.label.override_threshold(self._threshold)
        labels = task.parse_labels(label_cells, keeps_unknown=True)
        return _select_labeled_rows(task, row_mask, labels, probabilities)

    def _compute_probe_metrics(
        self, selection: RowSelection, row_mask: Array, embeddings: Arrays
    ) -> dict[str, Any]:
        """Probes are fitted on the table's training rows outside `row_mask`, if it has any."""
        class_keys = (
            None if is_missing(cell) else normalize_category(cell) for cell in selection.label_cells
        )
        labels = deduplicate_keys(class_keys)[1] - 1
        probe_mask = _sample_probe_rows(labels, (selection.splits == TRAIN) & ~row_mask)
        train_mask = None
        if probe_mask.any():
            log.info(f"Embedding {probe_mask.sum():,} training rows for the linear probes.")
            probe_result, _ = self._run_inference(
                selection.iter_batches(probe_mask), uses_head=False
            )
            embeddings = {
                name: np.concatenate([vectors, probe_result.embeddings[name]])
                for name, vectors in embeddings.items()
            }
            train_mask = np.repeat([False, True], [row_mask.sum(), probe_mask.sum()])
        row_indices = np.concatenate([np.flatnonzero(row_mask), np.flatnonzero(probe_mask)])
        labels, hashes = labels[row_indices], selection.cell_hashes[row_indices]
        probes = {}
        for embedding in self._spec.embeddings:
            column_mask = [branch.name in embedding.branches for branch in self._spec.branches]
            input_keys = combine_hashes(hashes[:, column_mask])
            if metrics := compute_probe_metrics(
                embeddings[embedding.name], labels, train_mask, input_keys
            ):
                probes[embedding.name] = metrics
        return {
            "linear_probe": {name: metrics["linear"] for name, metrics in probes.items()},
            "few_shot": {name: metrics["few_shot"] for name, metrics in probes.items()},
        }


def _compute_zero_shot_metrics(
    classifier: ZeroShotClassifier, row_mask: Array, label_cells: list[Any], result: InferenceResult
) -> dict[str, Any]:
    task, metrics_by_query = classifier.label, {}
    labels = task.parse_labels(label_cells, keeps_unknown=True)
    for query in classifier.queries:
        probabilities = classifier.compute_probabilities(result.embeddings[query.name])
        if metrics := _select_labeled_rows(task, row_mask, labels, probabilities).compute_metrics():
            metrics_by_query[query.name] = {
                name: metrics[name] for name in ("rows", "accuracy", "top5")
            }
    return {"zero_shot": metrics_by_query}


def _select_labeled_rows(
    task: PredictionTask, row_mask: Array, targets: Array, outputs: Array
) -> ScoredRows:
    """`targets` and `outputs` cover the rows in `row_mask`."""
    mask = task.get_labeled_mask(targets) & ~np.isnan(outputs[:, 0])
    return ScoredRows(task, np.flatnonzero(row_mask)[mask], targets[mask], outputs[mask])


def _sample_probe_rows(labels: Array, candidate_mask: Array) -> Array:
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(candidate_mask & (labels >= 0)))
    is_within_class_limit = compute_index_in_class(labels[shuffled]) < _MAX_PROBE_ROWS_PER_CLASS
    probe_mask = np.zeros(len(labels), bool)
    probe_mask[shuffled[is_within_class_limit][:_MAX_PROBE_ROWS]] = True
    return probe_mask
