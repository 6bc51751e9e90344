"""Inferring the classes of a label column, keeping the spelling that the table uses."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from mmedge.runtime.tables.number_parsing import parse_number_candidates
from mmedge.runtime.tables.value_parsing import (
    BOOLEANS,
    is_missing,
    normalize_category,
)
from mmedge.runtime.tasks.categorical import ClassDtype
from mmedge.train.data.column_inference import is_case_sensitive

_CLASS_DTYPES: dict[type, ClassDtype] = {int: "int64", float: "double", bool: "bool"}


class ClassFields(TypedDict):
    """The fields that a `CategoricalTask` adds."""

    classes: list[str]
    dtype: ClassDtype
    match_case: bool


def infer_classes(cells: Sequence[Any]) -> ClassFields:
    match_case = is_case_sensitive(cells)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell in cells:
        if key := normalize_category(cell, match_case=match_case):
            spellings[key][str(cell).strip()] += 1
    keys = sorted(key for key in spellings if not is_missing(key) or _is_class(key, spellings))
    keys = _merge_boolean_spellings(keys, spellings)
    if all(map(parse_number_candidates, keys)):
        keys.sort(key=lambda key: min(parse_number_candidates(key).values()))
    classes = [spellings[key].most_common(1)[0][0] for key in keys]
    dtypes = {_CLASS_DTYPES.get(type(cell)) for cell in cells if not is_missing(cell)}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    if dtype == "double" and all(key.lstrip("-").isdecimal() for key in keys):
        dtype, classes = "int64", keys  # pandas converts integers with missing values to floats.
    return ClassFields(classes=classes, dtype=dtype or "string", match_case=match_case)


def _merge_boolean_spellings(keys: list[str], spellings: Mapping[str, Counter[str]]) -> list[str]:
    """Keep one pair of yes/no and Y/N. T, F and N are no pairs, and may be three classes."""
    sides = [[key for key in keys if BOOLEANS.get(key) is value] for value in (False, True)]
    if any(2 * len(side) != len(keys) for side in sides) or not keys:
        return keys
    return sorted(max(side, key=lambda key: spellings[key].total()) for side in sides)


def _is_class(marker: str, keys: Collection[str]) -> bool:
    """Whether a missing-value marker is a class, as in None/Mild, NA/EU and -/+."""
    other_keys = [key for key in keys if not is_missing(key)]
    if marker == "-":
        return "+" in other_keys
    if marker == "na":
        return all(len(key) == 2 and key.isalpha() for key in other_keys)
    return marker == "none" and not all(map(parse_number_candidates, other_keys))
