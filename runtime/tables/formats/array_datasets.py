"""Datasets stored as arrays, read as tables: MultiBench pickles and the AV-MNIST directory."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.tables.formats.block_source import (
    Block,
    BlockSource,
    Projection,
    transpose_rows,
)

_DIGIT_NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
_BLOCK_ROWS = 256


def open_array_dataset(path: Path) -> BlockSource | None:
    """Return None if `path` has neither layout."""
    if path.suffix.lower() in (".pkl", ".pickle") and path.is_file():
        return _build_source(partial(_read_multibench, path), ("labels", "positive", "id"))
    if (path / "train_labels.npy").is_file():
        return _build_source(partial(_read_av_mnist, path), ("label",))
    return None


def _build_source(
    read_rows: Callable[[], Iterator[Sequence[Any]]], non_input_columns: Sequence[str]
) -> BlockSource:
    """`read_rows` starts with the header."""
    header = next(read_rows())

    def read_blocks(projection: Projection) -> Iterator[Block]:
        for rows in batched(islice(read_rows(), 1, None), _BLOCK_ROWS):
            yield Block(transpose_rows(list(rows), len(header), projection))

    return BlockSource(header, read_blocks, non_input_columns=non_input_columns)


def _read_av_mnist(directory: Path) -> Iterator[Sequence[Any]]:
    yield "image", "audio", "text", "label", "split"
    for split in ("train", "test"):
        files = f"image/{split}_data.npy", f"audio/{split}_data.npy", f"{split}_labels.npy"
        try:
            images, clips, labels = (np.load(directory / file, mmap_mode="r") for file in files)
            pixel_scale = 255 if images.max(initial=0) <= 1 else 1
            for image, clip, label in zip(images, clips, labels.ravel().tolist(), strict=True):
                pixels = np.rint(image.reshape(28, 28) * pixel_scale).astype(np.uint8)
                # Column inference would classify a uint8 spectrogram as an image.
                spectrogram = np.asarray(clip, np.float32) if clip.dtype == np.uint8 else clip
                yield pixels, spectrogram, _DIGIT_NAMES[int(label)], int(label), split
        except (OSError, ValueError, IndexError, EOFError) as error:
            raise MmedgeError(
                f"{directory} is not in AV-MNIST's layout ({error}). "
                f"Expected {', '.join(files)}, with equal row counts."
            ) from error


def _read_multibench(path: Path) -> Iterator[Sequence[Any]]:
    yield "vision", "audio", "text", "labels", "positive", "id", "split"
    try:
        with path.open("rb") as file:
            splits = _RestrictedUnpickler(file, encoding="latin1").load()
        for split in ("train", "valid", "test"):
            arrays = {name: _unwrap_arrays(value) for name, value in splits[split].items()}
            # If a row has several scores, as in MOSEI, the first is the sentiment.
            labels = np.reshape(arrays["labels"], (len(arrays["labels"]), -1))[:, 0].tolist()
            ids = arrays.get("id", [None] * len(labels))
            rows = zip(arrays["vision"], arrays["audio"], arrays["text"], labels, ids, strict=True)
            for *signals, label, row_id in rows:
                yield *signals, label, int(label > 0), _format_id(row_id), split
    except MmedgeError:
        raise
    except Exception as error:  # A corrupt pickle can raise almost any exception.
        raise MmedgeError(
            f"{path} is not in MultiBench's layout ({format_value(error)}). Expected a dict of "
            "train, valid and test, each with arrays named vision, audio, text and labels."
        ) from error


def _format_id(row_id: Any) -> str | None:
    if row_id is None:
        return None
    return " ".join(
        field.decode(errors="replace") if isinstance(field, bytes) else str(field)
        for field in np.ravel(row_id).tolist()
    )


class _PickledDtype:
    """Replaces `numpy.dtype`, whose pickled flags can reinterpret bytes as object pointers."""

    def __init__(self, type_code: str, *_: object) -> None:
        self.dtype = np.dtype(str(type_code))
        if self.dtype.kind not in "biufSUO":
            raise ValueError(f"unsupported dtype {self.dtype}")

    def __setstate__(self, state: Sequence[Any]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _PickledArray:
    """Replaces `numpy.ndarray`, and builds the array from its raw bytes."""

    def __init__(self, *_: object) -> None:
        self.array: Array = np.empty(0)

    def __setstate__(self, state: Sequence[Any]) -> None:
        shape, pickled_dtype, is_fortran, content = state[-4:]
        self.array = _build_array(content, pickled_dtype, shape, "F" if is_fortran else "C")


def _build_array(
    content: Any, pickled_dtype: _PickledDtype, shape: Any = (), order: Any = "C"
) -> Array:
    if pickled_dtype.dtype.kind == "O":
        return np.fromiter(map(_unwrap_arrays, list(content)), np.object_).reshape(shape)
    content = content.encode("latin1") if isinstance(content, str) else content
    return np.frombuffer(content, pickled_dtype.dtype).reshape(shape, order=order)


def _unwrap_arrays(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unwrap_arrays(item) for item in value]
    return value.array if isinstance(value, _PickledArray) else value


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves an allowlist of globals to local replacements, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        allowlist: dict[tuple[str, str], Callable[..., Any]] = {
            ("numpy", "dtype"): _PickledDtype,
            ("numpy", "ndarray"): _PickledArray,
            ("numpy", "_reconstruct"): _PickledArray,
            ("numpy", "_frombuffer"): _build_array,
            ("numpy", "scalar"): lambda dtype, content: _build_array(content, dtype).item(),
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
            ("collections", "OrderedDict"): OrderedDict,
        }
        if constructor := allowlist.get((module.partition(".")[0], name)):
            # The wrapper prevents a pickle from setting attributes on the class itself.
            return lambda *args: constructor(*args)
        raise MmedgeError(
            f"The pickle references {format_value(f'{module}.{name}')}, and loading it would run "
            "code. Expected only dicts, lists and NumPy arrays."
        )
