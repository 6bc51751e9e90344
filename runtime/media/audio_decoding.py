"""Parsing audio cells, and decoding them to the mean of the channels that FFmpeg gives."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError
from mmedge.runtime.media.audio_samples import (
    check_amplitude,
    check_sample_rate,
    mix_to_mono,
    parse_samples,
)
from mmedge.runtime.media.containers import open_container, select_stream
from mmedge.runtime.media.references import InMemoryAudio, Media, open_media_file, parse_file_cell
from mmedge.runtime.tables.columns import PathTemplate

# A clip of nominally 30 seconds is often a few codec frames longer. That is not a truncation.
_LENGTH_TOLERANCE = 1.01
_MIN_DECODED_FRACTION = 0.99  # Of the declared duration, if some packets were invalid.
_LOSSLESS_DTYPES = {"PCM_16": "int16", "PCM_24": "float32", "PCM_32": "float32", "FLOAT": "float32"}
_MAX_SINGLE_READ_SAMPLES = 1 << 24

type _Block = tuple[int, Array]  # A sample rate, and mono float32 samples.


def is_decoded_audio(cell: Any) -> bool:
    """Whether `cell` is (samples, rate) or the decoded dict of Hugging Face `datasets`."""
    if isinstance(cell, Mapping):
        return cell.get("array") is not None
    return (
        isinstance(cell, tuple)
        and len(cell) == 2
        and hasattr(cell[0], "__len__")
        and np.isscalar(cell[1])
    )


def parse_audio_cell(
    cell: Any, media_root: Path | None, path_template: PathTemplate | None = None
) -> Media | None:
    if is_decoded_audio(cell):
        if isinstance(cell, tuple):
            return parse_samples(*cell)
        return parse_samples(cell["array"], cell.get("sampling_rate"))
    if isinstance(cell, np.ndarray | list | tuple):
        raise CellError("the samples have no sample rate; pass the tuple (samples, rate)")
    return parse_file_cell(cell, media_root, path_template)


def read_audio(
    media: Media, target_rate: int | None, max_seconds: float
) -> tuple[Array, int, bool]:
    """Return (samples, sample rate, is truncated). If `target_rate` is None, do not resample."""
    if isinstance(media, InMemoryAudio):
        return _join_blocks([(media.sample_rate, media.samples)], target_rate, max_seconds)
    with open_media_file(media, "audio") as file:
        blocks = _read_with_libsndfile(file, _LENGTH_TOLERANCE * max_seconds)
        if blocks is None:
            with _open_audio_stream(file) as stream:
                blocks = _take_seconds(_decode_stream(stream), _LENGTH_TOLERANCE * max_seconds)
        if not blocks:
            raise ValueError("it has no samples")
        return _join_blocks(blocks, target_rate, max_seconds)


def check_audio_header(media: Media) -> None:
    """Raise `CellError` if the header alone shows that `read_audio` would."""
    if not isinstance(media, InMemoryAudio):
        with open_media_file(media, "audio") as file:
            if _read_with_libsndfile(file, 0) is None:
                with _open_audio_stream(file):
                    pass


def _read_with_libsndfile(file: IO[bytes], max_seconds: float) -> list[_Block] | None:
    """A fast path for lossless WAV and FLAC. On a short clip, FFmpeg takes twice as long.

    Returns None for any other file, and if the header's length is missing or wrong.
    """
    import soundfile

    if file.read(4) not in (b"RIFF", b"fLaC"):
        return None
    file.seek(0)
    with suppress(soundfile.SoundFileError), soundfile.SoundFile(file) as audio:
        check_sample_rate(sample_rate := audio.samplerate)
        frame_count = min(audio.frames, int(max_seconds * sample_rate) + 1)
        dtype = _LOSSLESS_DTYPES.get(audio.subtype)
        if dtype and 0 < frame_count * audio.channels <= _MAX_SINGLE_READ_SAMPLES:
            samples = audio.read(frame_count, dtype, always_2d=True)
            if len(samples) == frame_count:
                return [(sample_rate, mix_to_mono(samples.T))]
    return None


@contextmanager
def _open_audio_stream(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    with open_container(file) as container:
        if (stream := select_stream(container, "audio")) is None:
            raise ValueError("it has no audio stream")
        yield stream


def _decode_stream(stream: Any) -> Iterator[_Block]:
    """Skip invalid packets, such as a tag between two MP3 frames, unless samples are lost."""
    from av.error import InvalidDataError

    decoded_seconds, has_invalid_packets = 0.0, False
    for packet in stream.container.demux(stream):
        try:
            frames = packet.decode()
        except InvalidDataError:
            has_invalid_packets = True
            continue
        for frame in frames:
            check_sample_rate(frame.sample_rate)
            channels = frame.to_ndarray()
            if not frame.format.is_planar:
                channels = channels.reshape(frame.samples, -1).T
            decoded_seconds += frame.samples / frame.sample_rate
            yield frame.sample_rate, mix_to_mono(channels)
    if has_invalid_packets and stream.container.duration_estimation_method != "bitrate":
        declared_seconds = float((stream.duration or 0) * stream.time_base)
        if decoded_seconds < _MIN_DECODED_FRACTION * declared_seconds:
            raise ValueError(
                f"it is damaged, and only {decoded_seconds:.2f} of its {declared_seconds:.2f} "
                "seconds are readable"
            )


def _take_seconds(blocks: Iterable[_Block], max_seconds: float) -> list[_Block]:
    """Return the blocks up to and including the first that ends after `max_seconds`."""
    taken, seconds = [], 0.0
    for sample_rate, samples in blocks:
        taken.append((sample_rate, samples))
        if (seconds := seconds + len(samples) / sample_rate) > max_seconds:
            break
    return taken


def _join_blocks(
    blocks: list[_Block], target_rate: int | None, max_seconds: float
) -> tuple[Array, int, bool]:
    """The sample rate can change within a stream, as when MP3 files were concatenated."""
    import soxr

    target_rate, segments, seconds = target_rate or blocks[0][0], [], 0.0
    for sample_rate, group in groupby(blocks, itemgetter(0)):
        samples = np.concatenate([samples for _, samples in group])
        segment = samples[: max(0, round((max_seconds - seconds) * sample_rate))]
        seconds += len(samples) / sample_rate
        check_amplitude(segment)
        if sample_rate != target_rate:
            segment = soxr.resample(segment, sample_rate, target_rate)
        segments.append(segment)
    return np.concatenate(segments), target_rate, seconds > _LENGTH_TOLERANCE * max_seconds
