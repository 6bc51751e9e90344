"""Recognizing missing values and booleans, and normalizing names and categories."""

import math
import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

import numpy as np

from mmedge.runtime.errors import CellError, format_value

# Excel's, Google Sheets' and LibreOffice's, and Excel's in other European languages.
SPREADSHEET_ERRORS = frozenset(
    [
        *("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"),
        *("#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#GETTING_DATA", "#ERROR!"),
        *("#WERT!", "#NV", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOM?", "#NOMBRE!", "#VALORE!"),
        *("#¡DIV/0!", "#¡VALOR!", "#¡REF!", "#¡NUM!", "#¿NOMBRE?", "#N/D", "#RIF!", "#NOME?"),
        *("#VALOR!", "#NÚM!", "#DEEL/0!", "#WAARDE!", "#VERW!", "#N/B", "#NAAM?", "#GETAL!"),
        *("#ДЕЛ/0!", "#ЗНАЧ!", "#ССЫЛКА!", "#ИМЯ?", "#ЧИСЛО!", "#Н/Д"),  # noqa: RUF001
        *("#DZIEL/0!", "#ARG!", "#ADR!", "#EXTERNAL!", "#PYTHON!", "#TIMEOUT!"),
        *(f"Err:{code}" for code in range(501, 541)),
    ]
)
_DASHES = "-", "--", "\N{EN DASH}", "\N{EM DASH}"
_NOT_AVAILABLE = "na", "n/a", "n.a.", "#na", "<na>", "nan", "nat", "null", "(null)", "\\n", "none"
SPREADSHEET_ERROR_KEYS = frozenset(map(str.lower, SPREADSHEET_ERRORS))
MISSING_VALUE_MARKERS = SPREADSHEET_ERROR_KEYS | {"", "?", *_DASHES, *_NOT_AVAILABLE}

_TRUE_SPELLINGS = "true t yes y 1 on wahr ja vrai oui verdadero sí si vero sim"
_FALSE_SPELLINGS = "false f no n 0 off falsch nein faux non falso não"
# By normalized category.
BOOLEANS = dict.fromkeys(_TRUE_SPELLINGS.split(), True)
BOOLEANS |= dict.fromkeys(_FALSE_SPELLINGS.split(), False)

MAX_CELL_CHARACTERS = 1 << 24
MAX_VALUE_LENGTH = 100  # A longer string is neither parsed as a number or a date, nor cached.

_INTEGRAL_DECIMAL = re.compile(r"(-?\d+)[.,]0{1,2}")


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, bytes):
        return not cell
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    if isinstance(cell, np.datetime64 | np.timedelta64):
        return bool(np.isnat(cell))
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")  # pandas.NA and NaT.


def is_missing(cell: object) -> bool:
    """Whether `cell` is empty or a missing-value marker. Not for text, where "NA" is content."""
    return (
        cell.strip().lower() in MISSING_VALUE_MARKERS if isinstance(cell, str) else is_empty(cell)
    )


def check_cell_length(text: str) -> None:
    if len(text) > MAX_CELL_CHARACTERS:
        raise CellError(
            f"it has {len(text):,} characters, and the limit is {MAX_CELL_CHARACTERS:,}"
        )


def strip_value(cell: str, expected_type: str) -> str:
    """Return the text of a number or a date."""
    if len(text := cell.strip()) > MAX_VALUE_LENGTH:
        raise CellError(f"{format_value(text)} is not {expected_type}")
    return text


@lru_cache(maxsize=1024)
def _normalize_name_cached(name: str) -> str:
    return normalize_category(name.replace("_", " "))


def normalize_column_name(name: str) -> str:
    """Return the same key for names that differ only in case, whitespace or underscores."""
    if len(name) > MAX_VALUE_LENGTH:
        return _normalize_name_cached.__wrapped__(name)
    return _normalize_name_cached(name)


def normalize_category(cell: object, *, match_case: bool = False) -> str:
    """Return the same key for `Yes` and ` yes`, and for `1` and `1.0`. `007` keeps its zeros."""
    if type(cell) is str and cell.isascii() and cell.isalpha():  # Fast path: one ASCII word.
        return cell if match_case else cell.lower()
    if is_empty(cell):
        return ""
    # Some Parquet writers store strings as bytes.
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    if match := _INTEGRAL_DECIMAL.fullmatch(text):
        return match[1]
    return text if match_case else text.casefold()


def normalize_language(cell: object) -> str:
    """Return the same key for `pt-BR` and `PT_br`."""
    return "" if is_missing(cell) else normalize_category(cell).replace("_", "-")


def normalize_boolean(key: str) -> str:
    """Return "true" or "false" for any spelling of a boolean, and other categories unchanged."""
    return key if (value := BOOLEANS.get(key)) is None else "true" if value else "false"


def is_boolean_column(keys: Collection[str]) -> bool:
    """Whether the distinct, non-missing categories `keys` spell true and false.

    One other value is allowed beside words, such as "maybe" beside "yes" and "no".
    """
    if len(keys) > 2 and all(len(key) == 1 and key.isalpha() for key in keys):
        return False  # Initials, such as f, n and t, of which two would be merged.
    values = [BOOLEANS[key] for key in keys if key in BOOLEANS]
    if len(values) == len(keys):
        return len(set(values)) == 2 or set(keys) <= {"true", "false", "yes", "no"}
    return len(keys) == 3 and len(set(values)) == 2 and all(len(key) > 1 for key in keys)
