import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmedge.runtime.errors import CellError
from mmedge.runtime.media.signal_decoding import parse_signal_cell, read_signal


def test_all_signal_representations_decode_to_the_same_array(tmp_path):
    array = np.array([[1.5, -2], [np.nan, 4e-3]])
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    cells = [array, [[1.5, -2], [None, 4e-3]], str(array), "[[1.5,-2],[null,.004]]", "a.npy"]
    for cell in (*cells, (tmp_path / "a.npy").read_bytes()):
        np.testing.assert_array_equal(
            read_signal(parse_signal_cell(cell, tmp_path)), array.astype("f4")
        )
    masked_array = np.ma.masked_equal([1, -999, 3], -999)
    for cell in (masked_array, pd.Series([1, np.nan, 3])):
        np.testing.assert_array_equal(read_signal(parse_signal_cell(cell, None)), [1, np.nan, 3])
    assert parse_signal_cell([], tmp_path) is None and parse_signal_cell("", tmp_path) is None


def encode_npy(array, **header):
    file = io.BytesIO()
    if header:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False} | header
        )
    else:
        np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    "cell",
    [
        [[1], [2, 3]],
        ["a"],
        "[1, 2, ...]",
        "[" * 9999 + "]",
        5,
        b"junk",
        encode_npy(np.array([{}])),
        encode_npy(None, shape=(10**12,)),
        encode_npy(None, shape=(9,)),
    ],
    ids=range(9),
)
def test_invalid_signal_raises_cell_error(cell):
    with pytest.raises(CellError):
        read_signal(parse_signal_cell(cell, Path()))
