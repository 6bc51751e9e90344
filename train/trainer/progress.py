"""Progress and the remaining time: a bar on a terminal, and periodic lines in a log."""

import logging
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as ProgressBar

from mmedge.runtime.system.console import console

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 30


class ProgressReporter:
    def __init__(self, total: int, completed: int) -> None:
        self._total = total
        self._completed = self._initial_count = completed
        self._start_time = self._last_log_time = time.monotonic()
        self._bar = ProgressBar(
            BarColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            disable=not (console.is_terminal and log.isEnabledFor(logging.INFO)),
        )
        self._task_id = self._bar.add_task("", total=total, completed=completed)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._bar.stop()

    def advance(self, description: str, total: int | None = None) -> None:
        self._completed += 1
        self._total = total or self._total
        completed, total, now = self._completed, self._total, time.monotonic()
        step_seconds = (now - self._start_time) / (completed - self._initial_count)
        remaining_time = timedelta(seconds=round(step_seconds * (total - completed)))
        message = f"{description}, step {completed:,}/{total:,}, {remaining_time} remaining"
        self._bar.update(self._task_id, total=total, completed=completed, description=message)
        if self._bar.disable and now - self._last_log_time > _LOG_INTERVAL_SECONDS:
            log.info(message)
            self._last_log_time = now


def track_progress[T](items: Iterable[T], total: int, description: str) -> Iterator[T]:
    with ProgressReporter(total, 0) as progress:
        for item in items:
            yield item
            progress.advance(description)
