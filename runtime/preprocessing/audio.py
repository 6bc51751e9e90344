"""An audio column as a log-mel spectrogram, with a 25 ms window and a 10 ms hop."""

from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.media.audio_decoding import check_audio_header, read_audio
from mmedge.runtime.media.references import Media
from mmedge.runtime.preprocessing.buckets import BucketLimit, PreparedBranch, decode_cells
from mmedge.runtime.preprocessing.frames import prepare_frames
from mmedge.runtime.row_warnings import WarningCause
from mmedge.runtime.tables.row_batch import RowBatch

FRAMES_PER_SECOND = 100


class AudioRecipe(Record):
    kind: Literal["audio"] = "audio"
    column: str
    rate: int  # The sample rate, a multiple of 200.
    mels: int
    highest: float  # The maximum frequency, in Hz.
    decades: float  # The dynamic range below the clip's peak, in log10 of power.
    max_frames: int
    pretrained: bool = False
    shortest: int | None = None  # The minimum frame count, for an encoder that gets no padding.

    @property
    def input_columns(self) -> list[str]:
        return [self.column]

    def load_preprocessor(self, model_directory: Path) -> Self:
        return self

    def prepare_inputs(self, row_batch: RowBatch, limit: BucketLimit) -> PreparedBranch:
        cells = row_batch.columns[self.column]
        return prepare_frames(
            self.column, cells, self.compute_log_mel, limit, self.shortest, self.max_frames
        )

    def find_header_errors(self, row_batch: RowBatch) -> dict[int, str]:
        """Errors by row from the file headers alone, for rows whose clip may never be decoded."""
        cells = row_batch.columns[self.column]
        return decode_cells(self.column, cells, check_audio_header, use_threads=False)[2]

    def compute_log_mel(self, media: Media) -> tuple[Array, list[WarningCause]]:
        """The spectrogram, of shape [frames, mels], and the clip's warnings."""
        samples, _, is_truncated = read_audio(media, self.rate, self.max_frames / FRAMES_PER_SECOND)
        hop_length, window_length = self.rate // FRAMES_PER_SECOND, self.rate // 40
        frame_count = min(self.max_frames, max(1, -(-len(samples) // hop_length)))
        samples = np.pad(samples, (0, window_length))
        samples = np.pad(samples, (window_length // 2, 0), "reflect")
        windows = np.lib.stride_tricks.sliding_window_view(samples, window_length)
        hann_window, mel_filters = _build_filters(self.rate, self.mels, self.highest)
        spectrum = np.fft.rfft(windows[::hop_length][:frame_count] * hann_window)
        power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
        # Not `@`: BLAS would start threads that compete with the model's.
        log_mel = np.log10(np.maximum(np.einsum("tf,mf->tm", power, mel_filters), 1e-10))
        frames = (np.maximum(log_mel, log_mel.max() - self.decades) + 4) / 4
        return frames, [WarningCause.TRUNCATED] if is_truncated else []

    def generate_cells(self, rng: np.random.Generator, row_count: int) -> dict[str, list[Any]]:
        def generate_clip() -> tuple[Array, int]:
            frame_count = max(self.shortest, 60) if self.shortest else rng.integers(35, 60)
            times = np.arange(frame_count * self.rate // FRAMES_PER_SECOND) / self.rate
            chirp = np.sin(2 * np.pi * rng.uniform(0.02, 0.3) * self.rate * times * (1 + times / 4))
            return 0.2 * chirp + 0.01 * rng.standard_normal(len(times)), self.rate

        return {self.column: [generate_clip() for _ in range(row_count)]}


@cache
def _build_filters(sample_rate: int, mel_count: int, max_hz: float) -> tuple[Array, Array]:
    """A periodic Hann window, and area-normalized triangular filters on Slaney's mel scale."""
    window_length, log_step = sample_rate // 40, np.log(6.4) / 27
    max_mel = 15 + np.log(max_hz / 1000) / log_step if max_hz > 1000 else max_hz * 3 / 200
    mels = np.linspace(0, max_mel, mel_count + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
    frequencies = np.fft.rfftfreq(window_length, 1 / sample_rate)
    triangles = [np.interp(frequencies, edges[i : i + 3], [0, 1, 0]) for i in range(mel_count)]
    filters = np.array(triangles) * (2 / (edges[2:] - edges[:-2]))[:, None]
    return np.hanning(window_length + 1)[:-1].astype(np.float32), filters.astype(np.float32)
