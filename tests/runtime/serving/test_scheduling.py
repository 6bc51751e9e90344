"""The order and size of batches, with mock times."""

import asyncio
from types import SimpleNamespace

import pyarrow as pa
import pytest

from mmedge.runtime.serving.batching import DynamicBatcher
from mmedge.runtime.serving.limits import RequestError, ServerLimits
from mmedge.runtime.serving.scheduling import SLICE_SECONDS, RequestScheduler, ScheduledRequest
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch

OUTPUT = SimpleNamespace(columns=[ColumnSpec(name="text", kind="text")])
SECONDS_PER_ROW = SLICE_SECONDS / 4


def build_rows(texts):
    return RowBatch(len(texts), {"text": list(texts)})


def add_request(scheduler, texts):
    scheduler.add_request(ScheduledRequest(build_rows(texts), OUTPUT))


def pop_texts(scheduler):
    return [
        "".join(row_slice.request.rows.columns["text"][index] for index in row_slice.row_indices)
        for row_slice in scheduler.pop_batch()
    ]


def test_small_requests_alternate_with_the_slices_of_large_ones_which_rotate():
    scheduler = RequestScheduler(256, SECONDS_PER_ROW)
    for texts in ("A" * 2000, "B" * 6, "C" * 2000):
        add_request(scheduler, texts)
    assert pop_texts(scheduler) == ["AAAA"]
    add_request(scheduler, "x")
    add_request(scheduler, "yy")
    assert pop_texts(scheduler) == ["x", "yy"]
    add_request(scheduler, "z")
    expected = [["BBBB"], ["z"], ["CCCC"], ["AAAA"], ["BB"], ["CCCC"], ["AAAA"]]
    assert [pop_texts(scheduler) for _ in expected] == expected
    assert scheduler.queued_row_count == 4000 - 5 * 4


def test_the_slice_size_follows_the_measured_time():
    scheduler, sizes = RequestScheduler(20, SECONDS_PER_ROW), []
    add_request(scheduler, "A" * 2000)
    for relative_time in (0, 0, 0, 0, 4, 1, 100, 1):
        (row_slice,) = scheduler.pop_batch()
        sizes.append(len(row_slice.row_indices))
        scheduler.record_slice_time(row_slice, relative_time * SLICE_SECONDS)
    assert sizes == [4, 8, 16, 20, 20, 5, 5, 1]


def test_the_largest_rows_run_first_and_limit_the_first_slice():
    scheduler = RequestScheduler(256, SECONDS_PER_ROW)
    add_request(scheduler, ["a", "b" * (2 << 20), "c" * (3 << 20)])
    assert [list(scheduler.pop_batch()[0].row_indices) for _ in range(3)] == [[2], [1], [0]]


class EchoPipeline:
    """Its one output column is the text."""

    def __init__(self):
        self.batches = []

    def compute_output(self, rows, output):
        self.batches.append(texts := rows.columns["text"])
        assert "fail" not in texts
        return SimpleNamespace(columns=[pa.array(texts)])


def create_batcher(pipeline):
    model = SimpleNamespace(pipeline=pipeline)
    served = SimpleNamespace(model=model, is_fast=True, seconds_per_row=SECONDS_PER_ROW)
    return DynamicBatcher(served, ServerLimits(64, 1024, 1 << 20), lambda *_: None)


def test_a_queue_that_is_full_for_a_large_request_admits_a_small_one():
    pipeline, texts = EchoPipeline(), [str(i * i % 1009) for i in range(2000)]

    async def send_requests():
        batcher = create_batcher(pipeline)
        large = asyncio.create_task(batcher.submit_rows(build_rows(texts), OUTPUT))
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="queue is full"):
            await batcher.submit_rows(build_rows(texts), OUTPUT)
        workers = [asyncio.create_task(batcher.run_worker()) for _ in range(2)]
        await asyncio.sleep(0)
        batch_count = len(pipeline.batches)
        assert await batcher.submit_rows(build_rows(["small"]), OUTPUT) == [["small"]]
        assert pipeline.batches.index(["small"]) == batch_count > 0 and not large.done()
        assert await large == [tuple(texts)] and not any(worker.done() for worker in workers)

    asyncio.run(send_requests())


def test_a_failed_or_abandoned_large_request_leaves_the_queue():
    async def send_requests():
        batcher = create_batcher(EchoPipeline())
        worker = asyncio.create_task(batcher.run_worker())
        with pytest.raises(AssertionError):
            await batcher.submit_rows(build_rows(["fail"] * 2000), OUTPUT)
        assert batcher.count_queued_rows() == 0
        large = asyncio.create_task(batcher.submit_rows(build_rows("A" * 2000), OUTPUT))
        await asyncio.sleep(0)
        large.cancel()
        await asyncio.wait([large])
        assert batcher.count_queued_rows() == 0 and not worker.done()

    asyncio.run(send_requests())
