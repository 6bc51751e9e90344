"""Parsing and decoding vectors and time series: a list, an array, "[1, 2]", or a `.npy` file."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError, format_value
from mmedge.runtime.media.references import InMemorySignal, Media, open_media_file, parse_file_cell
from mmedge.runtime.tables.columns import PathTemplate

MAX_SIGNAL_SIZE = 1 << 24  # Elements in one cell.
_WHITESPACE_SEPARATOR = re.compile(r"(?<=[\w.\]])\s+(?=[\w.\[+-])")  # NumPy prints no commas.
_NUMBER_TOKEN = re.compile(r"[^\s,\[\]]+")


def is_list_literal(cell: Any) -> bool:
    return isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] == "[]"


def is_array_like(cell: Any) -> bool:
    """Whether `cell` is a NumPy array, a PyTorch tensor or a pandas series, and no scalar."""
    return hasattr(cell, "__array__") and bool(getattr(cell, "ndim", 0))


def parse_signal_cell(
    cell: Any, media_root: Path | None, path_template: PathTemplate | None = None
) -> Media | None:
    if is_list_literal(cell):
        cell = _parse_list_literal(cell)
    if not isinstance(cell, list | tuple) and not is_array_like(cell):
        return parse_file_cell(cell, media_root, path_template)
    try:
        array = convert_to_array(cell)
        if array.dtype.kind == "O":  # It has None elements, or is a pandas array of arrays.
            array = np.array(array.tolist(), np.float32)
        _validate_array(array)
    except CellError:
        raise
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise CellError(f"{format_value(cell)} is not a rectangular array of numbers") from None
    return InMemorySignal(array) if array.size else None


def convert_to_array(values: Any) -> Array:
    """Like `np.asarray`, but rejects strings first: NumPy pads each to the longest one's size."""

    def reject_strings(items: Any) -> None:
        types = set(map(type, items))
        if types & {str, bytes}:
            raise TypeError("it contains strings")
        for item in items if types & {list, tuple} else ():
            reject_strings(item if isinstance(item, list | tuple) else ())

    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        values = np.ma.filled(values.astype(np.float32), np.nan)  # `asarray` drops the mask.
    reject_strings([values])
    return np.asarray(values)


def _parse_list_literal(text: str) -> Any:
    if len(text) > MAX_SIGNAL_SIZE:
        raise CellError(f"it has {len(text):,} characters, and the limit is {MAX_SIGNAL_SIZE:,}")

    def format_json_number(token: re.Match[str]) -> str:
        return "NaN" if token[0] in ("null", "None") else json.dumps(float(token[0]))

    try:
        comma_separated = _WHITESPACE_SEPARATOR.sub(",", text)
        return json.loads(_NUMBER_TOKEN.sub(format_json_number, comma_separated))
    except (ValueError, RecursionError):
        raise CellError(
            f"{format_value(text)} is not a list of numbers, such as [0.5, 2]"
        ) from None


def _validate_array(array: Array) -> None:
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise ValueError(f"it has dtype {array.dtype} and shape {array.shape}")
    if array.size > MAX_SIGNAL_SIZE:
        raise CellError(f"it has {array.size:,} elements, and the limit is {MAX_SIGNAL_SIZE:,}")


def read_signal(media: Media) -> Array:
    """Return float32 [length] or [rows, columns]. Further axes are flattened into the columns."""
    array = media.array if isinstance(media, InMemorySignal) else _read_npy(media)
    with np.errstate(over="ignore"):
        return np.asarray(array if array.ndim == 1 else array.reshape(len(array), -1), np.float32)


def _read_npy(media: Media) -> Array:
    """Validate the header's dtype and shape before the array is allocated."""
    with open_media_file(media, "a .npy array") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        _validate_array(
            np.broadcast_to(np.zeros((), dtype if dtype.kind in "biuf" else "S"), shape)
        )
        file.seek(0)
        array = np.lib.format.read_array(file, allow_pickle=False)
        if not array.size:
            raise ValueError("it is empty")
        return array
