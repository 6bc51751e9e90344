"""Decides which queued rows form a model's next batch, so that large requests delay no small one.

A small request runs whole, merged with other small ones. A large one runs in slices that each take
about `SLICE_SECONDS`. The two kinds of batch alternate, and large requests rotate.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from mmedge.runtime.outputs import Output
from mmedge.runtime.tables.columns import MEDIA_KINDS
from mmedge.runtime.tables.row_batch import RowBatch

SLICE_SECONDS = 0.06
_MAX_FIRST_SLICE_BYTES = 1 << 22  # Decoding time follows a file's size, which warm-up cannot know.


@dataclass(eq=False, slots=True)
class ScheduledRequest:
    rows: RowBatch
    output: Output
    # Set by the scheduler.
    queued_indices: Sequence[int] = ()
    slice_size: int = 0


@dataclass(slots=True)
class RowSlice[R: ScheduledRequest]:
    request: R
    row_indices: Sequence[int]

    @property
    def is_whole_request(self) -> bool:
        return len(self.row_indices) == self.request.rows.row_count


class RequestScheduler[R: ScheduledRequest]:
    def __init__(self, max_batch_size: int, seconds_per_row: float) -> None:
        """`seconds_per_row` is an estimate, which sets the size of a request's first slice."""
        self._max_batch_size = max_batch_size
        self._first_slice_size = self._clamp_slice_size(SLICE_SECONDS / seconds_per_row)
        self._small_requests, self._large_requests = deque[R](), deque[R]()
        self._is_large_next = False
        self.queued_row_count = 0

    def add_request(self, request: R) -> None:
        row_count = request.rows.row_count
        order, request.slice_size = self._plan_slices(request) if row_count > 1 else ([0], 1)
        if request.slice_size == row_count:
            request.queued_indices = range(row_count)
            self._small_requests.append(request)
        else:
            request.queued_indices = order
            self._large_requests.append(request)
        self.queued_row_count += row_count

    def remove_request(self, request: R) -> None:
        for queue in (self._small_requests, self._large_requests):
            if request in queue:
                queue.remove(request)
                self.queued_row_count -= len(request.queued_indices)

    def count_rows_ahead(self, row_count: int) -> int:
        """About how many queued rows run before a new request of `row_count` rows completes."""
        requests = chain(self._small_requests, self._large_requests)
        return sum(min(row_count, len(request.queued_indices)) for request in requests)

    def count_small_requests(self) -> int:
        return len(self._small_requests)

    def is_batch_ready(self, small_request_count: int) -> bool:
        """Whether that many small requests are queued, or waiting for them would gain nothing."""
        return (
            len(self._small_requests) >= small_request_count
            or self.queued_row_count >= self._max_batch_size
            or bool(self._large_requests)
        )

    def pop_batch(self) -> list[RowSlice[R]]:
        """Slices that have the same output. It is empty if nothing is queued."""
        is_large = bool(self._large_requests) and (self._is_large_next or not self._small_requests)
        self._is_large_next = not is_large
        batch = [self._pop_large_slice()] if is_large else self._pop_small_requests()
        self.queued_row_count -= sum(len(row_slice.row_indices) for row_slice in batch)
        return batch

    def record_slice_time(self, row_slice: RowSlice[R], seconds: float) -> None:
        """The size at most doubles, since one slice is a noisy estimate."""
        scale = SLICE_SECONDS / max(seconds, SLICE_SECONDS / 2)
        row_slice.request.slice_size = self._clamp_slice_size(scale * len(row_slice.row_indices))

    def _plan_slices(self, request: R) -> tuple[list[int], int]:
        """The order of the rows, and the size of the first slice.

        The largest rows run first, so a slice's time per row is an upper bound for the next one's.
        Texts of similar length also fill fewer buckets.
        """
        sizes = _measure_row_sizes(request)
        order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
        totals = list(accumulate(sizes[index] for index in order[: self._first_slice_size]))
        return order, max(1, bisect_right(totals, _MAX_FIRST_SLICE_BYTES))

    def _clamp_slice_size(self, row_count: float) -> int:
        return max(1, min(round(row_count), self._max_batch_size))

    def _pop_large_slice(self) -> RowSlice[R]:
        request = self._large_requests.popleft()
        indices, size = request.queued_indices, request.slice_size
        request.queued_indices = indices[size:]
        if request.queued_indices:
            self._large_requests.append(request)
        return RowSlice(request, indices[:size])

    def _pop_small_requests(self) -> list[RowSlice[R]]:
        """The oldest request, and the later ones for the same output that fit in its batch."""
        queue, batch, skipped, row_count = self._small_requests, list[RowSlice[R]](), list[R](), 0
        while queue and row_count + queue[0].rows.row_count <= self._max_batch_size:
            request = queue.popleft()
            if batch and request.output is not batch[0].request.output:
                skipped.append(request)
                continue
            batch.append(RowSlice(request, request.queued_indices))
            row_count += request.rows.row_count
        queue.extendleft(reversed(skipped))
        return batch


def _measure_row_sizes(request: ScheduledRequest) -> list[int]:
    """The characters of text plus the bytes of media in each row."""
    columns = [
        map(_measure_cell_size, request.rows.columns[column.name])
        for column in request.output.columns
        if column.kind == "text" or column.kind in MEDIA_KINDS
    ]
    return [*map(sum, zip(*columns, strict=True))] or [0] * request.rows.row_count


def _measure_cell_size(cell: Any) -> int:
    return len(cell) if isinstance(cell, str | bytes) else int(cell is not None)
