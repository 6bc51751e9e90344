"""The CUDA executor. It owns the streams and buffers, and keeps tensors on the device."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import LifoQueue
from typing import Any

import numpy as np

from mmedge.kernels.driver import CudaError, CudaOutOfMemory, DeviceArray, Gpu
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.backends.bucket_limits import GPU_BUCKET_LIMIT
from mmedge.runtime.backends.cuda.arena import Arena, DeviceArrays, view_as_numpy
from mmedge.runtime.backends.cuda.branch_stream import (
    ArenaOutOfMemory,
    BranchStream,
    DeviceStage,
    GraphCapturer,
    create_driver_capturer,
)
from mmedge.runtime.backends.protocols import StageHook
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.buckets import (
    round_down_row_count,
    round_up_row_count,
    split_into_buckets,
)
from mmedge.runtime.system.forking import retain_after_fork

log = logging.getLogger(__name__)

# A larger input is uploaded on the session's stream, to overlap with compute. A smaller one is
# copied on its branch's stream, which takes fewer driver calls.
_OVERLAP_THRESHOLD_BYTES = 1 << 19


@dataclass(frozen=True)
class PendingVectors:
    """A branch's output vectors, which its stream may still be computing."""

    branch_stream: BranchStream
    device_array: DeviceArray
    pinned_array: DeviceArray | None  # Present if the vectors will be fetched.


@contextmanager
def wrap_startup_errors(backend_name: str, device_index: int) -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        message = f"Cannot start {backend_name} on cuda:{device_index}: {error}."
        raise MmedgeError(message) from error


class CudaExecutor:
    """Branches run concurrently, one stream each. Head and embedding stages share another."""

    bucket_limit = GPU_BUCKET_LIMIT
    max_concurrency = 2  # One call copies data or writes its output while the other computes.

    def __init__(
        self,
        name: str,
        gpu: Gpu,
        branches: Sequence[Branch],
        create_capturer: Callable[[], GraphCapturer] | None = None,
    ) -> None:
        """`gpu`'s context must be current here, and while `stages` is populated."""
        self.name, self.device, self.gpu = name, f"cuda:{gpu.device_index}", gpu
        create_capturer = create_capturer or partial(create_driver_capturer, gpu)
        head_stream, *branch_streams = (
            BranchStream(gpu, create_capturer, self.bucket_limit.max_rows)
            for _ in range(1 + len(branches))
        )
        self.streams = defaultdict[str, BranchStream](lambda: head_stream)  # By stage name.
        for branch, branch_stream in zip(branches, branch_streams, strict=True):
            self.streams |= dict.fromkeys(branch.stages, branch_stream)
        self.stages: dict[str, DeviceStage] = {}
        self._session_pool: LifoQueue[CudaSession] = LifoQueue()
        widths = {branch.stages[-1]: branch.width for branch in branches}
        lock = threading.Lock()
        for _ in range(self.max_concurrency):
            self._session_pool.put(CudaSession(gpu, self.stages, self.streams, widths, lock))
        self._process_id = os.getpid()
        retain_after_fork(self)

    @contextmanager
    def open_session(self, stage_hook: StageHook | None = None) -> Iterator["CudaSession"]:
        if self._process_id != os.getpid():
            raise MmedgeError(
                f"The model was loaded on {self.device} before this process forked, and CUDA does "
                "not work in a forked child. Load it after the fork, or pass it to a process that "
                "uses the `spawn` start method."
            )
        session = self._session_pool.get()
        session.stage_hook = stage_hook
        try:
            with self.gpu.push_context():
                try:
                    yield session
                finally:
                    session.reset()
        except CudaOutOfMemory as error:
            raise MmedgeError(
                f"{self.device} ran out of memory ({error}). Try a smaller --batch-size, or stop "
                "other processes on this GPU."
            ) from error
        except CudaError as error:
            raise MmedgeError(f"On {self.device}, {error}.") from error
        finally:
            self._session_pool.put(session)


