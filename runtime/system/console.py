"""Progress and messages, on standard error."""

import logging
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(escape_lines(self.format(record)))


def enable_console_logging() -> None:
    """Print the `mmedge` logger's messages, unless the application has set its level itself."""
    log = logging.getLogger("mmedge")
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
        log.addHandler(_ConsoleHandler())
        log.propagate = False


def escape_control_characters(text: str) -> str:
    """`text` with terminal control characters escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def escape_lines(text: str) -> str:
    return "\n".join(map(escape_control_characters, text.split("\n")))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns as plain text."""
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(escape_control_characters(title)))
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    renderer = Console(width=200, color_system=None)
    with renderer.capture() as capture:
        renderer.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
