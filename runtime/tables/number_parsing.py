"""Parsing one number, with its decimal mark, digit grouping and unit."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import time, timedelta
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from mmedge.runtime.errors import CellError, format_value
from mmedge.runtime.tables.value_parsing import (
    BOOLEANS,
    MAX_VALUE_LENGTH,
    is_empty,
    is_missing,
    strip_value,
)

DecimalMark = Literal["point", "comma"]
# With None, 1.234 has a decimal point and 1,234 is an error. With "ambiguous", both are errors.
type InferredDecimalMark = DecimalMark | Literal["ambiguous"] | None

DURATION_UNIT = "h:mm:ss"  # A duration or a time of day is a number of seconds.
SHORT_DURATION_UNIT = "h:mm"  # A separate unit, since it may also be minutes and seconds.

_PLAIN_NUMBER = re.compile(r"-?(\d+|\d*\.(\d\d?|\d{4,}))", re.ASCII)
_NUMBER_PATTERNS: dict[DecimalMark, re.Pattern[str]] = {
    # The second grouping is India's: 12,34,567.
    "point": re.compile(r"(\d*|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?(e[+-]?\d+)?"),
    "comma": re.compile(r"(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[+-]?\d+)?"),
}
# Negative amounts as accountants write them: (5), $(5) and 5.00-. A dash alone is zero.
_PARENTHESIZED_AMOUNT = re.compile(r"([^\d(]{0,4})\(\s*(.+?)\s*\)")
_TRAILING_MINUS = re.compile(r"[\d.,]*[.,]\d+-")
_GROUPING_SEPARATOR = re.compile(r"[\s'\u2019](?=\d{3}(\D|$))")
# Maps full-width forms and the minus sign to ASCII. NFKC would also convert 10² to 102.
_ASCII_TRANSLATION = {code + 0xFEE0: code for code in range(ord("!"), ord("~"))}
_ASCII_TRANSLATION |= {0x2212: ord("-"), 0xFFE1: ord("£"), 0xFFE5: ord("¥"), 0xFFE6: ord("₩")}

_CURRENCY_SYMBOL = r"[a-z]{0,2}[$¢-¥֏؋৳฿៛₠-\u20cf﷼]"
_CURRENCY_CODE = (
    "usd|eur|gbp|inr|jpy|cny|rmb|chf|cad|aud|nzd|hkd|sgd|sek|nok|dkk|pln|czk|huf|ron|rub|uah|brl|"
    "mxn|ars|clp|cop|zar|ngn|kes|ksh|egp|aed|sar|ils|pkr|bdt|krw|twd|thb|idr|myr|vnd|zł|kč|円|元"
)
_CURRENCY_LETTERS = "rs|kr|rp|rm|fr|s/|r"  # They also start ids, such as rs123 and R12.
_CURRENCY = re.compile(f"{_CURRENCY_SYMBOL}|{_CURRENCY_CODE}|{_CURRENCY_LETTERS}")
_POINT_CURRENCIES = "$", "us$", "£", "₹", "¥"  # Where they are written, $1,200 is never 1.2.
_UNIT_ALIASES = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£", "inr": "₹", "rs": "₹", "jpy": "¥"}
_UNIT_ALIASES |= {"℃": "°c", "℉": "°f", '"': "in", "\u2033": "in", "inch": "in", "inches": "in"}
_COMMON_UNITS = frozenset(
    [
        *("mg", "g", "kg", "t", "lb", "oz", "mm", "cm", "m", "km", "in", "ft", "mi", "ml", "l"),
        *("ms", "s", "sec", "min", "h", "hr", "hour", "day", "week", "month", "year", "%", "°c"),
        *("°f", "kb", "mb", "gb", "tb", "w", "kw", "kwh", "v", "hz", "khz", "mhz", "ghz", "bar"),
        *("psi", "m²", "km/h", "m/s", "mph", "pc", "k", "bn", DURATION_UNIT, SHORT_DURATION_UNIT),
    ]
)
_SPELLING = re.compile(
    rf"""(?P<sign>[+-]?)
    (?:(?P<prefix>{_CURRENCY_SYMBOL}|{_CURRENCY_CODE}|(?:{_CURRENCY_LETTERS})(?!\d+$))
        (?:(?<=[a-z])\.)?\s*(?P<inner_sign>[+-]?))?
    (?P<digits>[.,]?\d(?:[\d.,'\u2019]|\s(?=\d))*(?:e[+-]?\d+)?)\s*
    (?P<suffix>(?:[%‰"\u2033°℃℉]|{_CURRENCY_SYMBOL}|[^\W\d_²³]|/(?!\d)).{{0,15}})?""",
    re.VERBOSE,
)
_CLOCK_DURATION = re.compile(
    r"(?:(?P<days>-?\d+)\ days?,?\ \+?|(?P<sign>-))?(?P<hours>\d+):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d(?:\.\d+)?))?(?:\s?(?P<meridiem>[ap])\.?m\.?)?"
)
_STOPWATCH_DURATION = re.compile(r"(?P<minutes>\d+):(?P<seconds>[0-5]\d\.\d+)")
_ISO_DURATION = re.compile(
    r"p(?:(?P<days>\d+)d)?t(?=\d)(?:(?P<hours>\d+)h)?(?:(?P<minutes>\d+)m)?"
    r"(?:(?P<seconds>\d+(?:\.\d+)?)s)?"
)
# At least two fields, since 45m alone may be a length.
_WORD_DURATION = re.compile(
    r"(?=\d+\D+\d)(?:(?P<days>\d+) ?d(?:ays?)?,? ?)?(?:(?P<hours>\d+) ?h(?:(?:ou)?rs?)?,? ?)?"
    r"(?:(?P<minutes>\d+) ?m(?:in(?:ute)?s?)?,? ?)?"
    r"(?:(?P<seconds>\d+(?:\.\d+)?) ?s(?:ec(?:ond)?s?)?)?"
)
_SECONDS_PER_FIELD = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
SECONDS_PER_UNIT = {
    **dict.fromkeys(("d", "day"), 86400),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("s", "sec", "second"), 1),
}


class NumberSpelling(NamedTuple):
    # The value under each decimal mark for which the cell is valid. Empty if it is no number.
    candidates: Mapping[DecimalMark, float]
    unit: str = ""


@dataclass(frozen=True)
class NumberFormat:
    decimal: InferredDecimalMark = None
    unit: str | None = None  # That of the training values.
    column_name: str = ""  # If `unit` is None, a unit that the name states is accepted.
    is_boolean: bool = False
    ignores_percent_sign: bool = False

    def accepts_unit(self, unit: str) -> bool:
        if unit in ("", self.unit or "%"):
            return True
        if self.unit == DURATION_UNIT:
            return unit in SECONDS_PER_UNIT
        name_words = re.findall(r"[^\s_,()\[\]]+", self.column_name.lower())
        return not self.unit and (is_currency(unit) or unit in map(_normalize_unit, name_words))


def is_currency(unit: str) -> bool:
    return bool(_CURRENCY.fullmatch(unit))


def is_unit(text: str) -> bool:
    """Whether `text` is a common unit, and so is not the letter of a code such as `12A`."""
    text = text.lower()
    return _normalize_unit(text) in _COMMON_UNITS or is_currency(text.partition(" ")[0])


def read_number_spelling(cell: Any) -> NumberSpelling:
    if isinstance(cell, str):
        text = cell.strip()
        return _read_text(text) if len(text) <= MAX_VALUE_LENGTH else NumberSpelling({})
    if isinstance(cell, np.timedelta64):
        return _build_spelling(cell / np.timedelta64(1, "s"), DURATION_UNIT)
    if isinstance(cell, timedelta):
        return _build_spelling(cell.total_seconds(), DURATION_UNIT)
    if isinstance(cell, time):
        return _read_text(cell.isoformat())
    try:
        return _build_spelling(cell) if hasattr(cell, "__float__") else NumberSpelling({})
    except (TypeError, ValueError, OverflowError):
        return NumberSpelling({})


def _build_spelling(value: Any, unit: str = "") -> NumberSpelling:
    return NumberSpelling(dict.fromkeys(_NUMBER_PATTERNS, float(value)), unit)


@lru_cache(maxsize=4096)
def _read_text(text: str) -> NumberSpelling:
    if _PLAIN_NUMBER.fullmatch(text):
        return NumberSpelling({"point": float(text)}) if "." in text else _build_spelling(text)
    text = (text if text.isascii() else text.translate(_ASCII_TRANSLATION)).lower()
    if text.lstrip("+-") in ("inf", "infinity") and text.index("i") < 2:
        return _build_spelling(text)
    if duration := _read_duration(text):
        return duration
    text = _rewrite_accounting_notation(text)
    match = _SPELLING.fullmatch(text)
    if not match or (match["sign"] and match["inner_sign"]):
        return NumberSpelling({})
    sign, digits = match["sign"] or match["inner_sign"] or "", match["digits"]
    digits = _GROUPING_SEPARATOR.sub("", digits)
    candidates: dict[DecimalMark, float] = {}
    for mark, pattern in _NUMBER_PATTERNS.items():
        if pattern.fullmatch(digits):
            with_point = digits.replace(".", "").replace(",", ".") if mark == "comma" else digits
            candidates[mark] = float(sign + with_point.replace(",", ""))
    if match["prefix"] in _POINT_CURRENCIES and "," in digits and len(candidates) > 1:
        del candidates["comma"]
    # The prefix and the suffix differ in "$5k", and are one unit in "$5 USD".
    units = dict.fromkeys(map(_normalize_unit, filter(None, match.group("prefix", "suffix"))))
    return NumberSpelling(candidates, " ".join(units))


def _rewrite_accounting_notation(text: str) -> str:
    if match := _PARENTHESIZED_AMOUNT.fullmatch(text):
        return f"-{match[1]}{match[2]}"
    if _TRAILING_MINUS.fullmatch(text):
        return f"-{text[:-1]}"
    if text.count("-") == 1 and re.fullmatch(_CURRENCY_SYMBOL, symbol := text.strip("- ")):
        return f"0 {symbol}"
    return text


def _read_duration(text: str) -> NumberSpelling | None:
    patterns = _CLOCK_DURATION, _STOPWATCH_DURATION, _ISO_DURATION, _WORD_DURATION
    if not (match := next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)):
        return None
    groups = match.groupdict()
    fields = {name: float(groups.get(name) or 0) for name in _SECONDS_PER_FIELD}
    if meridiem := groups.get("meridiem"):
        fields["hours"] = fields["hours"] % 12 + 12 * (meridiem == "p")
    seconds = sum(fields[name] * scale for name, scale in _SECONDS_PER_FIELD.items())
    is_short = match.re is _CLOCK_DURATION and not (groups["seconds"] or meridiem)
    unit = SHORT_DURATION_UNIT if is_short else DURATION_UNIT
    return _build_spelling(-seconds if groups.get("sign") else seconds, unit)


def _normalize_unit(unit: str) -> str:
    unit = re.sub(r"[.\s]", "", unit).replace("2", "²").replace("3", "³")
    unit = _UNIT_ALIASES.get(unit, unit)
    return unit.removesuffix("s") if len(unit) > 2 and unit.isalpha() else unit


def parse_number_candidates(text: str) -> Mapping[DecimalMark, float]:
    """The value of `text` under each valid decimal mark, if it has no unit but a currency or %."""
    candidates, unit = read_number_spelling(text)
    return candidates if NumberFormat().accepts_unit(unit) else {}


def parse_number(cell: Any, number_format: NumberFormat) -> float:
    """Return NaN for a missing value."""
    if type(cell) is float:
        return cell
    if isinstance(cell, str):
        cell = strip_value(cell, "a number")
        if is_missing(cell) or cell == ".":  # "." is the missing value of SAS and Stata.
            return math.nan
        if number_format.is_boolean and cell.lower() in BOOLEANS:
            return float(BOOLEANS[cell.lower()])
    elif is_empty(cell):
        return math.nan
    candidates, unit = read_number_spelling(cell)
    if not candidates:
        raise CellError(f"{format_value(cell)} is not a number")
    if unit and not number_format.accepts_unit(unit):
        expected = f"are in {number_format.unit!r}" if number_format.unit else "have no unit"
        raise CellError(
            f"{format_value(cell)} is not a number in the column's unit: it is in {unit!r}, and "
            f"the training values {expected}"
        )
    value = _select_candidate(cell, candidates, number_format.decimal)
    if number_format.unit == DURATION_UNIT:
        return value * SECONDS_PER_UNIT.get(unit, 1)
    return value / 100 if unit == "%" and not number_format.ignores_percent_sign else value


def _select_candidate(
    cell: str, candidates: Mapping[DecimalMark, float], decimal: InferredDecimalMark
) -> float:
    if len(values := set(candidates.values())) == 1:
        return values.pop()
    if decimal is None and "," not in cell:
        return candidates["point"]
    if decimal is None or decimal == "ambiguous":
        raise CellError(
            f"{format_value(cell)} may be {candidates['point']:g} or {candidates['comma']:g}; "
            "pass --decimal point or --decimal comma"
        )
    return candidates[decimal]
