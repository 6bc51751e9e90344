"""The 95% confidence interval of a score, for independent rows."""

import math

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.protocol import PredictionTask

_Z_95 = 1.959964
_RESAMPLE_COUNT = 200
_MAX_OUTPUT_VALUES = 20_000_000  # With more, a sample of the rows is bootstrapped.
_MAX_CHUNK_WEIGHTS = 500_000
_MIN_VARIANCE = 1e-14  # Less is rounding error.


def compute_wilson_interval(proportion: float, row_count: float) -> tuple[float, float]:
    ratio = _Z_95**2 / row_count
    center = proportion + ratio / 2
    margin = math.sqrt(ratio * proportion * (1 - proportion) + ratio**2 / 4)
    return max((center - margin) / (1 + ratio), 0), min((center + margin) / (1 + ratio), 1)


def compute_score_interval(
    task: PredictionTask, outputs: Array, targets: Array, score: float
) -> tuple[float, float] | None:
    """Return None if too few resamples have a defined score.

    A score from 0 to 1 gets Wilson's interval, for the row count at which a proportion has the
    bootstrap's variance. Unlike percentiles, that interval has a nonzero width at a perfect score.
    """
    if task.metric == "accuracy":
        return compute_wilson_interval(score, len(targets))
    total_count = len(targets)
    if (sample_count := min(total_count, _MAX_OUTPUT_VALUES // task.output_width)) < total_count:
        sample = np.random.default_rng(0).choice(total_count, sample_count, replace=False)
        outputs, targets = outputs[sample], targets[sample]
    scores, variance_scale = _bootstrap_scores(task, outputs, targets), sample_count / total_count
    if len(scores) < _RESAMPLE_COUNT / 2 or total_count == 1:
        return None
    if task.is_loss:
        return _compute_loss_interval(score, scores, variance_scale)
    if task.metric == "r2":
        low, high = _compute_loss_interval(1 - score, 1 - scores, variance_scale)
        return 1 - high, 1 - low
    variance, max_variance = variance_scale * float(scores.var()), score * (1 - score)
    is_constant = min(variance, max_variance) < _MIN_VARIANCE
    row_count = total_count if is_constant else max_variance / variance
    return compute_wilson_interval(min(score, 1), row_count)


def _compute_loss_interval(
    loss: float, losses: Array, variance_scale: float
) -> tuple[float, float]:
    """Normal on the log scale, since a loss is positive and its distribution is right-skewed."""
    variance = float(np.log(losses[losses > 0]).var()) if (losses > 0).any() else 0
    factor = math.exp(_Z_95 * math.sqrt(variance_scale * variance))
    return loss / factor, loss * factor


def _bootstrap_scores(task: PredictionTask, outputs: Array, targets: Array) -> Array:
    """The scores of the resamples on which the metric is defined."""
    rng, row_count = np.random.default_rng(0), len(targets)
    scorer, chunks = task.create_scorer(outputs, targets), []
    chunk_size = max(_MAX_CHUNK_WEIGHTS // row_count, 1)
    for start in range(0, _RESAMPLE_COUNT, chunk_size):
        draws = rng.integers(row_count, size=(min(chunk_size, _RESAMPLE_COUNT - start), row_count))
        chunks.append(scorer(np.array([np.bincount(d, minlength=row_count) for d in draws], float)))
    scores = np.concatenate(chunks)
    return scores.compress(~np.isnan(scores))
