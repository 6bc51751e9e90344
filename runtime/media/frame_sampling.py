"""Choosing the frames that a player displays at evenly spaced times."""

from collections.abc import Sequence

import numpy as np

_MAX_JITTER = 0.25  # In frames. Within it, timestamps are a constant frame rate after rounding.


def select_frame_indices(start_times: Sequence[float], end_time: float, count: int) -> list[int]:
    """Return the frame at the middle of each of `count` equal intervals of time.

    `start_times` has each frame's presentation time in ascending order, in any unit.
    """
    boundaries, frame_count = np.array([*start_times, end_time], np.float64), len(start_times)
    grid, interval = np.linspace(boundaries[0], end_time, frame_count + 1, retstep=True)
    if np.abs(boundaries - grid).max() <= _MAX_JITTER * interval:
        return [frame_count * (2 * i + 1) // (2 * count) for i in range(count)]
    times = boundaries[0] + (end_time - boundaries[0]) * (np.arange(count) + 0.5) / count
    indices: list[int] = (np.searchsorted(boundaries[:-1], times, "right") - 1).tolist()
    return indices
