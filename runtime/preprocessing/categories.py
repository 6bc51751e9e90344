"""A category column's vocabulary, and the codes of its values."""

import hashlib
import re
from typing import Self

from mmedge.runtime.bundle.record import Record
from mmedge.runtime.tables.value_parsing import MISSING_VALUE_MARKERS

MISSING_CODE, UNKNOWN_CODE, FIRST_VALUE_CODE = 0, 1, 2
# A terminal's color code, an invisible character, or a single final period.
_STRAY_CHARACTERS = re.compile(r"\x1b\[[\d;]*m|[\0-\x1f\xad\u200b-\u200f\u2060\ufeff]|(?<!\.)\.$")


class CategoryVocabulary(Record):
    column: str
    values: list[str]
    expects_unknown_values: bool = False  # Whether they were so common that they need no warning.
    is_hashed: bool = False  # In a bundle, `values` holds hashes: they may be names or addresses.

    def redact(self) -> Self:
        """Return a vocabulary with the same codes, whose values cannot be read."""
        hashes = [self.hash_value(value) for value in self.values]
        return self.model_copy(update={"values": hashes, "is_hashed": True})

    def hash_value(self, value: str) -> str:
        return hashlib.blake2b(ascii((self.column, value)).encode(), digest_size=8).hexdigest()


class CodeMap(dict[str, int]):
    """Maps any parsed cell to its code. A known value is hashed only the first time."""

    def __init__(self, vocabulary: CategoryVocabulary) -> None:
        codes = {value: code for code, value in enumerate(vocabulary.values, FIRST_VALUE_CODE)}
        super().__init__(codes)
        self._vocabulary = vocabulary
        for marker in MISSING_VALUE_MARKERS:
            if self[marker] == UNKNOWN_CODE:
                self[marker] = MISSING_CODE

    def __missing__(self, value: str) -> int:
        if self._vocabulary.is_hashed and (code := self.get(self._vocabulary.hash_value(value))):
            return self.setdefault(value, code)
        cleaned_value = _STRAY_CHARACTERS.sub("", value)
        return UNKNOWN_CODE if cleaned_value in (value, "") else self[cleaned_value]
