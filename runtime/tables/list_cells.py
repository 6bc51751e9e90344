"""Cells that hold a list: as a list, as a printed list, or as items joined by a separator."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from mmedge.runtime.tables.value_parsing import is_empty

_SEPARATOR_KEY = b"mmedge.separator"
_LIST_TYPES = list, tuple, set, frozenset, np.ndarray
# A list as JSON, Python or NumPy prints it, which is how pandas writes one to CSV.
_PRINTED_ITEM = re.compile(r""""[^"]*"|'[^']*'|-?\d++""")
_PRINTED_LIST = re.compile(rf"\s*\[\s*(?:(?:{_PRINTED_ITEM.pattern})[\s,]*)*\]\s*")


def is_list_cell(cell: object) -> bool:
    if isinstance(cell, str):
        return bool(_PRINTED_LIST.fullmatch(cell))
    return isinstance(cell, _LIST_TYPES)


def split_list_cell(cell: Any, separator: str) -> list[Any]:
    """Return the items that are not empty. Any other value is a list of one item."""
    items: Iterable[Any]
    if isinstance(cell, np.ndarray):
        items = cell.ravel().tolist()
    elif not isinstance(cell, str):
        items = cell if isinstance(cell, _LIST_TYPES) else [cell]
    elif is_list_cell(cell):
        items = map(_unquote_item, _PRINTED_ITEM.findall(cell))
    else:
        items = cell.split(separator.strip())
    return [item for item in items if not is_empty(item)]


def _unquote_item(item: str) -> str:
    """JSON may escape the characters outside ASCII, as UTF-16."""
    text = item[1:-1] if item[0] in "'\"" else item
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def create_list_field(name: str, item_type: pa.DataType, separator: str) -> pa.Field:
    """A format that has no lists joins this field's items by `separator`."""
    return pa.field(name, pa.list_(item_type), metadata={_SEPARATOR_KEY: separator})


def get_list_separator(field: pa.Field) -> str | None:
    separator = (field.metadata or {}).get(_SEPARATOR_KEY)
    return None if separator is None else str(separator.decode())


def join_list_cells(cells: list[Any], field: pa.Field) -> list[Any]:
    """Return the cells of any field but one from `create_list_field` unchanged."""
    if (separator := get_list_separator(field)) is None:
        return cells
    return [None if cell is None else separator.join(map(str, cell)) for cell in cells]
