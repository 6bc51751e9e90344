"""The array types that pass between preprocessing, stages and outputs."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmedge.runtime.errors import MmedgeError

type Array = NDArray[Any]
type Arrays = dict[str, Array]


def load_arrays(path: Path) -> Arrays:
    """Read an .npz file through `read_bytes`, which verifies the checksum of a model's file."""
    try:
        with np.load(io.BytesIO(path.read_bytes())) as arrays:
            return dict(arrays)
    except ValueError as error:  # It holds pickled objects, which are never loaded.
        raise MmedgeError(f"{path} is not a file of plain arrays.") from error
