"""Inferring whether a column holds numbers or dates, from a sample of its non-missing cells."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.tables.date_parsing import (
    SERIAL_RANGE,
    UNIX_SECONDS_RANGE,
    UNIX_TIME_SCALES,
    is_date_like,
)
from mmedge.runtime.tables.number_parsing import (
    DURATION_UNIT,
    SECONDS_PER_UNIT,
    is_currency,
    is_unit,
    read_number_spelling,
)

MIN_VALID_FRACTION = 0.9  # A few invalid cells do not change a column's kind. Parsing names them.
_MAX_PLACEHOLDER_COUNT = 5
_MAX_LEVEL_COUNT, _MIN_LEVEL_ROWS = 20, 5
_MULTIPLIER_UNITS = (
    "k",
    "m",
    "b",
    "mn",
    "bn",
    "thousand",
    "million",
    "billion",
    "lakh",
    "cr",
    "crore",
)
_RECENT_SERIAL_RANGE = 36_526, 49_310  # From 2000 to 2034.
_DATE_WORDS = {"date", "datetime", "timestamp", "dob", "birthday", "birthdate", "datum", "fecha"}
_TIME_WORD = re.compile(r"day|time|ts|when|due|at|on|start|end|since|until|.{3,}(?<!e)ed")
_QUANTITY_WORD = re.compile(r"zip|post.*|plz|code|price|cost|salary|income|amount|count|total|.*id")


def is_number(cell: Any) -> bool:
    return not isinstance(cell, bool | np.bool_) and bool(read_number_spelling(cell).candidates)


def is_quantity(cell: Any) -> bool:
    """Whether `cell` is a number with no unit or a common one, unlike `12 Main St`."""
    return is_number(cell) and (not (unit := read_number_spelling(cell).unit) or is_unit(unit))


def count_units(sample: Sequence[Any]) -> Counter[str]:
    """Count the numbers by unit. Beside durations such as `1h 30m`, `45m` is one too."""
    units = Counter(read_number_spelling(cell).unit for cell in sample if is_number(cell))
    if DURATION_UNIT in units:
        units[DURATION_UNIT] += sum(units.pop(unit, 0) for unit in SECONDS_PER_UNIT)
    return units


def _count_numbers(sample: Sequence[Any]) -> int:
    """Count the numbers that have no unit, a currency, or the most common other unit."""
    units = count_units(sample)
    plain_count = sum(units.pop(unit) for unit in list(units) if unit in "%" or is_currency(unit))
    # A rare suffix that is no known unit makes a code, such as the house number 12A.
    counts = (count for unit, count in units.items() if count > plain_count or is_unit(unit))
    return plain_count + max(counts, default=0)


def has_numbers(sample: Sequence[Any]) -> bool:
    """Whether nearly all cells are numbers, in one unit if they have any."""
    return _count_numbers(sample) >= MIN_VALID_FRACTION * len(sample)


def has_named_levels(value_counts: Counter[str]) -> bool:
    """Whether there are a few levels that are not all quantities, such as 0, 1, 2 and "3+"."""
    if len(value_counts) > _MAX_LEVEL_COUNT:
        return False
    spellings = {text: read_number_spelling(text) for text in value_counts}
    by_frequency = (spellings[text] for text, _ in value_counts.most_common())
    main_unit = next((unit for candidates, unit in by_frequency if candidates), "")
    if main_unit and not is_unit(main_unit):  # Such as 2D and 3D.
        return True
    min_row_count = 1 if main_unit else _MIN_LEVEL_ROWS  # Among plain numbers, fewer are typos.
    return any(
        value_counts[text] >= min_row_count and not (candidates and unit in ("", main_unit))
        for text, (candidates, unit) in spellings.items()
    )


def has_dates(name: str, sample: Sequence[Any]) -> bool:
    """A serial number or a Unix time is a date only if the column's name agrees."""
    date_count = sum(map(is_date_like, sample))
    if not has_numbers(sample):
        return date_count >= MIN_VALID_FRACTION * len(sample)
    # Such as 20240325.
    if date_count >= 0.99 * len(sample):
        return True
    low, high = _get_value_range(sample)
    words = _split_words(name)
    has_date_word = not _DATE_WORDS.isdisjoint(words)
    if not has_date_word and not any(map(_TIME_WORD.fullmatch, words)):
        return False
    first_second, last_second = UNIX_SECONDS_RANGE if has_date_word else (1e9, 2.1e9)
    ranges = [(scale * first_second, scale * last_second) for scale in UNIX_TIME_SCALES]
    ranges.append(SERIAL_RANGE if has_date_word else _RECENT_SERIAL_RANGE)
    return any(start <= low and high < stop for start, stop in ranges)


def check_not_serial_dates(name: str, sample: Sequence[Any]) -> None:
    """Raise if a number column may as well hold a spreadsheet's dates."""
    low, high = _get_value_range(sample)
    if (
        _RECENT_SERIAL_RANGE[0] <= low
        and high < _RECENT_SERIAL_RANGE[1]
        and len(set(sample)) >= 20
        and all(str(cell).strip().removesuffix(".0").isdecimal() for cell in sample)
        and not any(map(_QUANTITY_WORD.fullmatch, _split_words(name)))
    ):
        raise MmedgeError(
            f"The column {name!r} has values such as {format_value(list(sample[:3]))}, which may "
            f"be numbers or a spreadsheet's dates. Pass --number {name!r} or --date {name!r}."
        )


def check_not_abbreviated(name: str, sample: Sequence[Any]) -> None:
    """Raise if only the large numbers have a suffix, as in 800 and 1.2k. It is not their unit."""
    units = count_units(sample)
    if suffix := next((unit for unit in _MULTIPLIER_UNITS if units[unit]), None):
        spellings = [(cell, read_number_spelling(cell)) for cell in sample]
        plain_cells = [
            cell for cell, (values, unit) in spellings if any(values.values()) and not unit
        ]
        if plain_cells:
            example = next(cell for cell, (_, unit) in spellings if unit == suffix)
            raise MmedgeError(
                f"The column {name!r} has values such as {format_value(plain_cells[0])} and "
                f"{format_value(example)}, whose suffix may be a multiplier or a unit. Write them "
                f"in full, or pass --number {name!r} to ignore the suffix."
            )


def has_irregular_numbers(sample: Sequence[Any]) -> bool:
    """Whether the cells are measurements in several units, or mixed with words such as "n.d."."""
    numbers = [*filter(is_quantity, sample)]
    others = {str(cell) for cell in sample if not is_quantity(cell)}
    # Codes such as "PC 17599" beside integers are ids, but no id has a fraction.
    fraction_count = sum(
        min(read_number_spelling(cell).candidates.values()) % 1 > 0 for cell in numbers
    )
    has_placeholders = len(others) <= _MAX_PLACEHOLDER_COUNT or 4 * fraction_count > len(sample)
    return 2 * len(numbers) >= len(sample) and has_placeholders


def has_irregular_dates(sample: Sequence[Any]) -> bool:
    """Whether the cells are dates, mixed with words such as "pending"."""
    others = [str(cell) for cell in sample if not is_date_like(cell)]
    return 2 * len(others) <= len(sample) and len(set(others)) <= _MAX_PLACEHOLDER_COUNT


def _get_value_range(sample: Sequence[Any]) -> tuple[float, float]:
    """Of the cells that have no unit. Without any, it is one that no range contains."""
    spellings = map(read_number_spelling, sample)
    values = [min(candidates.values()) for candidates, unit in spellings if candidates and not unit]
    return min(values, default=-np.inf), max(values, default=np.inf)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
