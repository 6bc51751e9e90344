"""Parsing one date or timestamp."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from numbers import Real
from typing import Any, Literal

import numpy as np
from dateutil import parser

from mmedge.runtime.errors import CellError, format_value
from mmedge.runtime.tables.value_parsing import MAX_VALUE_LENGTH, is_missing, strip_value

DateOrder = Literal["dmy", "mdy", "ymd"]

# Three numbers whose order is a convention, optionally preceded by the day of the week.
NUMERIC_DATE = re.compile(
    r"(?i)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?(?P<first>\d\d?)"
    r"(?P<separator>[/. -]|(?=\d\d(?:19|20)\d\d$))\s?"  # 25032024 has none.
    r"(?P<second>\d\d?)(?P=separator)\s?(?P<third>\d{4}|\d\d)(?:\b|(?=T))"
)
_YEAR_FIRST_DATES = (
    re.compile(r"(?P<year>\d{4})([/._:-]|\. )(?P<month>\d\d?)\2(?P<day>\d\d?)(?!\d)(\.(?!\d))?"),
    re.compile(r"(?P<year>\d{4})[年년] ?(?P<month>\d\d?)[月월] ?(?P<day>\d\d?)[日일]"),
    re.compile(r"(?P<year>(19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)(?=[T _-]\d\d:|-\d{6}$)"),
)
# A time of day as a file name or a European locale has it: _10-30-00, or 10.30.
_TIME_WITHOUT_COLONS = re.compile(r"[T_ ](\d\d)[._-](\d\d)(?:[._-](\d\d))?")
_YEAR_AND_MONTH = re.compile(r"\d{4}-\d\d$")
# In German, French and Spanish.
_MONTH_NAMES = (
    "januar janvier janv enero ene",
    "februar février févr febrero",
    "märz mär mrz mars marzo",
    "avril avr abril abr",
    "mai mayo",
    "juni juin junio",
    "juli juillet juil julio",
    "août agosto ago",
    "septembre septiembre",
    "oktober okt octobre octubre",
    "novembre noviembre",
    "dezember dez décembre déc diciembre dic",
)
_MONTH_NAME_DATE = re.compile(
    r"(?i)(?=.*\d.*\d\d).*(jan|ene|f[eé]b|fév|m[aä][ryi]|mrz|a[pvb]r|ju[nli]|a[ug]|aoû|sep|o[ck]t"
    r"|nov|d[eéi][cz])"
)
# dateutil inverts the sign of GMT+2, as POSIX does, and JavaScript appends the zone's name.
_NAMED_UTC_OFFSET = re.compile(r"(?i)(?:GMT|UTC) ?([+-][\d:]+)(?: \(.*\))?")
_COLON_BEFORE_TIME = re.compile(r"(?<=\D\d{4}):(?=\d\d:)")  # In SAS's dates and in web logs.
_COMPACT_DATE = re.compile(r"((?:19|20)\d{6})(?:[T_ ]?(\d{4}(?:\d\d)?(?:Z|[+-]\d{4})?)|\.0)?")
_PLAIN_NUMBER = re.compile(r"\d+([.,]\d+)?")

# The numbers that are dates. A spreadsheet's serial number counts days, here from 1927 to 2119.
SERIAL_RANGE = 10_000, 80_000
UNIX_SECONDS_RANGE = 3e8, 4e9  # From 1979 to 2096.
UNIX_TIME_SCALES = 1, 1e3, 1e6, 1e9  # From seconds to nanoseconds.
_SERIAL_EPOCH = datetime(1899, 12, 30)

_UTC_OFFSET_HOURS = {
    **{"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **{"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9},
}


class _ParserInfo(parser.parserinfo):
    JUMP = [*parser.parserinfo.JUMP, "de"]  # noqa: RUF012
    MONTHS: list[Any] = [  # noqa: RUF012
        (*english_names, *names.split())
        for english_names, names in zip(parser.parserinfo.MONTHS, _MONTH_NAMES, strict=True)
    ]

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Map two-digit years to 1950-2049. The default range depends on the current date."""
        return year if century_specified or year > 99 else year + (2000 if year < 50 else 1900)


_PARSER_INFO = _ParserInfo()
_DATE_PARSER = parser.parser(_PARSER_INFO)


def is_date_like(cell: object) -> bool:
    """Whether `cell` is spelled as a date. Of plain numbers, 20240325 and 25032024 are."""
    if isinstance(cell, date | np.datetime64):
        return True
    if not isinstance(cell, str | Real) or len(text := str(cell).strip()) > MAX_VALUE_LENGTH:
        return False
    patterns = NUMERIC_DATE, *_YEAR_FIRST_DATES, _YEAR_AND_MONTH, _MONTH_NAME_DATE
    if not any(pattern.match(text) for pattern in patterns):
        return bool(_parse_compact_date(text))
    try:
        _parse_text(text, next(iter(parse_date_candidates(text)), None))
    except CellError:
        return False
    return True


