"""Dynamic batching: runs the batches that one model's scheduler forms, and returns their rows."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from mmedge.runtime.outputs import Output
from mmedge.runtime.pipeline import MAX_BATCH_SIZE
from mmedge.runtime.serving.limits import RequestError, ServerLimits
from mmedge.runtime.serving.scheduling import RequestScheduler, RowSlice, ScheduledRequest
from mmedge.runtime.serving.served_model import ServedModel
from mmedge.runtime.tables.row_batch import RowBatch, concat_row_batches, select_rows

type OutputColumns = list[Sequence[Any]]  # The last two are `warning` and `error`.

# How long to wait for the last batch's clients to send again, as a fraction of that batch's time.
_QUEUE_DELAY_FRACTION = 0.5
_MAX_QUEUE_DELAY_SECONDS = 0.01
_MAX_INLINE_ROWS = 64


@dataclass(eq=False, slots=True, kw_only=True)
class _PendingRequest(ScheduledRequest):
    future: "asyncio.Future[OutputColumns]"
    output_rows: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # Of finished slices.


type _Slice = RowSlice[_PendingRequest]


class DynamicBatcher:
    """Only the event loop touches its state. The model runs in a thread, unless it is fast."""

    def __init__(
        self, served: ServedModel, limits: ServerLimits, record_batch: Callable[[int, float], None]
    ) -> None:
        """`record_batch` receives each batch's row count and seconds."""
        self._pipeline, self._record_batch = served.model.pipeline, record_batch
        # A fast model's small batch takes less time than handing the GIL between threads.
        self._max_inline_rows = _MAX_INLINE_ROWS if served.is_fast else 0
        self._max_queued_rows = limits.max_queued_rows
        self._scheduler = RequestScheduler[_PendingRequest](
            min(limits.max_batch_size, MAX_BATCH_SIZE), served.seconds_per_row
        )
        self._awaited_request_count = 1
        self._batch_ready = asyncio.Event()

    def count_queued_rows(self) -> int:
        return self._scheduler.queued_row_count

    def check_capacity(self, row_count: int = 1) -> None:
        """Only the rows ahead of a request count, so large requests lock no small one out."""
        queued_row_count, limit = self._scheduler.queued_row_count, self._max_queued_rows
        if queued_row_count >= limit and self._scheduler.count_rows_ahead(row_count) >= limit:
            raise RequestError(
                429, f"The queue is full, with {queued_row_count:,} rows. Try again soon."
            )

    async def submit_rows(self, rows: RowBatch, output: Output) -> OutputColumns:
        self.check_capacity(rows.row_count)
        request = _PendingRequest(rows, output, future=asyncio.get_running_loop().create_future())
        self._scheduler.add_request(request)
        if self._scheduler.is_batch_ready(self._awaited_request_count):
            self._batch_ready.set()
        try:
            return await request.future
        except BaseException:  # The client disconnected, or one slice failed.
            self._scheduler.remove_request(request)
            raise

    async def run_worker(self) -> None:
        """Runs batches until it is cancelled. Several workers may run concurrently.

        A single client's request runs immediately. After a batch of several requests, the next one
        waits briefly for as many again, since one large batch costs less than two small ones.
        """
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "mmedge-model") as executor:
            while True:
                await self._wait_for_requests(1, None)
                if not (batch := self._scheduler.pop_batch()):
                    continue
                row_count = sum(len(row_slice.row_indices) for row_slice in batch)
                start = time.perf_counter()
                if row_count <= self._max_inline_rows:
                    results = self._run_batch(batch)
                else:
                    results = await loop.run_in_executor(executor, self._run_batch, batch)
                seconds = time.perf_counter() - start
                self._record_batch(row_count, seconds)
                if not batch[0].is_whole_request:
                    self._scheduler.record_slice_time(batch[0], seconds)
                _deliver_results(batch, results)
                request_count = len(batch)
                client_count = request_count + self._scheduler.count_small_requests()
                del batch, results
                # The responses are sent before the next batch can block the event loop.
                await asyncio.sleep(0)
                if request_count > 1:
                    timeout = min(_MAX_QUEUE_DELAY_SECONDS, _QUEUE_DELAY_FRACTION * seconds)
                    await self._wait_for_requests(client_count, timeout)

    async def _wait_for_requests(self, request_count: int, timeout: float | None) -> None:
        if not self._scheduler.is_batch_ready(request_count):
            self._awaited_request_count = request_count
            self._batch_ready.clear()
            loop = asyncio.get_running_loop()
            timer = timeout and loop.call_later(timeout, self._batch_ready.set)
            await self._batch_ready.wait()
            if timer:
                timer.cancel()

    def _run_batch(self, batch: Sequence[_Slice]) -> list[OutputColumns | Exception]:
        first = batch[0]
        try:
            if len(batch) > 1:
                rows = concat_row_batches([row_slice.request.rows for row_slice in batch])
            elif first.is_whole_request:
                rows = first.request.rows
            else:
                rows = select_rows(first.request.rows, first.row_indices)
            result = self._pipeline.compute_output(rows, first.request.output)
        except Exception as error:  # Retry each request alone, so that only the faulty one fails.
            if len(batch) == 1:
                return [error]
            return [self._run_batch([row_slice])[0] for row_slice in batch]
        columns, start = [column.to_pylist() for column in result.columns], 0
        results: list[OutputColumns | Exception] = []
        for row_slice in batch:
            end = start + len(row_slice.row_indices)
            results.append([column[start:end] for column in columns])
            start = end
        return results


def _deliver_results(batch: Sequence[_Slice], results: Sequence[OutputColumns | Exception]) -> None:
    for row_slice, result in zip(batch, results, strict=True):
        request = row_slice.request
        if request.future.done():  # The client disconnected.
            continue
        if isinstance(result, Exception):
            request.future.set_exception(result)
        elif row_slice.is_whole_request:
            request.future.set_result(result)
        else:
            output_rows, row_count = request.output_rows, request.rows.row_count
            output_rows.update(zip(row_slice.row_indices, zip(*result, strict=True), strict=True))
            if len(output_rows) == row_count:
                ordered_rows = map(output_rows.__getitem__, range(row_count))
                request.future.set_result(list(zip(*ordered_rows, strict=True)))
