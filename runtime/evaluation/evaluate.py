"""Scoring a model on the rows of a table that it was not trained on."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import NEW, SPLIT_NAMES, TEST
from mmedge.runtime.errors import MmedgeError, UsageError
from mmedge.runtime.evaluation.embedding_evaluator import EmbeddingEvaluator
from mmedge.runtime.evaluation.prediction_evaluator import PredictionEvaluator
from mmedge.runtime.evaluation.results import EvaluationResult
from mmedge.runtime.evaluation.row_selection import RowSelection, get_label_column
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.system.atomic_files import atomic_write, claim_output
from mmedge.runtime.tables.table_reader import ReadOptions, TableSource, open_table
from mmedge.runtime.tasks.zero_shot import ClassDescriptions, ClassTexts, read_class_texts

if TYPE_CHECKING:
    from mmedge.runtime.model import Model

log = logging.getLogger(__name__)

# By the value of --part.
_SPLIT_CODES = {None: [TEST, NEW], "all": range(NEW + 1)} | {
    name: [code] for code, name in enumerate(SPLIT_NAMES)
}


class Evaluator(Protocol):
    def get_scorable_row_mask(self, targets: Array) -> Array:
        """Return which rows, given their `targets`, contribute to a metric."""

    def compute_metrics(
        self, selection: RowSelection, targets: Array, row_mask: Array
    ) -> EvaluationResult:
        """Run the model on the rows in `row_mask`."""


def evaluate_model(
    model: "Model",
    source: TableSource,
    options: ReadOptions,
    split: str | None = None,
    label_name: str | None = None,
    classes: ClassDescriptions | None = None,
    decision_threshold: float | None = None,
    html_path: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """By default, score the test rows and the rows that were not in the training table."""
    spec, class_texts = model.spec, None if classes is None else read_class_texts(classes)
    if split not in _SPLIT_CODES:
        raise UsageError(f"part is {split!r}. Expected {', '.join(SPLIT_NAMES)} or all.")
    if html_path and not (spec.label or class_texts):
        raise UsageError(
            "--html reports on predictions, and this model was trained without --label. "
            "Leave it out, or pass --classes and --label for a report on zero-shot classes."
        )
    input_paths = (Path(x) for x in (source, classes) if isinstance(x, str | os.PathLike))
    claim_output(html_path, overwrite, model.directory, *input_paths)
    evaluator = _select_evaluator(
        model.pipeline, class_texts, decision_threshold, has_label=bool(label_name or spec.label)
    )
    selection = RowSelection(
        model.decode_data_splits(), spec, source, options, get_label_column(spec, label_name)
    )
    splits = selection.splits
    row_mask = np.isin(splits, _SPLIT_CODES[split])
    targets, label_errors = selection.labels, []
    if (task := spec.label) and selection.label_cells and not class_texts:
        targets = task.parse_labels(selection.label_cells, keeps_unknown=True)
        errors_by_row = task.find_label_errors(selection.label_cells)
        label_errors = [error for row, error in errors_by_row.items() if row_mask[row]]
        if count := (row_mask & ~task.get_labeled_mask(targets)).sum() - len(label_errors):
            log.warning(f"{count:,} rows have no label and are not scored.")
    row_mask &= evaluator.get_scorable_row_mask(targets)
    if label_errors and not row_mask.any():
        raise MmedgeError(f"No label can be read. The first error: {label_errors[0]}")
    if not row_mask.any():
        raise MmedgeError(
            f"There is no row to score: the table has {_format_split_counts(splits) or 'no'} rows. "
            "Check that they have labels, or choose rows with --part."
        )
    split_counts = _format_split_counts(splits[row_mask])
    log.info(f"Scoring {split_counts} rows, of {len(splits):,} in the table.")
    result = evaluator.compute_metrics(selection, targets, row_mask)
    errors, metrics = result.errors, result.metrics
    if len(errors) == row_mask.sum():
        raise MmedgeError(f"Inference failed on every row. The first error: {errors[0]}")
    if errors := [*errors, *label_errors]:
        log.warning(f"{len(errors):,} rows have an error and are not scored, such as: {errors[0]}")
    if unknown_count := metrics.get("unknown_class_rows"):
        log.warning(
            f"{unknown_count:,} rows have a class that the model lacks, and count as wrong."
        )
    repeated_row_count = selection.count_repeated_rows(row_mask)
    counts = {"errors": len(errors), "repeated_row_count": repeated_row_count}
    metrics = {"part": split or "unseen", **counts, **metrics}
    if html_path:
        from mmedge.runtime.evaluation.html_report.page import render_evaluation

        table = open_table(source, options, spec.columns)
        page = render_evaluation(model, table, selection.label_cells, result.scored_rows, metrics)
        claim_output(html_path, overwrite)
        with atomic_write(html_path) as temporary_path:
            temporary_path.write_text(page, encoding="utf-8")
        log.info(f"Wrote {html_path}.")
    return metrics


def _select_evaluator(
    pipeline: Pipeline, class_texts: ClassTexts | None, threshold: float | None, has_label: bool
) -> Evaluator:
    has_shared_space = bool(pipeline.spec.shared_embeddings)
    if class_texts and not (has_shared_space and has_label):
        raise MmedgeError("--classes needs a ConFu model, and --label COL to score it against.")
    if has_shared_space:
        return EmbeddingEvaluator(pipeline, class_texts, threshold)
    return PredictionEvaluator(
        pipeline, pipeline.spec.require_label().override_threshold(threshold)
    )


def _format_split_counts(splits: Array) -> str:
    counts = zip((*SPLIT_NAMES, "new"), np.bincount(splits, minlength=NEW + 1), strict=True)
    return " and ".join(f"{count:,} {name}" for name, count in counts if count)
