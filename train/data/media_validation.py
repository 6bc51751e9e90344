"""Decoding every media cell once before training, to fail early and to collect its metadata."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mmedge.runtime.media.audio_decoding import read_audio
from mmedge.runtime.media.image_color import is_high_bit_depth
from mmedge.runtime.media.image_decoding import open_image
from mmedge.runtime.media.references import Media, compute_content_hash
from mmedge.runtime.media.signal_decoding import read_signal
from mmedge.runtime.media.video_decoding import detect_image_type, read_video_frames
from mmedge.runtime.preprocessing.audio import FRAMES_PER_SECOND
from mmedge.runtime.preprocessing.buckets import decode_cells
from mmedge.runtime.preprocessing.image import VIDEO_FRAME_COUNT
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch

MAX_AUDIO_FRAMES = 120 * FRAMES_PER_SECOND


@dataclass(frozen=True, slots=True)
class MediaInfo:
    content_hash: bytes
    pixel_range: tuple[float, float] | None = None  # Images above 8 bits: minimum and maximum.
    longer_side: int = 0  # Images: max(width, height).
    sample_rate: int = 0  # Audio.
    frame_count: int = 0  # Audio: spectrogram frames.
    shape: tuple[int, ...] = ()  # Signals.


def _inspect_image(media: Media) -> MediaInfo:
    with open_image(media) as image:
        longer_side = max(image.size)
    with open_image(media, min_side=1) as image:
        pixels = np.nan_to_num(np.asarray(image)) if is_high_bit_depth(image) else None
    pixel_range = None if pixels is None else (float(pixels.min()), float(pixels.max()))
    return MediaInfo(compute_content_hash(media), pixel_range, longer_side)


def _inspect_video(media: Media) -> MediaInfo:
    if detect_image_type(media) == "still":
        return _inspect_image(media)
    for _ in read_video_frames(media, VIDEO_FRAME_COUNT):
        pass
    return MediaInfo(compute_content_hash(media))


def _inspect_audio(media: Media) -> MediaInfo:
    samples, sample_rate, _ = read_audio(media, None, MAX_AUDIO_FRAMES / FRAMES_PER_SECOND)
    frame_count = len(samples) * FRAMES_PER_SECOND // sample_rate - 1
    return MediaInfo(compute_content_hash(media), sample_rate=sample_rate, frame_count=frame_count)


def _inspect_signal(media: Media) -> MediaInfo:
    return MediaInfo(compute_content_hash(media), shape=read_signal(media).shape)


_INSPECTORS: dict[str, Callable[[Media], MediaInfo]] = {
    "image": _inspect_image,
    "video": _inspect_video,
    "audio": _inspect_audio,
    "signal": _inspect_signal,
}


def inspect_media(rows: RowBatch, columns: Sequence[ColumnSpec]) -> dict[Media, MediaInfo]:
    """Return the metadata of each decodable cell, and add decoding failures to `rows.errors`."""

    def inspect_cell(kind: str, media: Media) -> tuple[Media, MediaInfo]:
        return media, _INSPECTORS[kind](media)

    media_info: dict[Media, MediaInfo] = {}
    for column in columns:
        if column.kind in _INSPECTORS:
            cells, inspect = rows.columns[column.name], partial(inspect_cell, column.kind)
            items, _, errors = decode_cells(
                column.name, cells, inspect, use_threads=column.kind != "signal"
            )
            media_info.update(items)
            rows.errors = errors | rows.errors
    return media_info
