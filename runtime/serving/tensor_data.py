"""The data of the Open Inference Protocol's tensors, as JSON values or in binary."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import format_value
from mmedge.runtime.tables.columns import MEDIA_KINDS

_LENGTH_PREFIX = struct.Struct("<I")  # Before each element of BYTES.
_DTYPES = {"BOOL": np.dtype("?")} | {
    f"{name}{bits}": np.dtype(f"<{code}{bits // 8}")
    for name, code, min_bits in (("UINT", "u", 8), ("INT", "i", 8), ("FP", "f", 16))
    for bits in (8, 16, 32, 64)
    if bits >= min_bits
}
_JSON_TYPES: dict[str, set[type]] = {"f": {int, float, type(None)}, "b": {bool}}
_NULL_VALUES = {"BYTES": "", "INT64": 0, "BOOL": False}  # It is NaN for a float.
_CHUNK_SIZE = 1 << 16  # NumPy holds the GIL while it converts a list.


def decode_cells(
    datatype: str,
    shape: list[int],
    data: list[Any] | None,
    content: memoryview | None,
    kind: str | None,
) -> Sequence[Any]:
    """One cell per row, from JSON `data` or binary `content`. Raises ValueError.

    `kind` is None for a column that the model does not read.
    """
    if datatype != "BYTES" and datatype not in _DTYPES:
        raise ValueError(
            f"the datatype is {format_value(datatype)}; expected BYTES, FP32 or similar"
        )
    if (content is None) == (data is None):
        raise ValueError("expected either data or binary_data_size")
    row_count, value_count = shape[0], math.prod(shape)
    if kind is None:
        return [None] * row_count
    is_array = kind in MEDIA_KINDS and datatype != "BYTES"
    if value_count != row_count and not is_array:
        raise ValueError(f"its shape is {shape}; expected [rows] or [rows, 1]")
    values: list[Any] | Array
    if content is None:
        values = _flatten_data(data or [], len(shape))
    elif datatype == "BYTES":
        values = [_decode_text(element, kind) for element in _split_elements(content, value_count)]
    else:
        values = np.frombuffer(content, _DTYPES[datatype])
    if len(values) != value_count:
        raise ValueError(f"it has {len(values)} values, and its shape is {shape}")
    if not isinstance(values, list):
        return list(values.reshape(shape)) if is_array else values.tolist()
    if is_array:
        return list(_convert_json_values(values, datatype).reshape(shape))
    if datatype != "BYTES":  # A cell keeps the precision of its JSON, and null is a missing one.
        _convert_json_values([value for value in values if value is not None], datatype)
    return values


def _convert_json_values(values: list[Any], datatype: str) -> Array:
    dtype = _DTYPES[datatype]
    array, allowed_types = np.empty(len(values), dtype), _JSON_TYPES.get(dtype.kind, {int})
    for start in range(0, len(values), _CHUNK_SIZE):
        chunk = values[start : start + _CHUNK_SIZE]
        if not allowed_types.issuperset(map(type, chunk)):
            value = next(value for value in chunk if type(value) not in allowed_types)
            raise ValueError(f"{format_value(value)} is not {datatype}")
        try:
            with np.errstate(over="raise"):
                array[start : start + _CHUNK_SIZE] = chunk
        except (OverflowError, FloatingPointError):
            raise ValueError(f"it has a value outside the range of {datatype}") from None
    return array


def _decode_text(element: bytes, kind: str) -> str | bytes:
    """A media file stays bytes. So does invalid UTF-8, which is then that row's error."""
    if kind not in MEDIA_KINDS or (kind == "signal" and element.startswith(b"[")):
        with suppress(UnicodeDecodeError):
            return element.decode()
    return element


def _flatten_data(data: list[Any], rank: int) -> list[Any]:
    """Data may be flat, or nested as its shape is."""
    for _ in range(rank - 1):
        if all(isinstance(item, list) for item in data):
            data = [value for item in data for value in item]
    return data


def _split_elements(content: memoryview, count: int) -> list[bytes]:
    elements, offset = list[bytes](), 0
    while offset + _LENGTH_PREFIX.size <= len(content) and len(elements) < count:
        start = offset + _LENGTH_PREFIX.size
        offset = start + _LENGTH_PREFIX.unpack_from(content, offset)[0]
        elements.append(bytes(content[start:offset]))
    if offset != len(content):
        raise ValueError(f"expected {count} elements, each with a four-byte length prefix")
    return elements


def iter_values(cells: Sequence[Any], datatype: str, row_shape: list[int]) -> Iterator[Any]:
    """The values in row-major order. Between two of them, another thread can take the GIL."""
    null_value = _NULL_VALUES.get(datatype, math.nan)
    if row_shape:
        return (value for cell in cells for value in cell or [null_value] * row_shape[0])
    return (null_value if cell is None else cell for cell in cells)


def encode_binary(values: Iterable[Any], datatype: str) -> bytes:
    if datatype == "BYTES":
        return b"".join(
            _LENGTH_PREFIX.pack(len(element)) + element for element in map(str.encode, values)
        )
    return np.fromiter(values, _DTYPES[datatype]).tobytes()
