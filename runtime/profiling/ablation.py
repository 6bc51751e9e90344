"""Modality ablation: the points lost and the time saved when a modality is masked."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import NEW, TEST
from mmedge.runtime.evaluation.row_selection import RowSelection, get_label_column
from mmedge.runtime.model import Model
from mmedge.runtime.profiling.records import Ablation, ProfileScore
from mmedge.runtime.request import InferenceResult, OutputRequest
from mmedge.runtime.tables.row_batch import RowBatch, concat_row_batches, iter_row_batches
from mmedge.runtime.tables.table_reader import ReadOptions, open_table
from mmedge.runtime.tasks.protocol import PredictionTask

log = logging.getLogger(__name__)

_BATCH_SIZE = 128
_RESAMPLE_COUNT = 200


def score_with_ablations(
    models: Sequence[Model], data: Path, options: ReadOptions, max_rows: int
) -> list[ProfileScore | None]:
    """Score each model on the same labeled rows: up to `max_rows` that none was trained on."""
    selections, is_usable = {}, np.array(True)
    for index, model in enumerate(models):
        spec, task = model.spec, model.spec.label
        if max_rows and task and open_table(data, options, spec.columns).has_column(task.column):
            selection = RowSelection(
                model.decode_data_splits(), spec, data, options, get_label_column(spec)
            )
            targets = task.parse_labels(selection.label_cells, keeps_unknown=True)
            is_unseen = np.isin(selection.splits, (TEST, NEW))
            is_usable = is_usable & is_unseen & task.get_labeled_mask(targets)
            selections[index] = selection, targets
    scores: list[ProfileScore | None] = [None] * len(models)
    if not is_usable.any():
        log.info("The table has no labeled row that is new to every model, so none is scored.")
        return scores
    row_mask = np.zeros(is_usable.size, bool)
    row_mask[np.random.default_rng(0).permutation(np.flatnonzero(is_usable))[:max_rows]] = True
    for index, (selection, targets) in selections.items():
        rows = concat_row_batches(list(selection.iter_batches(row_mask)))
        scores[index] = _score_model(models[index], rows, targets[row_mask])
    return scores


def _score_model(model: Model, rows: RowBatch, targets: Array) -> ProfileScore | None:
    modalities = list(dict.fromkeys(branch.modality for branch in model.spec.branches))
    requests = [OutputRequest(masked_modality=name) for name in (None, *modalities)]
    seconds, batch_results = np.zeros(len(requests)), [list[InferenceResult]() for _ in requests]
    for batch in iter_row_batches(rows, _BATCH_SIZE):
        for index, request in enumerate(requests):
            start_time = time.perf_counter()
            batch_results[index].append(model.pipeline.run(batch, None, request))
            seconds[index] += time.perf_counter() - start_time
    outputs = np.stack([InferenceResult.concat(batches).outputs for batches in batch_results])
    is_scored = ~np.isnan(outputs[..., 0]).any(axis=0)
    task, ms_per_row = model.spec.require_label(), 1000 * seconds / rows.row_count
    if not is_scored.any():
        return None
    baseline, *ablated = _bootstrap_scores(task, outputs[:, is_scored], targets[is_scored])
    if np.isnan(baseline[0]):
        log.info(f"{task.metric} is undefined on these rows, so they are not scored.")
        return None
    ablations = {}
    for name, scores, ablated_ms in zip(modalities, ablated, ms_per_row[1:], strict=True):
        drops = np.nan_to_num(task.compute_drop(baseline, scores))
        margin = 1.96 * drops[1:].std()
        ablations[name] = Ablation(
            points_lost=drops[0],
            interval=(drops[0] - margin, drops[0] + margin),
            ms_saved=ms_per_row[0] - ablated_ms,
        )
    return ProfileScore(
        figure=task.metric.replace("_", " "),
        value=baseline[0],
        rows=int(is_scored.sum()),
        ms_per_row=ms_per_row[0],
        without=ablations,
    )


def _bootstrap_scores(task: PredictionTask, outputs: Array, targets: Array) -> Array:
    """For each run's outputs: its score, then its scores in a paired Bayesian bootstrap."""
    weights = np.random.default_rng(0).exponential(size=(1 + _RESAMPLE_COUNT, len(targets)))
    weights[0] = 1
    return np.array([task.create_scorer(run_outputs, targets)(weights) for run_outputs in outputs])
