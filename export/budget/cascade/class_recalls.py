"""The recall of each class, which a metric over all rows can hide."""

from collections.abc import Callable

import numpy as np

from mmedge.export.budget.drop_estimation import Z_95
from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.protocol import PredictionTask

_CLASS_DROP_FACTOR = 3  # No class may drop by significantly more than this multiple of max_drop.


def create_class_veto(
    task: PredictionTask, baseline: Array, targets: Array, groups: Array, max_drop: float
) -> Callable[[Array], bool]:
    """Return a test of whether a plan's outputs lose significantly too much of a class's recall.

    It is a score test: the variance is evaluated at the limit, so one group is never significant.
    """
    if not isinstance(task, ClassificationTask):
        return lambda _: False
    baseline_hits = task.predict_labels(baseline) == targets
    pairs = np.stack([targets, groups], axis=1)
    distinct_pairs, pair_indices = np.unique(pairs, axis=0, return_inverse=True)
    pair_classes = distinct_pairs[:, 0]

    def has_significant_class_drop(outputs: Array) -> bool:
        row_drops = baseline_hits.astype(float) - (task.predict_labels(outputs) == targets)
        excess = np.bincount(pair_indices, row_drops - _CLASS_DROP_FACTOR * max_drop / 100)
        standard_errors = np.sqrt(np.bincount(pair_classes, excess**2))
        return bool((np.bincount(pair_classes, excess) > Z_95 * standard_errors).any())

    return has_significant_class_drop
