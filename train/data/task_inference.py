"""Inferring from a label column's cells whether it holds classes, numbers or lists of labels."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.tables.column_parsing import build_number_format, parse_numbers
from mmedge.runtime.tables.list_cells import is_list_cell, split_list_cell
from mmedge.runtime.tables.number_parsing import is_currency, read_number_spelling
from mmedge.runtime.tables.value_parsing import is_missing, normalize_category
from mmedge.train.data.column_fitting import fit_number_column

_MAX_RATING_VALUES = 11  # From 0 to 10, or from 0 to 5 in halves.
_MAX_OBVIOUS_CLASS_IDS = 20
# Words of a column's name. The last one that matches decides, so `price_class` holds classes.
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_CLASS_WORD = re.compile(
    r"(id|class|category|code|type|intent|cluster|zip|sku|tier|band|segment)s?"
)
_MONEY_WORD = re.compile(r"(price|cost|amount|salary|revenue|fare|fee)s?")
_QUANTITY_WORD = re.compile(
    r"(age|count|quantity|qty|sale|demand|duration|delay|life|rul|distance|weight|height|length"
    r"|temperature|second|minute|hour|day|month|year|cycle|score|total)s?"
)


class TaskDecision(NamedTuple):
    name: str
    reason: str
    alternative: str | None = None  # Another task that the cells may well mean.


def infer_task(column: str, cells: Sequence[Any]) -> TaskDecision:
    present_cells = [cell for cell in cells if not is_missing(cell)]
    if 2 * sum(map(is_list_cell, present_cells)) > len(present_cells):
        return TaskDecision("multilabel", "its cells are lists")
    counts = Counter(map(normalize_category, present_cells))
    if separator := find_label_separator(counts, "|;"):
        return TaskDecision("multilabel", f"its cells are labels joined by {separator!r}")
    values = _parse_distinct_numbers(present_cells, counts)
    # A few cells that are not numbers do not change the task. They are reported when it is parsed.
    if len(values) > 2 and sum(counts[key] for key in values) >= 0.9 * counts.total():
        return _decide_numeric_task(column, values, counts)
    if find_label_separator(counts, ","):
        reason = "a comma may be part of a class name, so it does not separate labels"
        return TaskDecision("classification", reason, "multilabel")
    return TaskDecision("classification", f"it has {len(counts):,} different values")


def find_label_separator(counts: Counter[str], candidates: str) -> str | None:
    """Return the separator whose parts recur in different cells, unlike those of `R&amp;D`."""
    for separator in candidates:
        joined_count = sum(count for text, count in counts.items() if separator in text)
        if joined_count >= max(2, counts.total() / 200):  # Fewer are typing errors.
            parts = (set(map(str.strip, split_list_cell(text, separator))) for text in counts)
            if max(Counter(part for cell in parts for part in cell).values(), default=0) > 1:
                return separator
    return None


def _parse_distinct_numbers(cells: Sequence[Any], counts: Counter[str]) -> dict[str, float]:
    column = fit_number_column("", cells, None)
    number_format = build_number_format(column, column.decimal or "point")
    values = parse_numbers(list(counts), number_format).cells
    return {key: value for key, value in zip(counts, values, strict=True) if math.isfinite(value)}


def _decide_numeric_task(
    column: str, values: dict[str, float], counts: Counter[str]
) -> TaskDecision:
    numbers, inverse = np.unique(list(values.values()), return_inverse=True)
    row_counts = np.bincount(inverse, [counts[key] for key in values])
    summary = f"{len(numbers):,} different numbers, from {numbers[0]:g} to {numbers[-1]:g}"
    name_pattern = _match_name(column)
    units = {read_number_spelling(key).unit for key in values}
    if "%" in units or any(map(is_currency, units)):
        return TaskDecision("regression", "its cells are amounts, with a currency or percent sign")
    if all(map(str.isdecimal, values)) and any(re.match(r"0\d", key) for key in values):
        return TaskDecision("classification", "its numbers have leading zeros, as codes do")
    are_levels = len(numbers) <= _MAX_RATING_VALUES and (np.diff(numbers) == 1).all()
    if name_pattern is _MONEY_WORD and not are_levels:
        return TaskDecision("regression", f"its name is that of an amount, and it has {summary}")
    if len(numbers) <= _MAX_RATING_VALUES and row_counts.mean() >= 2:
        is_rating = not (2 * numbers % 1).any()
        if is_rating or name_pattern is _CLASS_WORD:
            return TaskDecision("classification", f"it has only {summary}", "regression")
    if (numbers % 1).any():
        is_repetitive = len(numbers) <= _MAX_OBVIOUS_CLASS_IDS or name_pattern is _CLASS_WORD
        alternative = "classification" if is_repetitive else None
        return TaskDecision("regression", f"it has {summary}, with decimals", alternative)
    if name_pattern is _CLASS_WORD:
        return TaskDecision("classification", "its name is that of a class id", "regression")
    if name_pattern in (_QUANTITY_WORD, _MONEY_WORD):
        reason = f"its name is that of a quantity, and it has {summary}"
        return TaskDecision("regression", reason, "classification")
    if cause := _find_sign_of_quantity(numbers, row_counts):
        return TaskDecision("regression", f"it has {summary}, and {cause}", "classification")
    reason = f"it has {summary}, which are whole and repeat as class ids do"
    return TaskDecision("classification", reason, "regression")


def _match_name(column: str) -> re.Pattern[str] | None:
    words = reversed(_NAME_WORD.findall(column))
    patterns = _CLASS_WORD, _MONEY_WORD, _QUANTITY_WORD
    return next((p for word in words for p in patterns if p.fullmatch(word.lower())), None)


def _find_sign_of_quantity(numbers: Array, row_counts: Array) -> str | None:
    """`numbers` are distinct integers in ascending order. Return why they are not class ids."""
    if row_counts.mean() < 2:
        return "few of them repeat"
    if numbers[0] < -1:  # -1 is a common id for "other".
        return "some are negative"
    if len(numbers) <= _MAX_OBVIOUS_CLASS_IDS:
        return None
    span = numbers[-1] - numbers[0] + 1
    if len(numbers) < 0.9 * span:
        if np.quantile(row_counts, 0.1) < 3:
            return "they have gaps and rare values"
        return "they are round" if not (numbers % 5).any() else None
    tail_width = max(3, span // 50)
    tail_mean = row_counts[numbers > numbers[-1] - tail_width].sum() / tail_width
    # Ids that are assigned by frequency also thin out, but never rise again.
    if tail_mean < row_counts.mean() / 3 and (np.diff(row_counts) > 0).any():
        return "they thin out toward the largest"
    return None
