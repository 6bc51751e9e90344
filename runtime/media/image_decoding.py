"""Parsing and opening image cells."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, JpegImagePlugin

from mmedge.runtime.errors import CellError
from mmedge.runtime.media.image_metadata import strip_invalid_metadata
from mmedge.runtime.media.references import InMemoryImage, Media, open_media_file, parse_file_cell
from mmedge.runtime.media.signal_decoding import is_array_like
from mmedge.runtime.system.threads import get_worker_count
from mmedge.runtime.tables.columns import PathTemplate

_MAX_CHANNEL_COUNT = 4


def parse_image_cell(
    cell: object, media_root: Path | None, path_template: PathTemplate | None = None
) -> Media | None:
    if is_array_like(cell):
        return InMemoryImage(_convert_array_to_image(cell))
    if isinstance(cell, JpegImagePlugin.JpegImageFile) and cell.tile and not cell.tell():
        # The JPEG is not decoded yet. Using its path lets it be decoded at reduced size.
        path = Path(os.fsdecode(cell.filename))
        if path.is_file():
            return path
    if isinstance(cell, Image.Image):
        return InMemoryImage(cell)
    return parse_file_cell(cell, media_root, path_template)


def _convert_array_to_image(cell: Any) -> Image.Image:
    """Floats are rejected, since their scale could be 0 to 1, 0 to 255, or standardized."""
    try:
        pixels = np.asarray(cell)
    except (TypeError, RuntimeError) as error:  # A tensor on a GPU, or with a gradient.
        raise CellError(f"the image cannot be converted to an array: {error}") from None
    shape = list(pixels.shape)
    if len(shape) == 3 and shape[0] in (1, 3, 4) and shape[2] > _MAX_CHANNEL_COUNT:
        pixels = np.moveaxis(pixels, 0, 2)  # PyTorch's [channels, height, width].
    if len(shape) == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_gray = pixels.ndim == 2 and pixels.dtype.name in ("uint8", "uint16")
    is_color = (
        pixels.ndim == 3 and pixels.dtype == np.uint8 and pixels.shape[2] <= _MAX_CHANNEL_COUNT
    )
    if not (is_gray or is_color) or not pixels.size:
        raise CellError(
            f"the image array is {pixels.dtype} of shape {shape}; expected uint8 from 0 to 255, "
            "of shape [height, width, 3]"
        )
    return Image.fromarray(pixels)


@contextmanager
def open_image(media: Media, min_side: int | None = None) -> Iterator[Image.Image]:
    """Read the header, and with `min_side` also the pixels, which a JPEG reduces to that size."""
    if isinstance(media, InMemoryImage):
        try:
            if 0 in media.image.size:
                raise ValueError("it has no pixels")
            if min_side:
                media.image.load()
            yield media.image
        except CellError:
            raise
        except Exception as error:  # On a corrupt file, a decoder can raise almost any exception.
            raise CellError(f"the cell cannot be decoded as an image: {error}") from None
        return
    with open_media_file(media, "an image") as file:
        try:
            image = _read_image_file(file, min_side, isinstance(media, Path))
        except (OSError, ValueError, SyntaxError):
            if (content := strip_invalid_metadata(file)) is None:
                raise
            image = _read_image_file(io.BytesIO(content), min_side, is_path=False)
        with image:
            yield image


def _read_image_file(file: IO[bytes], min_side: int | None, is_path: bool) -> Image.Image:
    if file.read(8)[4:] == b"ftyp":
        _register_heif_plugin()
    file.seek(0)
    image = Image.open(file)
    # Pillow executes EPS with Ghostscript, and an IPTC file can embed EPS.
    if image.format in ("EPS", "IPTC") and not is_path:
        raise ValueError(f"{image.format} is read only from a path")
    if min_side:
        # For HEIF, `draft` would select the embedded thumbnail, which is another encoding.
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            image.draft(None, (min_side, min_side))
        image.load()
    return image


@cache
def _register_heif_plugin() -> None:
    import pillow_heif

    Image.init()  # Pillow's AVIF plugin must precede it: both accept the brand "mif1".
    pillow_heif.register_heif_opener(decode_threads=get_worker_count())
