"""A column of vectors, or of time series with one or more channels."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.errors import CellError
from mmedge.runtime.media.references import Media
from mmedge.runtime.media.signal_decoding import read_signal
from mmedge.runtime.preprocessing.buckets import (
    BucketLimit,
    PreparedBranch,
    decode_cells,
    split_into_buckets,
)
from mmedge.runtime.preprocessing.frames import FRAME_PAD_MULTIPLE, prepare_frames
from mmedge.runtime.row_warnings import RowWarning, WarningCause
from mmedge.runtime.tables.row_batch import RowBatch

_MAX_Z_SCORE = 20.0

# A vector is one time step. A series is [steps, channels], or its transpose with "channels first".
type SignalLayout = Literal["vector", "steps first", "channels first"]


class SignalRecipe(Record):
    kind: Literal["signal"] = "signal"
    column: str
    shape: SignalLayout
    centres: list[float]  # By channel: values are standardized as (value - centre) / spread.
    spreads: list[float]
    marks: bool  # Whether each channel gets a missing-value indicator channel.
    stride: int = 1  # Time steps per frame.
    max_frames: int = 1
    shortest: int | None = None  # The minimum frame count, for an encoder that gets no padding.
    fixed: bool = False  # Whether each series must have exactly `max_frames` steps.
    # A cell is far outside the training range if one of its absolute z-scores exceeds the first,
    # or if all its absolute values are below the second.
    max_expected_z_score: float = 128.0
    min_expected_peak: float = 0.0

    @property
    def input_columns(self) -> list[str]:
        return [self.column]

    @property
    def feature_count(self) -> int:
        """The number of values per frame."""
        return len(self.centres) * (1 + self.marks) * self.stride

    def load_preprocessor(self, model_directory: Path) -> "SignalPreprocessor":
        return SignalPreprocessor(self)


def reshape_to_steps(array: Array, layout: SignalLayout) -> Array:
    """Reshape to [steps, channels]."""
    if layout == "vector":
        return array.reshape(1, -1)
    return (
        array.T if layout == "channels first" and array.ndim == 2 else array.reshape(len(array), -1)
    )


def compute_z_scores(steps: Array, centers: Array, scales: Array) -> Array:
    """A value that is not finite has a z-score of 0."""
    return np.where(np.isfinite(steps), (steps - centers) / scales, 0)


def compute_peak(values: Array, axis: int | None = None) -> Array:
    """The maximum absolute value, ignoring NaN."""
    peak: Array = np.fmax.reduce(np.abs(values), axis)
    return peak


class SignalPreprocessor:
    def __init__(self, recipe: SignalRecipe) -> None:
        self.recipe = recipe
        self._centers, self._scales = np.array(recipe.centres), np.array(recipe.spreads)

    def prepare_inputs(self, row_batch: RowBatch, limit: BucketLimit) -> PreparedBranch:
        recipe, cells = self.recipe, row_batch.columns[self.recipe.column]
        if recipe.shape != "vector":
            return prepare_frames(
                recipe.column, cells, self._read_frames, limit, recipe.shortest, recipe.max_frames
            )
        arrays, index, errors = decode_cells(
            recipe.column, cells, self._read_steps, use_threads=False
        )
        vectors = np.concatenate([np.empty((0, len(self._centers))), *arrays])
        features, is_out_of_range = self._standardize_steps(vectors, cell_axis=1)
        buckets = split_into_buckets({"numbers": features}, limit.max_rows)
        prepared = PreparedBranch(index, buckets, errors)
        if np.count_nonzero(is_out_of_range):
            warning = RowWarning(recipe.column, WarningCause.OUT_OF_RANGE)
            prepared.warnings[warning] = np.flatnonzero(np.append(False, is_out_of_range)[index])
        return prepared

    def _read_steps(self, media: Media) -> Array:
        array, recipe = read_signal(media), self.recipe
        steps = reshape_to_steps(array, recipe.shape)
        channel_count, length = len(recipe.centres), recipe.max_frames if recipe.fixed else "any"
        if steps.shape[1] != channel_count or length not in ("any", len(steps)):
            shapes = {
                "steps first": f"{length}, {channel_count}",
                "channels first": f"{channel_count}, {length}",
            }
            expected = shapes.get(recipe.shape, channel_count)
            raise CellError(f"its shape is {list(array.shape)}; expected [{expected}]")
        return steps

    def _read_frames(self, media: Media) -> tuple[Array, list[WarningCause]]:
        steps, stride = self._read_steps(media), self.recipe.stride
        values, is_out_of_range = self._standardize_steps(steps[: self.recipe.max_frames * stride])
        padded = np.pad(values, ((0, -len(values) % stride), (0, 0))) if stride > 1 else values
        causes = [WarningCause.TRUNCATED] if len(values) < len(steps) else []
        causes += [WarningCause.OUT_OF_RANGE] if is_out_of_range else []
        return padded.reshape(-1, self.recipe.feature_count), causes

    def _standardize_steps(self, steps: Array, cell_axis: int | None = None) -> tuple[Array, Array]:
        """Return the features, and whether each cell is far outside the training range.

        A cell is all of `steps`, or with `cell_axis=1` each of its rows.
        """
        recipe, z_scores = self.recipe, compute_z_scores(steps, self._centers, self._scales)
        is_too_large = compute_peak(z_scores, cell_axis) > recipe.max_expected_z_score
        is_too_small = compute_peak(steps, cell_axis) < recipe.min_expected_peak
        z_scores = z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        features = np.hstack([z_scores, ~np.isfinite(steps)]) if recipe.marks else z_scores
        return features.astype(np.float32), is_too_large | is_too_small

    def generate_cells(self, rng: np.random.Generator, row_count: int) -> dict[str, list[Any]]:
        recipe = self.recipe

        def generate_signal() -> Array:
            frame_count = (
                max(recipe.shortest, 4 * FRAME_PAD_MULTIPLE)
                if recipe.shortest
                else int(rng.integers(2 * FRAME_PAD_MULTIPLE + 1, 4 * FRAME_PAD_MULTIPLE))
            )
            frame_count = recipe.max_frames if recipe.fixed else min(recipe.max_frames, frame_count)
            noise = rng.standard_normal((frame_count * recipe.stride, len(self._centers)))
            steps: Array = self._centers + self._scales * noise
            by_layout: dict[SignalLayout, Array] = {"vector": steps[0], "channels first": steps.T}
            return by_layout.get(recipe.shape, steps)

        return {recipe.column: [generate_signal() for _ in range(row_count)]}
