"""Opening a plain or gzip-compressed text file, and streaming its lines."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from mmedge.runtime.errors import MmedgeError

MAX_LINE_CHARACTERS = 1 << 26


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding=encoding or "utf-8-sig", newline="") as file:
            yield file
    except (UnicodeError, LookupError) as error:
        raise MmedgeError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). "
            "Save it as UTF-8, or pass --encoding, such as cp1252 or utf-16."
        ) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise MmedgeError(f"{path} is corrupt or is not a gzip file: {error}") from error


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    with open_text(path, encoding) as file:
        lines = iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), "")
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise build_line_length_error(path, line_number)
            if line_number == 1 and "\0" in line:  # Probably UTF-16 with no byte-order mark.
                raise UnicodeError("it contains NUL bytes")
            yield line


def build_line_length_error(path: Path, line_number: int) -> MmedgeError:
    return MmedgeError(
        f"{path}, line {line_number} exceeds the limit of {MAX_LINE_CHARACTERS:,} characters. "
        "Expected one row per line."
    )
