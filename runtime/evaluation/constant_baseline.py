"""For each metric, the best score of a prediction that is the same for every row."""

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.protocol import PredictionTask


def compute_constant_scores(task: PredictionTask, targets: Array) -> dict[str, float]:
    """The constant is fitted to `targets`. It may be a class that the model lacks."""
    if isinstance(task, ClassificationTask):
        return _compute_classification_scores(task, targets)
    if task.name == "multilabel":
        return _compute_multilabel_scores(targets.mean(axis=0), task.output_width)
    mean_absolute_error = float(np.abs(targets - np.median(targets)).mean())
    return {"r2": 0.0, "rmse": float(targets.std()), "mae": mean_absolute_error}


def _compute_classification_scores(task: ClassificationTask, targets: Array) -> dict[str, float]:
    frequencies = np.bincount(targets, minlength=task.output_width) / len(targets)
    present = frequencies[frequencies > 0]
    f1_scores = 2 * frequencies / (1 + frequencies)
    if task.output_width == 2:
        f1, average_precision = f1_scores[task.positive_class], frequencies[task.positive_class]
    else:
        f1 = f1_scores.max() / len(present)
        average_precision = _average_nonzero(frequencies[: task.output_width])
    return {
        "accuracy": float(present.max()),
        "balanced_accuracy": 1 / len(present),
        "f1": float(f1),
        "auroc": 0.5,
        "average_precision": float(average_precision),
        "log_loss": float(present @ np.log(1 / present)),
    }


def _compute_multilabel_scores(frequencies: Array, label_count: int) -> dict[str, float]:
    """Macro-F1 peaks with every label that occurs, and micro-F1 with the k most frequent ones."""
    true_positives = np.sort(frequencies)[::-1].cumsum()
    top_k_scores = 2 * true_positives / (np.arange(len(frequencies)) + 1 + true_positives[-1])
    return {
        "f1_macro": _average_nonzero(2 * frequencies / (1 + frequencies)),
        "f1_micro": float(top_k_scores.max()),
        "average_precision": _average_nonzero(frequencies[:label_count]),
    }


def _average_nonzero(values: Array) -> float:
    return float(values.sum() / max(np.count_nonzero(values), 1))
