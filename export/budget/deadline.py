"""The time limit of a search."""

import time


class Deadline:
    """All values are in seconds. `start_time` is a `time.monotonic()` value."""

    def __init__(self, limit: float, start_time: float) -> None:
        self.limit, self._start_time = limit, start_time
        self.reserved = 0.0  # For writing and testing the bundle after the search.

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining(self) -> float:
        return self.limit - self.reserved - self.elapsed
