"""Numbers, and users' text of any length and writing direction, as short plain text."""

import math
import re
import unicodedata

# Control characters other than tab and line breaks, and those that override the text's direction.
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def format_text(text: str, max_length: int) -> str:
    text = text if len(text) <= max_length else f"{text[: max_length - 1]}…"
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def format_name(name: str, max_length: int = 60) -> str:
    """Keep both ends of a long name. Isolate right-to-left text, which would reorder a sentence."""
    if len(name) > max_length:
        name = f"{name[: max_length // 2]}…{name[1 - max_length // 2 :]}"
    name = format_text(name, max_length)
    if any(unicodedata.bidirectional(char) in ("R", "AL", "AN") for char in name):
        return f"\N{FIRST STRONG ISOLATE}{name}\N{POP DIRECTIONAL ISOLATE}"
    return name


def format_number(value: float | None, scale: float | None = None) -> str:
    """With four decimals, as in the terminal, or fewer if `scale`, by default `value`, is large."""
    if value is None:
        return "\N{EN DASH}"
    scale = abs(value if scale is None else scale)
    if value and scale and not 1e-3 <= scale < 1e15:
        extra_digits = max(math.floor(math.log10(abs(value) / scale)), 0)
        return f"{value:.{3 + min(extra_digits, 12)}e}"
    decimals = 4 if scale < 10 else 2 if scale < 1000 else 0
    return f"{value:z,.{decimals}f}"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