def parse_date_candidates(text: str) -> Mapping[DateOrder, date]:
    """Return the date under each valid order. Empty if `text` does not depend on an order."""
    match = len(text) <= MAX_VALUE_LENGTH and NUMERIC_DATE.match(text.strip())
    return _build_candidates(*match.group("first", "second", "third")) if match else {}


@lru_cache(maxsize=16384)
def _build_candidates(first: str, second: str, third: str) -> Mapping[DateOrder, date]:
    fields: dict[DateOrder, tuple[str, str, str]] = {
        "dmy": (third, second, first),
        "mdy": (third, first, second),
    }
    if len(first) == len(third) == 2:
        fields["ymd"] = first, second, third
    candidates = {}
    for order, (year, month, day) in fields.items():
        with suppress(ValueError):
            full_year = _PARSER_INFO.convertyear(int(year), len(year) == 4)
            candidates[order] = date(full_year, int(month), int(day))
    return candidates


def parse_datetime(cell: object, order: DateOrder | None) -> datetime | None:
    """Return None for a missing value. The result has a time zone only if the cell has one."""
    if is_missing(cell):
        return None
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    if isinstance(cell, date):
        return cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day)
    if not isinstance(cell, str | Real):
        raise CellError(f"{format_value(cell)} is not a date")
    return _parse_text(strip_value(str(cell), "a date"), order)


def to_timestamp(value: datetime) -> float:
    """Return the Unix time in seconds. The default time zone is UTC."""
    return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()


@lru_cache(maxsize=4096)
def _parse_text(text: str, order: DateOrder | None) -> datetime:
    try:
        if value := _parse_compact_date(text):
            return value
        if _PLAIN_NUMBER.fullmatch(text) and not NUMERIC_DATE.match(text):
            return _parse_date_number(float(text.replace(",", ".")))
        if match := NUMERIC_DATE.match(text):
            day = _select_candidate(text, order, is_dotted=match["separator"] == ".")
        elif match := next(filter(None, (item.match(text) for item in _YEAR_FIRST_DATES)), None):
            # dateutil would read 2024-13-01 as January.
            day = date(*map(int, match.group("year", "month", "day")))
        else:
            return _parse_free_form(text, is_year_first=order == "ymd")
        time_text = text[match.end() :]
        if match := _TIME_WITHOUT_COLONS.fullmatch(time_text):
            time_text = "T" + ":".join(match.groups("00"))
        iso_text = day.isoformat() + time_text
        with suppress(ValueError):
            return datetime.fromisoformat(iso_text)
        return _parse_free_form(iso_text)
    except CellError:
        raise
    except (ValueError, ArithmeticError):
        raise CellError(f"{format_value(text)} is not a date") from None


def _parse_compact_date(text: str) -> datetime | None:
    if match := _COMPACT_DATE.fullmatch(text):
        with suppress(ValueError):
            return datetime.fromisoformat("T".join(filter(None, match.groups())))
    return None


def _parse_date_number(value: float) -> datetime:
    if SERIAL_RANGE[0] <= value < SERIAL_RANGE[1]:
        return _SERIAL_EPOCH + timedelta(seconds=round(value * 86400))
    for seconds in (value / scale for scale in UNIX_TIME_SCALES):
        if UNIX_SECONDS_RANGE[0] <= seconds < UNIX_SECONDS_RANGE[1]:
            return datetime.fromtimestamp(seconds, UTC)
    raise ValueError(value)


def _select_candidate(text: str, order: DateOrder | None, *, is_dotted: bool) -> date:
    candidates = parse_date_candidates(text)
    if order and order in candidates:
        return candidates[order]
    if not candidates:
        raise ValueError(text)
    if len(set(candidates.values())) == 1:
        return next(iter(candidates.values()))
    if is_dotted and candidates.keys() == {"dmy", "mdy"}:  # No locale writes month.day.year.
        return candidates["dmy"]
    raise CellError(
        f"{format_value(text)} may be {' or '.join(sorted(map(str, set(candidates.values()))))}; "
        f"pass {' or '.join(f'--date-order {order}' for order in candidates)}"
    )


def _parse_free_form(text: str, *, is_year_first: bool = False) -> datetime:
    plain_text = _NAMED_UTC_OFFSET.sub(r"\1", _COLON_BEFORE_TIME.sub(" ", text))
    # The results for two defaults differ if the text lacks a year or a month, as "12 May" does.
    first, second = (
        _DATE_PARSER.parse(plain_text, default, yearfirst=is_year_first, tzinfos=_get_utc_offset)
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 1))
    )
    first.utcoffset()  # Raises for an offset such as +25:00, which the parser accepts.
    if first != second:
        raise CellError(f"{format_value(text)} is not a complete date")
    return first


def _get_utc_offset(name: str | None, offset: int | None) -> int | None:
    """Return seconds. By default, dateutil ignores every time zone name but the local one."""
    if offset is None and name and name not in _UTC_OFFSET_HOURS:
        raise CellError(f"the time zone {name!r} is unknown; write its offset, such as +05:30")
    return 3600 * _UTC_OFFSET_HOURS[name] if offset is None and name else offset
