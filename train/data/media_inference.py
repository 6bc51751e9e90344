"""Inferring whether a column holds media, and of which kind."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from mmedge.runtime.errors import CellError
from mmedge.runtime.media.audio_decoding import is_decoded_audio, read_audio
from mmedge.runtime.media.references import InMemoryImage, Media, open_media_file, parse_file_cell
from mmedge.runtime.media.signal_decoding import is_array_like, is_list_literal, parse_signal_cell
from mmedge.runtime.media.video_decoding import detect_image_type, open_video
from mmedge.runtime.tables.columns import ColumnKind

type _CellKind = ColumnKind | Literal["animation", "unsupported file"]

_SAMPLE_SIZE = 200
_MIN_DISTINCT_FILE_FRACTION = 0.25  # Fewer files, such as each row's source table, are categories.
# For a file that is missing, damaged or unsupported. Every other file is known by its content.
_SUFFIXES: dict[ColumnKind, str] = {
    "video": "3g2 3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv webm wmv",
    "audio": "aac ac3 aif aifc aiff amr ape caf flac m4a m4b mid mka mp2 mp3 oga ogg opus sph w64 "
    "wav weba wma wv",
    "signal": "npy npz",
    "image": "arw cr2 cr3 dcm dicom dng exr heic heif hif jxl nef nii orf raf rw2 svg svs",
}
_KINDS_BY_SUFFIX = {suffix: kind for kind, text in _SUFFIXES.items() for suffix in text.split()}


def infer_media_kind(cells: Sequence[Any], media_root: Path) -> ColumnKind | None:
    """Return the kind of most of the non-missing `cells`, or None if under half are media.

    Files in an unsupported format count as images. Validation then stops training with their
    column and paths, which would otherwise be excluded as ids or learned as text.
    """
    sample = cells[:: 1 + len(cells) // _SAMPLE_SIZE]
    counts = Counter(_detect_cell_kind(cell, media_root) for cell in sample)
    unsupported_count = counts.pop("unsupported file", 0)
    if unsupported_count:
        is_category = len(set(map(str, sample))) < _MIN_DISTINCT_FILE_FRACTION * len(sample)
        counts[None] += unsupported_count if is_category else 0
    if counts.pop(None, 0) > len(sample) / 2:
        return None
    # A video column reads an image as one frame, and an image column an animation's first frame.
    animation_count = counts.pop("animation", 0)
    if (counts["video"] and counts["image"]) or animation_count > counts.total():
        return "video"
    return max(_SUFFIXES, key=lambda kind: (counts[kind], kind == "image"))


def _detect_cell_kind(cell: Any, media_root: Path) -> _CellKind | None:
    if isinstance(cell, Image.Image):
        return _detect_content_kind(InMemoryImage(cell))
    if is_decoded_audio(cell):
        return "audio"
    with suppress(CellError):
        if isinstance(cell, list | tuple) or is_array_like(cell) or is_list_literal(cell):
            dtype_name = str(getattr(cell, "dtype", "")).removeprefix("torch.")
            if dtype_name in ("uint8", "uint16") and cell.ndim in (2, 3):
                return "image"
            return "signal" if parse_signal_cell(cell, media_root) else None
        media = parse_file_cell(cell, media_root)
        if isinstance(media, Path):
            return _detect_path_kind(media, is_url="://" in str(cell))
        return None if media is None else _detect_content_kind(media)
    return None


def _detect_path_kind(path: Path, is_url: bool) -> _CellKind | None:
    is_file = os.path.isfile(path)  # noqa: PTH113 (`Path.is_file` raises if a text is too long.)
    if is_file and (kind := _detect_content_kind(path)):
        return kind
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    kind = "image" if suffix in Image.registered_extensions() else _KINDS_BY_SUFFIX.get(suffix[1:])
    if is_url and kind != "image":  # A URL is never fetched.
        return None
    return kind or ("unsupported file" if is_file else None)


def _detect_content_kind(media: Media) -> _CellKind | None:
    if image_type := detect_image_type(media):
        return "image" if image_type == "still" else "animation"
    with suppress(CellError), open_media_file(media, "a .npy array") as file:
        np.lib.format.read_magic(file)
        return "signal"
    with suppress(CellError), open_video(media) as stream:
        if stream.codec_context.width:
            return "video"
    with suppress(CellError):
        read_audio(media, None, max_seconds=0.01)
        return "audio"
    return None
