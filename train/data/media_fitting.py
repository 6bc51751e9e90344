"""Fitting the recipes of images, audio and signals to the training rows."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import TRAIN, VAL
from mmedge.runtime.bundle.privacy import MIN_SHARING_ROWS, round_outward, round_to_scale
from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.media.references import Media
from mmedge.runtime.media.signal_decoding import read_signal
from mmedge.runtime.preprocessing.audio import FRAMES_PER_SECOND, AudioRecipe
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.runtime.preprocessing.signal import (
    SignalLayout,
    SignalRecipe,
    compute_peak,
    compute_z_scores,
    reshape_to_steps,
)
from mmedge.train.data.dataset import Dataset
from mmedge.train.data.media_validation import MAX_AUDIO_FRAMES

log = logging.getLogger(__name__)

_MAX_VECTOR_LENGTH = 4096  # Longer lists of equal length are single-channel time series.
_MAX_FRAME_FEATURES = 16_384
_MAX_MEDIAN_FRAMES = 128  # If the median series is longer, several steps are stacked per frame.
_MIN_SERIES_FRAMES, _MAX_SERIES_FRAMES = 1024, 4096
_MIN_AUDIO_FRAMES = 30 * FRAMES_PER_SECOND
_LENGTH_MARGIN = 1.25  # New rows can be longer than any in training.
_ORDINARY_QUANTILE = 0.995  # Rows past it may get a warning.
# How far outside the range of ordinary rows a signal must be to get a warning.
_Z_SCORE_MARGIN, _PEAK_MARGIN, _MIN_Z_SCORE_LIMIT = 2, 16, 8
_STATISTICS_SAMPLE_SIZE = 5000
_LAYOUT_DESCRIPTIONS = {
    "vector": "vectors",
    "steps first": "[steps, channels]",
    "channels first": "[channels, steps]",
}


def fit_pixel_range(recipe: ImageRecipe, dataset: Dataset) -> ImageRecipe:
    """Fit the black and white levels of images above 8 bits, such as 12-bit X-rays in uint16."""
    cells = (dataset.rows.columns[recipe.column][row] for row in dataset.get_split_indices(TRAIN))
    ranges = [
        extremes for cell in cells if cell and (extremes := dataset.media_info[cell].pixel_range)
    ]
    if not ranges:
        return recipe
    black, white = min(0.0, *(low for low, _ in ranges)), max(high for _, high in ranges)
    white = 2.0 ** math.ceil(math.log2(white + 1)) - 1 if white > 1 else 1.0
    black = black and round_outward(black, white)[0]
    return recipe.model_copy(update={"deep_range": (black, white)})


def _get_training_cells(dataset: Dataset, column: str) -> list[Media]:
    cells = dataset.rows.columns[column]
    if training_cells := [cells[row] for row in dataset.get_split_indices(TRAIN) if cells[row]]:
        return training_cells
    raise MmedgeError(f"No training row has a value in {column!r}. Exclude it with --ignore.")


def fit_audio_recipe(dataset: Dataset, column: str, has_custom_encoder: bool) -> AudioRecipe:
    """Use the median sample rate: training would not expose the encoder to higher frequencies."""
    sample_rates = [
        dataset.media_info[cell].sample_rate for cell in _get_training_cells(dataset, column)
    ]
    frame_counts = [
        dataset.media_info[cell].frame_count for cell in dataset.rows.columns[column] if cell
    ]
    sample_rate = int(np.clip(np.median(sample_rates), 4000, 24_000)) // 200 * 200
    if truncated_count := sum(count >= MAX_AUDIO_FRAMES - 1 for count in frame_counts):
        log.info(
            f"{truncated_count:,} of {len(frame_counts):,} clips of {column!r} are truncated to "
            f"{MAX_AUDIO_FRAMES // FRAMES_PER_SECOND} seconds."
        )
    max_frames = np.clip(_LENGTH_MARGIN * max(frame_counts), _MIN_AUDIO_FRAMES, MAX_AUDIO_FRAMES)
    return AudioRecipe(
        column=column,
        rate=sample_rate,
        mels=64 if sample_rate >= 16_000 else 40,
        highest=0.45 * sample_rate,  # Resampling attenuates the top 10% of the band.
        decades=6,
        max_frames=int(max_frames),
        shortest=max(1, min(frame_counts)) if has_custom_encoder else None,
    )


def fit_signal_recipe(dataset: Dataset, column: str, has_custom_encoder: bool) -> SignalRecipe:
    """A custom encoder receives each series without padding, stacking or missing-value flags."""
    training_cells = _get_training_cells(dataset, column)
    shapes = [dataset.media_info[cell].shape for cell in dataset.rows.columns[column] if cell]
    layout = _infer_signal_layout(column, set(shapes))
    log.info(f"Reading {column!r} as {_LAYOUT_DESCRIPTIONS[layout]}.")
    lengths = [shape[-1 if layout == "channels first" else 0] for shape in shapes]
    means, stds, has_missing_values = _compute_channel_statistics(training_cells, layout)
    scales = np.where(stds > 1e-6 * np.abs(means), stds, 1)
    max_z_score, min_peak = _fit_expected_range(dataset, column, layout, means, scales)
    is_series = layout != "vector"
    is_strided = is_series and not has_custom_encoder
    is_unpadded = is_series and has_custom_encoder
    stride = _select_stride(lengths) if is_strided else 1
    is_fixed_length = is_unpadded and len(set(lengths)) == 1
    max_frames = math.ceil(max(lengths) / stride)
    if not is_fixed_length:
        max_frames = int(
            np.clip(_LENGTH_MARGIN * max_frames, _MIN_SERIES_FRAMES, _MAX_SERIES_FRAMES)
        )
    recipe = SignalRecipe(
        column=column,
        shape=layout,
        centres=means.tolist(),
        spreads=scales.tolist(),
        marks=has_missing_values and not has_custom_encoder,
        stride=stride,
        max_frames=max_frames if is_series else 1,
        shortest=min(max_frames, *lengths) if is_unpadded else None,
        fixed=is_fixed_length,
        max_expected_z_score=max_z_score,
        min_expected_peak=min_peak,
    )
    if recipe.feature_count > _MAX_FRAME_FEATURES:
        raise MmedgeError(
            f"{column!r} has {recipe.feature_count:,} values per frame, and the limit is "
            f"{_MAX_FRAME_FEATURES:,}. Use fewer channels or a lower sample rate."
        )
    return recipe


def _select_stride(lengths: Sequence[int]) -> int:
    """Return the steps per frame with which the median series is short, and long ones fit."""
    long_length = _LENGTH_MARGIN * np.quantile(lengths, _ORDINARY_QUANTILE)
    return math.ceil(max(np.median(lengths) / _MAX_MEDIAN_FRAMES, long_length / _MAX_SERIES_FRAMES))


def _fit_expected_range(
    dataset: Dataset, column: str, layout: SignalLayout, means: Array, scales: Array
) -> tuple[float, float]:
    """Return a maximum z-score and a minimum peak. As powers of two, they reveal no row's value.

    Validation rows count separately: a channel that is nearly constant in the training rows has
    larger z-scores in any others.
    """
    max_z_score, min_peak = float(_MIN_Z_SCORE_LIMIT), math.inf
    for split in (TRAIN, VAL):
        cells = [dataset.rows.columns[column][row] for row in dataset.get_split_indices(split)]
        extremes = [
            (compute_peak(compute_z_scores(steps, means, scales)), compute_peak(steps))
            for steps in _sample_steps([cell for cell in cells if cell], layout)
        ]
        if extremes:
            z_scores, peaks = np.nan_to_num(extremes).T
            z_score = np.quantile(z_scores, _ORDINARY_QUANTILE, method="higher")
            peak = np.quantile(peaks, 1 - _ORDINARY_QUANTILE, method="lower")
            max_z_score = max(max_z_score, _Z_SCORE_MARGIN * float(z_score))
            min_peak = min(min_peak, float(peak) / _PEAK_MARGIN)
    min_peak = min_peak and 2.0 ** math.floor(math.log2(min_peak))
    return 2.0 ** math.ceil(math.log2(max_z_score)), min_peak


def _sample_steps(cells: Sequence[Media], layout: SignalLayout) -> Iterator[Array]:
    """Yield evenly spaced cells as float64 [steps, channels]."""
    for cell in cells[:: 1 + len(cells) // _STATISTICS_SAMPLE_SIZE]:
        yield reshape_to_steps(read_signal(cell), layout).astype(np.float64)


def _compute_channel_statistics(
    cells: Sequence[Media], layout: SignalLayout
) -> tuple[Array, Array, bool]:
    """Return each channel's mean and standard deviation, and whether any value is not finite."""
    sums, squared_sums, finite_counts, step_count = np.zeros(1), np.zeros(1), np.zeros(1), 0
    for steps in _sample_steps(cells, layout):
        is_finite = np.isfinite(steps)
        values = np.where(is_finite, steps, 0)
        sums = sums + values.sum(axis=0)
        squared_sums = squared_sums + np.square(values).sum(axis=0)
        finite_counts = finite_counts + is_finite.sum(axis=0)
        step_count += len(values)
    means = sums / finite_counts.clip(min=1)
    stds = np.sqrt((squared_sums / finite_counts.clip(min=1) - means**2).clip(min=0))
    # Exact statistics of a sparse channel would reveal its few values.
    means = np.where(finite_counts < MIN_SHARING_ROWS, 0, round_to_scale(means, stds / 10))
    return means, round_to_scale(stds, stds / 10), bool((finite_counts < step_count).any())


def _infer_signal_layout(column: str, shapes: set[tuple[int, ...]]) -> SignalLayout:
    match list(shapes):
        case [(length,)] if length <= _MAX_VECTOR_LENGTH:
            return "vector"
        # Matches 12 ECG leads of 5,000 samples, but not 50 word embeddings of 768 dimensions.
        case [(row_count, column_count)] if column_count >= 32 * row_count > 32:
            return "channels first"
    if len({(*shape, 1)[1] for shape in shapes}) == 1:
        return "steps first"
    if len({shape[0] if len(shape) == 2 else 1 for shape in shapes}) == 1:
        return "channels first"
    raise MmedgeError(
        f"The cells of {column!r} have the shapes {format_value(sorted(map(list, shapes)))}. "
        "Expected [steps, channels], with the same channels in every row."
    )
