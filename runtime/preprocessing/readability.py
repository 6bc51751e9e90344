"""Detects text that an encoder's vocabulary cannot represent."""

import unicodedata
from collections.abc import Collection
from functools import lru_cache

from tokenizers import Tokenizer

UNKNOWN_LETTERS = "\U00010600\U00010601"  # Linear A, which no vocabulary covers.
_SCRIPT_SAMPLE_SIZE = 64  # Characters, evenly spaced over a cell.
_MIN_UNKNOWN_TOKEN_FRACTION = 1 / 8  # Below it, the unknown tokens' spans are not measured.
_MAX_MEASURED_CHARACTERS = 1024


@lru_cache(maxsize=1 << 16)
def get_script(character: str) -> str | None:
    """Return the first word of a letter's Unicode name, such as LATIN or CJK; else None."""
    if not character.isalpha():
        return None
    name = unicodedata.name(unicodedata.normalize("NFKC", character)[0], "")
    return name.replace("-", " ").partition(" ")[0]


class _LetterTable(dict[int, str | None]):
    """For `str.translate`: maps letters of `scripts` to 1, other letters to 0, the rest to None."""

    def __init__(self, scripts: Collection[str]) -> None:
        self._scripts = scripts

    def __missing__(self, code_point: int) -> str | None:
        script = get_script(chr(code_point))
        self[code_point] = None if script is None else str(int(script in self._scripts))
        return self[code_point]


class ReadabilityChecker:
    """A cell is unreadable if most of it is unknown tokens, or letters outside `scripts`.

    A vocabulary spells a script that it was not trained on letter by letter or byte by byte, with
    no unknown token. If `scripts` is None, only unknown tokens count.
    """

    def __init__(self, tokenizer: Tokenizer, scripts: Collection[str] | None) -> None:
        self._tokenizer = tokenizer
        self._letter_table = None if scripts is None else _LetterTable(scripts)
        # A Unigram model does not expose its unknown token, and a byte-level model has none.
        first, second = (tokenizer.encode(c, add_special_tokens=False).ids for c in UNKNOWN_LETTERS)
        self._unknown_id = first[-1] if first and first == second else -1

    def is_unreadable(self, cell: str, ids: list[int]) -> bool:
        """`ids` are the tokens of `cell`, which is not empty."""
        if not cell.isascii() and self._letter_table is not None:
            letters = cell[:: 1 + len(cell) // _SCRIPT_SAMPLE_SIZE].translate(self._letter_table)
            if 2 * letters.count("0") > len(letters):
                return True
        if ids.count(self._unknown_id) < _MIN_UNKNOWN_TOKEN_FRACTION * len(ids):
            return False
        text = " ".join(cell[:_MAX_MEASURED_CHARACTERS].split())
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        unknown_length = sum(end - start for i, (start, end) in spans if i == self._unknown_id)
        return not ids or 2 * unknown_length > len(text) - text.count(" ")
