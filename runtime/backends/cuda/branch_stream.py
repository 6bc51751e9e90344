"""One branch's CUDA stream, its arena, and its cache of CUDA graphs by input shape."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from mmedge.kernels.driver import CudaError, CudaGraph, CudaOutOfMemory, DeviceArray, Gpu
from mmedge.runtime.backends.cuda.arena import Arena, DeviceArrays, TensorSpec
from mmedge.runtime.backends.protocols import StageHook
from mmedge.runtime.bundle.manifest import StageEntry
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.garbage_collection import pause_garbage_collection

log = logging.getLogger(__name__)

MAX_CACHED_SHAPES = 340  # 12 padded batch sizes at each of the 28 padded lengths up to 4,096.
_CAPTURE_LOCK = threading.Lock()

type Enqueue = Callable[[], None]
# Captures the work on a stream. Returns None if that work is not capturable.
type GraphCapturer = Callable[[Enqueue, int], CudaGraph | None]


@dataclass(frozen=True)
class BoundStage:
    """A stage that is bound to fixed input and output addresses."""

    outputs: DeviceArrays
    enqueue: Enqueue
    is_capturable: bool = True
    # The library frees its host buffers after each run, so a replay must not access host memory.
    has_transient_host_buffers: bool = False
    warm_up_count: int = 1  # Runs for the library's lazy initialization, which is not capturable.


class DeviceStage(Protocol):
    def bind(self, inputs: DeviceArrays, branch_stream: "BranchStream") -> BoundStage:
        """Allocates outputs and scratch memory in `branch_stream.arena`, to run on its stream."""


class ArenaOutOfMemory(CudaOutOfMemory):
    """The input shape does not fit in device memory, even with an empty graph cache."""


@dataclass(frozen=True)
class _GraphCacheEntry:
    input_buffer: DeviceArray
    inputs: DeviceArrays  # Views of `input_buffer`.
    stages: dict[str, BoundStage]
    launchers: dict[tuple[str, ...], Enqueue]  # By the names of the stages that each one runs.


class BranchStream:
    """Not thread-safe. All input shapes share the arena, since a stream runs its work in order."""

    def __init__(
        self, gpu: Gpu, create_capturer: Callable[[], GraphCapturer], max_batch_size: int
    ) -> None:
        self.gpu, self.stream, self.arena = gpu, gpu.create_stream(), Arena(gpu)
        self.max_batch_size = max_batch_size
        self._create_capturer = create_capturer
        self._graph_cache: dict[object, _GraphCacheEntry] = {}
        self._clear_graph_cache()

    def allocate_outputs(self, entry: StageEntry, inputs: DeviceArrays) -> DeviceArrays:
        """Allocates the outputs of a bundle's stage, with dynamic axes sized from `inputs`."""
        sizes = get_axis_sizes(entry, inputs)
        return {
            port.name: self.arena.allocate(
                tuple(axis if isinstance(axis, int) else sizes[axis] for axis in port.shape),
                np.dtype(port.dtype),
            )
            for port in entry.outputs
        }

    def run_stages(
        self,
        stages: Mapping[str, DeviceStage],
        input_specs: tuple[TensorSpec, ...],
        copy_inputs: Callable[[DeviceArray, DeviceArrays], None],
        stage_hook: StageHook | None,
    ) -> DeviceArrays:
        """Enqueues `stages` in order. The last stage's outputs are valid until the next call.

        `copy_inputs(input_buffer, inputs)` enqueues the copies into the first stage's inputs.
        """
        names, had_cached_graphs = tuple(stages), bool(self._graph_cache)
        try:
            cached = self._graph_cache.get((names, input_specs)) or self._bind(stages, input_specs)
            copy_inputs(cached.input_buffer, cached.inputs)
            if stage_hook is None:
                self._launch(cached, names)
            else:
                for name in names:
                    self.gpu.synchronize_stream(
                        self.stream
                    )  # Excludes the copies from the stage's time.
                    with stage_hook(name):
                        self._launch(cached, (name,))
                        self.gpu.synchronize_stream(self.stream)
        except CudaOutOfMemory as error:
            self._clear_graph_cache()
            if not had_cached_graphs:
                raise ArenaOutOfMemory(str(error)) from None
        else:
            return cached.stages[names[-1]].outputs
        return self.run_stages(stages, input_specs, copy_inputs, stage_hook)

    def _bind(
        self, stages: Mapping[str, DeviceStage], input_specs: tuple[TensorSpec, ...]
    ) -> _GraphCacheEntry:
        if len(self._graph_cache) >= MAX_CACHED_SHAPES:
            self._clear_graph_cache()
        self.arena.reset()
        input_buffer, inputs = self.arena.allocate_packed(input_specs)
        entry = _GraphCacheEntry(input_buffer, inputs, {}, {})
        for name, stage in stages.items():
            entry.stages[name] = stage.bind(inputs, self)
            inputs = entry.stages[name].outputs
        self._graph_cache[tuple(stages), input_specs] = entry
        return entry

    def _launch(self, entry: _GraphCacheEntry, names: tuple[str, ...]) -> None:
        if names not in entry.launchers:
            entry.launchers[names] = self._capture_graph([entry.stages[name] for name in names])
        entry.launchers[names]()

    def _capture_graph(self, stages: Sequence[BoundStage]) -> Enqueue:
        """Returns a function that replays the graph, or runs uncapturable stages eagerly."""

        def enqueue() -> None:
            for stage in stages:
                stage.enqueue()

        if not all(stage.is_capturable for stage in stages):
            return enqueue
        for _ in range(max(stage.warm_up_count for stage in stages)):
            enqueue()
        for output in stages[-1].outputs.values():  # The first result must come from the graph.
            self.gpu.fill_with_nan(output, self.stream)
        self.gpu.synchronize_stream(self.stream)
        try:
            # Collecting another model would free device memory, and invalidate the capture.
            with _CAPTURE_LOCK, pause_garbage_collection():
                graph = self._capturer(enqueue, self.stream)
        except BaseException:  # The partly captured graph has been destroyed.
            self._clear_graph_cache()
            raise
        if (
            graph
            and graph.accesses_host
            and any(stage.has_transient_host_buffers for stage in stages)
        ):
            log.debug("Running a stage without a CUDA graph: it copies from host memory.")
            return enqueue
        return partial(graph.launch, self.stream) if graph else enqueue

    def _clear_graph_cache(self) -> None:
        """Evicts all graphs: destroying any one frees a PyTorch workspace that the others use."""
        self.gpu.synchronize_stream(self.stream)
        for entry in self._graph_cache.values():  # A traceback may still reference an entry.
            entry.launchers.clear()
            entry.stages.clear()
        self._graph_cache.clear()
        self.arena.release()
        with _CAPTURE_LOCK:
            self._capturer = self._create_capturer()


def get_axis_sizes(entry: StageEntry, inputs: DeviceArrays) -> dict[str, int]:
    return {
        axis: size
        for port in entry.inputs
        for axis, size in zip(port.shape, inputs[port.name].shape, strict=True)
        if isinstance(axis, str)
    }


def create_driver_capturer(gpu: Gpu) -> GraphCapturer:
    def capture_graph(enqueue: Enqueue, stream: int) -> CudaGraph | None:
        try:
            return gpu.capture_graph(enqueue, stream)
        except CudaOutOfMemory:
            raise
        except (CudaError, MmedgeError) as error:  # The warm-up succeeded, so only capture fails.
            log.debug(f"Running a stage without a CUDA graph: {error}")
        # ONNX Runtime reports the capture's error again in its next run.
        with suppress(MmedgeError):
            enqueue()
        return None

    return capture_graph
