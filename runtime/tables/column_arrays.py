"""The containers of a column's cells, and the operations on whole columns.

A column is any sequence. A raw column is an `ArrowColumn`, or a list if Arrow cannot represent its
cells. A parsed column is a float array, a `DictionaryColumn` or a list.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.tables.value_parsing import is_empty

type Column = Sequence[Any]

STRING_TYPE = pa.large_string()  # Of every string column, so that concatenation cannot overflow.
_MIN_VECTORIZED_ROWS = 32  # Below this, the overhead of Arrow's calls exceeds their gain.


class _LazyColumn(Sequence[Any]):
    """A column that creates Python objects only if its cells are accessed individually."""

    def _convert_cells(self) -> list[Any]:
        raise NotImplementedError

    @cached_property
    def _cells(self) -> list[Any]:
        return self._convert_cells()

    def __getitem__(self, index: Any) -> Any:
        return self._cells[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cells)


class ArrowColumn(_LazyColumn):
    def __init__(self, array: pa.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowColumn, (pa.concat_arrays([self.array]),)  # A slice would pickle its parent.

    def _convert_cells(self) -> list[Any]:
        try:
            return cast(list[Any], self.array.to_pylist())
        except (OverflowError, ValueError):  # A time that `datetime` cannot represent.
            return cast(list[Any], self.array.cast(STRING_TYPE).to_pylist())


class DictionaryColumn(_LazyColumn):
    """Row `i` has the cell `values[indices[i]]`."""

    def __init__(self, values: Sequence[Any], indices: Array) -> None:
        self.values, self.indices = values, indices

    def __len__(self) -> int:
        return len(self.indices)

    def _convert_cells(self) -> list[Any]:
        return [*map(self.values.__getitem__, self.indices.tolist())]


def is_string_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def unify_types(data_types: Iterable[pa.DataType]) -> pa.DataType:
    """Return a type that holds the values of all `data_types`: string, if no other does."""
    schemas = [
        pa.schema({"": item.value_type if pa.types.is_dictionary(item) else item})
        for item in (pa.null(), *data_types)
    ]
    try:
        (data_type,) = pa.unify_schemas(schemas, promote_options="permissive").types
    except pa.ArrowException:
        return pa.string()
    return pa.string() if data_type == pa.null() or is_string_type(data_type) else data_type


def convert_arrow_array(array: pa.Array) -> Column:
    """Wrap an array of any encoding. A tensor column becomes a list of NumPy arrays."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary.cast(_get_plain_type(array.type.value_type)).take(array.indices)
    if _is_tensor_type(array.type):
        tensors = iter(_convert_tensors(array.drop_null()))
        return [next(tensors) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    plain_type = _get_plain_type(array.type)
    return ArrowColumn(array if array.type == plain_type else array.cast(plain_type))


def _get_plain_type(data_type: pa.DataType) -> pa.DataType:
    if is_string_type(data_type):
        return STRING_TYPE
    return pa.large_binary() if data_type == pa.binary_view() else data_type


def _is_tensor_type(data_type: pa.DataType) -> bool:
    """Polars stores a tensor as nested fixed-size lists."""
    is_fixed_size = pa.types.is_fixed_size_list
    return isinstance(data_type, pa.FixedShapeTensorType) or (
        is_fixed_size(data_type) and is_fixed_size(data_type.value_type)
    )


def _convert_tensors(array: pa.Array) -> Array:
    """Return [rows, ...], for an array without nulls."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return cast(Array, array.to_numpy_ndarray())
    shape = [len(array)]
    while pa.types.is_fixed_size_list(array.type):
        shape.append(array.type.list_size)
        array = array.flatten()
    return cast(Array, array.to_numpy(zero_copy_only=False).reshape(shape))


def convert_cells(cells: Sequence[Any]) -> Column:
    """Convert Python cells to an `ArrowColumn` if they are all strings or None."""
    if len(cells) >= _MIN_VECTORIZED_ROWS and set(map(type, cells)) <= {str, type(None)}:
        try:
            return ArrowColumn(pa.array(cells, STRING_TYPE))
        except UnicodeError:  # A lone surrogate, which parsing reports as its row's error.
            return cells
    return cells


def build_typed_array(cells: Column, data_type: pa.DataType) -> pa.Array:
    """The inverse of reading a column. Cells of any type can become strings."""
    if isinstance(cells, ArrowColumn):
        return cells.array.cast(data_type)
    if data_type == pa.string():
        cells = [cell if isinstance(cell, str) else _format_cell(cell) for cell in cells]
    elif isinstance(data_type, pa.FixedShapeTensorType):  # Stored flat, in memory order.
        cells = [None if cell is None else cell.ravel("K") for cell in cells]
        return data_type.wrap_array(pa.array(cells, data_type.storage_type))
    elif _is_tensor_type(data_type):
        cells = [None if cell is None else cell.tolist() for cell in cells]
    return pa.array(cells, data_type, from_pandas=True)


def _format_cell(cell: object) -> str | None:
    return None if is_empty(cell) else str(cell)


def get_string_array(cells: Column) -> pa.Array | None:
    """Return the Arrow array of a string column that is long enough to vectorize."""
    if isinstance(cells, ArrowColumn) and len(cells) >= _MIN_VECTORIZED_ROWS:
        return cells.array if cells.array.type == STRING_TYPE else None
    return None


def encode_dictionary(cells: Column) -> Column:
    """Return a `DictionaryColumn`, if that is faster to process than each of the cells."""
    if not isinstance(cells, ArrowColumn) or len(cells) < _MIN_VECTORIZED_ROWS:
        return cells
    try:
        encoded = cells.array.dictionary_encode("encode")
    except pa.ArrowNotImplementedError:  # A nested type.
        return cells
    indices = encoded.indices.fill_null(0) if encoded.indices.null_count else encoded.indices
    return DictionaryColumn(ArrowColumn(encoded.dictionary), indices.to_numpy())


def slice_column(cells: Column, start: int, stop: int) -> Column:
    if isinstance(cells, ArrowColumn):
        return ArrowColumn(cells.array[start:stop])
    if isinstance(cells, DictionaryColumn):
        return take_cells(cells, np.arange(start, min(stop, len(cells))))
    return cells[start:stop]


def take_cells(cells: Column, row_indices: Array) -> Column:
    if isinstance(cells, np.ndarray):
        return cast(Column, cells[row_indices])
    if isinstance(cells, ArrowColumn):
        return ArrowColumn(cells.array.take(row_indices))
    if isinstance(cells, DictionaryColumn):
        taken = DictionaryColumn(cells.values, cells.indices[row_indices])
        return taken if len(cells.values) < len(taken) else list(taken)
    return [*map(cells.__getitem__, row_indices.tolist())]


def concat_columns(columns: Sequence[Column]) -> Column:
    if all(isinstance(cells, np.ndarray) for cells in columns):
        return cast(Column, np.concatenate(columns))
    arrays = [cells.array for cells in columns if isinstance(cells, ArrowColumn)]
    if len(arrays) == len(columns) and len({array.type for array in arrays}) == 1:
        return ArrowColumn(pa.concat_arrays(arrays))
    return convert_cells([*chain.from_iterable(columns)])
