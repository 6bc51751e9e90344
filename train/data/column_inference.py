"""Inferring from a column's name and cells whether it is an input, and of which kind."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError
from mmedge.runtime.media.signal_decoding import parse_signal_cell
from mmedge.runtime.media.spool import SpooledBytes
from mmedge.runtime.tables.column_arrays import (
    STRING_TYPE,
    ArrowColumn,
    Column,
    DictionaryColumn,
    encode_dictionary,
    take_cells,
)
from mmedge.runtime.tables.columns import ColumnKind
from mmedge.runtime.tables.date_parsing import SERIAL_RANGE
from mmedge.runtime.tables.value_parsing import (
    is_boolean_column,
    is_missing,
    normalize_category,
)
from mmedge.train.data.media_inference import infer_media_kind
from mmedge.train.data.numeric_inference import (
    check_not_abbreviated,
    check_not_serial_dates,
    has_dates,
    has_irregular_dates,
    has_irregular_numbers,
    has_named_levels,
    has_numbers,
    is_number,
)
from mmedge.train.data.splitting import SPLIT_ALIASES

_SAMPLE_SIZE = 2000
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_])|[a-z](Id|ID)$")
_PERSON_ID_NAME = re.compile(
    r"(patient|subject|participant|person|speaker|user|customer|client)[ _-]?(id|no|number|code)?",
    re.IGNORECASE,
)
_INDEX_NAME = re.compile(r"Unnamed: \d+|__index_level_\d+__")
_ID_VALUE = re.compile(r"(?!\d+:\d\d)(?=.*\d)[!-~]+")  # One ASCII token with a digit; not a time.
_MAX_NUMERIC_CATEGORIES = 100  # More numbers than this, read as categories, lose too much.
_MIN_ID_CARDINALITY = 8  # An id column with fewer unique values, such as a shop id, is a category.


@dataclass(frozen=True)
class ColumnDecision:
    kind: ColumnKind | None  # None excludes the column from the inputs.
    reason: str = ""
    is_group_id: bool = False  # Whether rows with the same value must be in the same split.


_ROW_NUMBER = ColumnDecision(None, "it is a row number")
LABEL_LEAK = ColumnDecision(None, "it duplicates the label")


def infer_column_kind(
    name: str,
    cells: Sequence[Any],
    labels: Array | None,
    media_root: Path = Path(),
    *,
    is_specified: bool = False,
) -> ColumnDecision:
    """`labels` are the class indices that the model is trained on, or None if it uses none.

    An ambiguous column raises, unless the user gave its kind, as `is_specified` says.
    """
    if _is_plain_measurement(name, cells, labels):
        return ColumnDecision("number")
    if not (sample := sample_cells(cells)):
        return ColumnDecision(None, "it is empty")

    def get_fraction(predicate: Callable[[Any], object]) -> float:
        return sum(bool(predicate(cell)) for cell in sample) / len(sample)

    if kind := infer_media_kind(sample, media_root):
        return _decide_signal(name, cells, labels) if kind == "signal" else ColumnDecision(kind)
    if get_fraction(_is_container) >= 0.5:
        return ColumnDecision(None, "it contains lists or bytes that are not media")
    keys = _normalize_cells(cells)
    value_counts = _count_present_keys(keys)
    unique_values, present_count = value_counts.keys(), value_counts.total()
    has_duplicates = len(unique_values) < present_count
    id_decision = ColumnDecision(None, "it is an id", is_group_id=has_duplicates)
    if _INDEX_NAME.fullmatch(name) and get_fraction(is_number) == 1:
        return _ROW_NUMBER
    if labels is not None and _is_label_leak(keys, labels):
        return LABEL_LEAK
    if len(unique_values) > 1 and unique_values <= SPLIT_ALIASES.keys():
        return ColumnDecision(None, "it contains split names; pass it as --split to use them")
    mean_word_count = sum(len(str(cell).split()) for cell in sample) / len(sample)
    if _ID_NAME.search(name) or (_PERSON_ID_NAME.fullmatch(name) and mean_word_count < 2):
        is_category = has_duplicates and len(unique_values) < _MIN_ID_CARDINALITY
        return ColumnDecision("category") if is_category else id_decision
    is_zero_padded_code = all(map(str.isdecimal, unique_values)) and any(
        value[0] == "0" and value != "0" for value in unique_values
    )
    if is_boolean_column(unique_values) and not all(map(str.isdecimal, unique_values)):
        return ColumnDecision("category")
    if has_dates(name, sample) or _has_timestamp_type(cells):
        return ColumnDecision("date")
    if has_numbers(sample) and not is_zero_padded_code and not has_named_levels(value_counts):
        if not has_duplicates and _is_dense_integer_range(unique_values):
            return _ROW_NUMBER
        if not is_specified:
            check_not_serial_dates(name, sample)
            check_not_abbreviated(name, sample)
        return ColumnDecision("number")
    max_categories = min(present_count / 2, max(50, present_count / 20), 1000)
    is_category = len(unique_values) <= max_categories and mean_word_count < 4
    if not is_category or len(unique_values) > _MAX_NUMERIC_CATEGORIES:
        # Parsing then stops training and names the irregular cells, so the column is never lost.
        if has_irregular_numbers(sample) and not is_zero_padded_code:
            return ColumnDecision("number")
        if has_irregular_dates(sample):
            return ColumnDecision("date")
    if is_category:
        return ColumnDecision("category")
    is_id = get_fraction(lambda cell: _ID_VALUE.fullmatch(str(cell).strip())) >= 0.9
    return id_decision if is_id else ColumnDecision("text")


def cast_plain_numbers(cells: Column) -> Array | None:
    """Return the non-missing values if Arrow can show that all are plain numbers, as `-1.5` is."""
    if not isinstance(cells, ArrowColumn):
        return None
    if (array := cells.array).type == STRING_TYPE:
        array = array.filter(pc.not_equal(array, ""))
        if pc.match_substring_regex(array, r"^-?(0|[1-9]\d{0,20})(\.\d{1,30})?$").false_count:
            return None
    elif not (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        return None
    values: Array = array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    values = values[~np.isnan(values)]
    return values if len(values) else None


def _is_plain_measurement(name: str, cells: Column, labels: Array | None) -> bool:
    """A fast path for wide tables: numbers that cannot be dates, row numbers, ids or the label."""
    if (values := cast_plain_numbers(cells)) is None:
        return False
    if _ID_NAME.search(name) or _PERSON_ID_NAME.fullmatch(name) or _INDEX_NAME.fullmatch(name):
        return False
    distinct_count = len(np.unique(values))
    return bool(
        np.median(values) < SERIAL_RANGE[0]
        and (distinct_count < len(values) or (values % 1).any())
        and distinct_count > 2 * (0 if labels is None else labels.max() + 1) + 10
    )


def _decide_signal(name: str, cells: Sequence[Any], labels: Array | None) -> ColumnDecision:
    def compute_key(cell: Any) -> str:
        with suppress(CellError):
            media = parse_signal_cell(cell, Path())
            return str(hash(media)) if media else ""
        return ""

    if _ID_NAME.search(name.removesuffix("s")):
        return ColumnDecision(None, "it contains ids")
    if labels is not None and _is_label_leak([*map(compute_key, cells)], labels):
        return LABEL_LEAK
    return ColumnDecision("signal")


def is_case_sensitive(cells: Column) -> bool:
    """Whether the values include single letters in both cases, as in character recognition."""
    letters = {cell for cell in cells if isinstance(cell, str) and len(cell) == 1}
    return sum(letter.islower() and letter.upper() in letters for letter in letters) >= 5


def sample_cells(cells: Column, size: int = _SAMPLE_SIZE) -> list[Any]:
    """Return about `size` evenly spaced cells that are not missing."""
    row_indices = np.linspace(0, len(cells) - 1, min(size, len(cells)), dtype=np.intp)
    sample = [cell for cell in take_cells(cells, row_indices) if not is_missing(cell)]
    if 10 * len(sample) < len(row_indices) < len(cells):  # A sparse column.
        sample = [cell for cell in cells if not is_missing(cell)]
    return sample[:: max(1, len(sample) // size)]


def count_categories(cells: Column) -> Counter[str]:
    """Count the rows of each normalized value that is not missing."""
    return _count_present_keys(_normalize_cells(cells))


def _normalize_cells(cells: Column) -> Sequence[str]:
    if isinstance(encoded := encode_dictionary(cells), DictionaryColumn):
        return DictionaryColumn([*map(normalize_category, encoded.values)], encoded.indices)
    return [*map(normalize_category, cells)]


def _count_present_keys(keys: Sequence[str]) -> Counter[str]:
    return Counter({key: count for key, count in Counter(keys).items() if not is_missing(key)})


def _has_timestamp_type(cells: Column) -> bool:
    return isinstance(cells, ArrowColumn) and pa.types.is_timestamp(cells.array.type)


def _is_container(cell: Any) -> bool:
    return isinstance(cell, bytes | SpooledBytes | Mapping | list | np.ndarray)


def _is_dense_integer_range(values: Collection[str]) -> bool:
    if len(values) < 10 or not all(value.isdecimal() and len(value) < 20 for value in values):
        return False
    numbers = [*map(int, values)]
    return max(numbers) - min(numbers) < 1.25 * len(numbers)


def is_copy(cells: Sequence[Any], label_cells: Sequence[Any]) -> bool:
    """Whether 99% of the sampled rows that have a label repeat it in `cells`."""
    sample = range(0, len(cells), max(1, len(cells) // _SAMPLE_SIZE))
    pairs = [(normalize_category(cells[i]), normalize_category(label_cells[i])) for i in sample]
    matches = [key == label_key for key, label_key in pairs if label_key]
    return bool(matches) and sum(matches) >= 0.99 * len(matches)


def _is_label_leak(keys: Sequence[str], labels: Array) -> bool:
    """Whether `keys` and the classes correspond one to one, in at least 99% of each one's rows."""
    pairs = [(key, label) for key, label in zip(keys, labels.tolist(), strict=True) if key]
    key_counts = Counter(key for key, _ in pairs)
    class_counts = Counter(label for _, label in pairs)
    matched_class_count = sum(
        count >= 0.99 * max(key_counts[key], class_counts[label])
        for (key, label), count in Counter(pairs).items()
    )
    return bool(matched_class_count == labels.max() + 1)
