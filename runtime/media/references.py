"""Hashable references to undecoded media: a path, embedded bytes, or an in-memory object."""

import base64
import hashlib
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path, PureWindowsPath
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError, MmedgeError, format_value
from mmedge.runtime.media.path_resolution import resolve_media_path
from mmedge.runtime.media.spool import SpooledBytes
from mmedge.runtime.system.atomic_files import compute_checksum
from mmedge.runtime.tables.columns import PathTemplate
from mmedge.runtime.tables.value_parsing import is_missing

_DATA_URL_PREFIX = re.compile(r"\Adata:[\w/+.-]*;base64,")


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """A PIL image, compared by identity so that two threads never decode the same object."""

    image: Image.Image

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InMemoryImage) and self.image is other.image

    def __hash__(self) -> int:
        return id(self.image)


@dataclass(frozen=True, slots=True)
class InMemorySignal:
    """A vector or a time series, compared by content."""

    array: Array = field(compare=False)
    sha256: bytes = field(init=False)

    def __post_init__(self) -> None:
        # Hashed as float32, because file formats differ in the last digits of a float64.
        with np.errstate(over="ignore"):
            content = str(self.array.shape).encode() + self.array.astype(np.float32).tobytes()
        object.__setattr__(self, "sha256", hashlib.sha256(content).digest())


@dataclass(frozen=True, slots=True)
class InMemoryAudio:
    """Mono float32 samples, compared by content."""

    samples: Array = field(compare=False)
    sample_rate: int
    sha256: bytes = field(init=False)

    def __post_init__(self) -> None:
        content = self.sample_rate.to_bytes(4) + self.samples.tobytes()
        object.__setattr__(self, "sha256", hashlib.sha256(content).digest())


type Media = Path | bytes | SpooledBytes | InMemoryImage | InMemorySignal | InMemoryAudio


def parse_file_cell(
    cell: object, media_root: Path | None, path_template: PathTemplate | None = None
) -> Media | None:
    """Parse a cell that holds a file's path or its content. Return None if it is missing.

    With `path_template`, a string or a number is an id to insert into the template. If `media_root`
    is None, no cell is a path, and a string is the file's content in base64.
    """
    if isinstance(cell, Mapping):  # The {bytes, path} struct of Hugging Face `datasets`.
        cell = cell.get("bytes") or cell.get("path")
    if is_missing(cell):
        return None
    if media_root is None:
        return cell if isinstance(cell, bytes) else _decode_base64(cell)
    if path_template and isinstance(cell, str | Real):
        # pandas converts an integer column with missing values to floats, such as 123.0.
        cell = str(cell).strip().removesuffix(".0").join(path_template)
    if isinstance(cell, SpooledBytes):
        return cell
    if isinstance(cell, bytes | bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, str | os.PathLike):
        return resolve_media_path(str(cell), media_root)
    raise CellError(f"{format_value(cell)} is not a path or the content of a file")


def _decode_base64(cell: object) -> bytes:
    if isinstance(cell, str):
        with suppress(ValueError):
            return base64.b64decode("".join(_DATA_URL_PREFIX.sub("", cell).split()), validate=True)
    raise CellError(
        f"{format_value(cell)} is not a file's content in base64; no path or URL is read"
    )


@contextmanager
def open_media_file(media: Media, expected_format: str) -> Iterator[IO[bytes]]:
    """Open `media` for reading. Decoders are lazy, so errors in the block become `CellError`."""
    subject = format_value(str(media), 200) if isinstance(media, Path) else "the cell"
    try:
        if isinstance(media, InMemoryImage | InMemorySignal | InMemoryAudio):
            raise ValueError("it is not a file")
        if isinstance(media, Path) and not stat.S_ISREG(media.stat().st_mode):
            raise ValueError("it is not a regular file")  # A pipe or a device may never reach EOF.
        with media.open("rb") if isinstance(media, Path) else io.BytesIO(bytes(media)) as file:
            yield file
    except FileNotFoundError:
        hint = "see --media-root"
        if PureWindowsPath(str(media)).drive and os.name != "nt":
            hint = "it is a Windows path; pass a copy of one of its directories as --media-root"
        raise CellError(f"{subject} does not exist ({hint})") from None
    except UnidentifiedImageError:
        if subject.lower().endswith((".dcm'", ".dicom'")):
            raise CellError(
                f"{subject} is DICOM, which is not supported; convert it to PNG"
            ) from None
        raise CellError(f"{subject} is not an image in a supported format") from None
    except (MmedgeError, CellError):
        raise
    except Exception as error:  # On a corrupt file, a decoder can raise almost any exception.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise CellError(f"{subject} cannot be decoded as {expected_format}: {reason}") from None


def compute_content_hash(media: Media) -> bytes:
    """Return a SHA-256 digest that is equal for a file, a renamed copy and its embedded bytes."""
    if isinstance(media, SpooledBytes | InMemorySignal | InMemoryAudio):
        return media.sha256
    try:
        if isinstance(media, InMemoryImage):
            return hashlib.sha256(media.image.tobytes()).digest()
        if isinstance(media, bytes):
            return hashlib.sha256(media).digest()
        return bytes.fromhex(compute_checksum(media)) if media.is_file() else b""
    except Exception:  # Decoding reports the failure as the row's error.
        return b""