class CudaSession:
    """One call's buffers. It locks the streams only to enqueue, and synchronizes only to fetch."""

    def __init__(
        self,
        gpu: Gpu,
        stages: Mapping[str, DeviceStage],
        streams: Mapping[str, BranchStream],
        vector_widths: Mapping[str, int],
        enqueue_lock: threading.Lock,
    ) -> None:
        self._gpu, self._stages, self._streams = gpu, stages, streams
        self._vector_widths, self._enqueue_lock = vector_widths, enqueue_lock
        self._pinned_arena, self._device_arena = Arena(gpu, pinned=True), Arena(gpu)
        self._session_stream, self._upload_event = gpu.create_stream(), gpu.create_event()
        # Each event is recorded after this call's last work on that stream.
        self._completion_events = defaultdict[BranchStream, int](gpu.create_event)
        self._pending_streams: set[BranchStream] = set()
        self.stage_hook: StageHook | None = None

    def encode(
        self,
        stages: Sequence[str],
        buckets: Sequence[Arrays],
        cached_vectors: Sequence[Array] = (),
        will_fetch: bool = False,
    ) -> PendingVectors:
        branch_stream, computed_count = self._streams[stages[0]], sum(map(_count_rows, buckets))
        shape = computed_count + len(cached_vectors), self._vector_widths[stages[-1]]
        dtype = np.dtype(np.float32)
        device_array = self._device_arena.allocate(shape, dtype)
        pinned_array = (
            self._pinned_arena.allocate(shape, dtype) if will_fetch or cached_vectors else None
        )
        bucket_stack, row_offset = list(reversed(buckets)), 0
        initial_max_batch_size = branch_stream.max_batch_size

        def copy_vectors(start: int, row_count: int, outputs: DeviceArrays) -> None:
            assert outputs["vector"].shape[1:] == device_array.shape[1:]
            for array in filter(None, (device_array, pinned_array)):
                self._copy(array.slice_rows(start, row_count), outputs["vector"], branch_stream)
            if pinned_array and cached_vectors and not start:
                view_as_numpy(pinned_array)[computed_count:] = cached_vectors
                self._copy(
                    device_array.slice_rows(computed_count, len(cached_vectors)),
                    pinned_array.slice_rows(computed_count, len(cached_vectors)),
                    branch_stream,
                )

        while bucket_stack:
            bucket = bucket_stack.pop()
            if (row_count := _count_rows(bucket)) > branch_stream.max_batch_size:
                bucket_stack += reversed(split_into_buckets(bucket, branch_stream.max_batch_size))
                continue
            try:
                self._enqueue_stages(stages, bucket, partial(copy_vectors, row_offset, row_count))
                row_offset += row_count
            except ArenaOutOfMemory:
                if row_count == 1:  # Splitting did not help.
                    branch_stream.max_batch_size = initial_max_batch_size
                    raise
                branch_stream.max_batch_size = round_down_row_count(row_count // 2)
                bucket_stack.append(bucket)
                log.warning(
                    f"GPU memory is low, so the batch size of {stages[0]} is now limited to "
                    f"{branch_stream.max_batch_size}."
                )
        return PendingVectors(branch_stream, device_array, pinned_array)

    def run(self, stage: str, inputs: Mapping[str, Any]) -> DeviceArrays:
        row_count, pinned_outputs = len([*inputs.values()][-1]), {}

        def download_outputs(outputs: DeviceArrays) -> None:
            for name, output in outputs.items():
                shape = (row_count, *output.shape[1:])
                pinned_outputs[name] = self._pinned_arena.allocate(shape, output.dtype)
                self._copy(pinned_outputs[name], output, self._streams[stage])

        self._enqueue_stages([stage], inputs, download_outputs)
        return pinned_outputs

    def fetch(self, result: PendingVectors | DeviceArray | Array) -> Array:
        if isinstance(result, np.ndarray):
            return result
        pinned_array = result.pinned_array if isinstance(result, PendingVectors) else result
        assert pinned_array
        self.synchronize()
        return view_as_numpy(pinned_array).copy()

    def synchronize(self) -> None:
        """Waits on the session's stream: a branch's may hold another call's later work too."""
        if self._pending_streams:
            while self._pending_streams:
                event = self._completion_events[self._pending_streams.pop()]
                self._gpu.wait_event(event, self._session_stream)
            self._gpu.synchronize_stream(self._session_stream)

    def reset(self) -> None:
        self.synchronize()  # After a failure, copies in flight still use these buffers.
        self._pinned_arena.reset()
        self._device_arena.reset()

    def _enqueue_stages(
        self,
        stage_names: Sequence[str],
        inputs: Mapping[str, Any],
        copy_outputs: Callable[[DeviceArrays], None],
    ) -> None:
        """Pads all inputs to one of a few batch sizes, so that a few graphs cover every batch."""
        gpu, branch_stream = self._gpu, self._streams[stage_names[0]]
        device_inputs = {
            name: value for name, value in inputs.items() if isinstance(value, PendingVectors)
        }
        host_inputs = {name: value for name, value in inputs.items() if name not in device_inputs}
        arrays = host_inputs | {name: value.device_array for name, value in device_inputs.items()}
        batch_size = round_up_row_count(max(array.shape[0] for array in arrays.values()))
        specs = tuple(
            (name, (batch_size, *array.shape[1:]), array.dtype) for name, array in arrays.items()
        )
        pinned_buffer, pinned_inputs = self._pinned_arena.allocate_packed(specs[: len(host_inputs)])
        for name, array in host_inputs.items():
            pinned_view = view_as_numpy(pinned_inputs[name])
            pinned_view[: len(array)] = array
            if len(array) < batch_size:
                pinned_view[len(array) :] = array[-1]
        upload_buffer = None
        if pinned_buffer.nbytes > _OVERLAP_THRESHOLD_BYTES:
            with suppress(CudaOutOfMemory):  # The upload then runs on the branch's stream.
                upload_buffer = self._device_arena.allocate(pinned_buffer.shape)

        def copy_inputs(input_buffer: DeviceArray, bound_inputs: DeviceArrays) -> None:
            if upload_buffer:
                gpu.copy_async(
                    upload_buffer.pointer,
                    pinned_buffer.pointer,
                    pinned_buffer.nbytes,
                    self._session_stream,
                )
                gpu.record_event(self._upload_event, self._session_stream)
                gpu.wait_event(self._upload_event, branch_stream.stream)
            self._copy(input_buffer, upload_buffer or pinned_buffer, branch_stream)
            # The padding rows of these inputs stay uninitialized. No index refers to them.
            for name, vectors in device_inputs.items():
                gpu.wait_event(self._completion_events[vectors.branch_stream], branch_stream.stream)
                self._copy(bound_inputs[name], arrays[name], branch_stream)

        with self._enqueue_lock:
            try:
                stages = {name: self._stages[name] for name in stage_names}
                copy_outputs(branch_stream.run_stages(stages, specs, copy_inputs, self.stage_hook))
            finally:
                gpu.record_event(self._completion_events[branch_stream], branch_stream.stream)
                self._pending_streams.add(branch_stream)

    def _copy(
        self, destination: DeviceArray, source: DeviceArray, branch_stream: BranchStream
    ) -> None:
        size = min(destination.nbytes, source.nbytes)
        self._gpu.copy_async(destination.pointer, source.pointer, size, branch_stream.stream)


def _count_rows(bucket: Arrays) -> int:
    return len(next(iter(bucket.values())))
