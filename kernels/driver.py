"""Wraps the CUDA driver API calls that mmedge makes, and raises their error statuses."""

import ctypes
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver


class CudaError(RuntimeError):
    pass


class CudaOutOfMemory(CudaError):
    pass


def is_out_of_memory_message(message: str) -> bool:
    """TensorRT, ONNX Runtime, cuBLAS and cuDNN have no out-of-memory exception type."""
    return bool(
        re.search("out.?of.?memory|failed to allocate|alloc_failed", message, re.IGNORECASE)
    )


def call_cuda(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a binding, which returns (status, *results). Returns the first result, if any."""
    results = function(*arguments)
    if status := results[0]:
        error_type = CudaOutOfMemory if is_out_of_memory_message(status.name) else CudaError
        raise error_type(f"{function.__name__} failed with {status.name}")
    return results[1] if len(results) > 1 else None


@dataclass(slots=True)  # Not frozen: every call creates many, and `frozen` slows __init__.
class DeviceArray:
    """A non-owning view of device memory. PyTorch, CuPy and PyCUDA accept it."""

    pointer: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def slice_rows(self, start: int, count: int) -> "DeviceArray":
        pointer = self.pointer + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return DeviceArray(pointer, (count, *self.shape[1:]), self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.pointer, False)
        return {"shape": self.shape, "typestr": self.dtype.str, "data": data, "version": 3}


class Gpu:
    """One device's primary context, which TensorRT, ONNX Runtime and PyTorch use too.

    Call its methods, and those of its modules and kernels, while the context is current.
    """

    def __init__(self, device_index: int) -> None:
        try:
            call_cuda(driver.cuInit, 0)
        except RuntimeError as error:  # The bindings raise it when there is no driver.
            raise CudaError("no NVIDIA GPU with a working driver was found") from error
        if device_index >= (device_count := call_cuda(driver.cuDeviceGetCount)):
            raise CudaError(f"there is no GPU {device_index}; this machine has {device_count}")
        self.device_index = device_index
        device = call_cuda(driver.cuDeviceGet, device_index)
        padded_name = call_cuda(driver.cuDeviceGetName, 256, device)
        self.name: str = padded_name.split(b"\0")[0].decode().strip()
        attributes = driver.CUdevice_attribute
        major, minor, self.max_shared_bytes, texture_alignment = (
            call_cuda(driver.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                attributes.CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT,
            )
        )
        self.architecture = f"sm_{major}{minor}"
        self.alignment: int = max(512, texture_alignment)  # Bytes, for TensorRT's scratch memory.
        self.total_memory: int = call_cuda(driver.cuDeviceTotalMem, device)
        self.driver_cuda_major: int = call_cuda(driver.cuDriverGetVersion) // 1000
        self._context = call_cuda(driver.cuDevicePrimaryCtxRetain, device)

    @contextmanager
    def push_context(self) -> Iterator[None]:
        """On exit the thread's previous context is restored, since other libraries rely on it."""
        call_cuda(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def create_stream(self) -> int:
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(call_cuda(driver.cuStreamCreate, flags))

    def create_event(self) -> int:
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        return int(call_cuda(driver.cuEventCreate, flags))

    def allocate(self, size: int, pinned: bool = False) -> int:
        return int(call_cuda(driver.cuMemAllocHost if pinned else driver.cuMemAlloc, size))

    def free(self, pointer: int, pinned: bool = False) -> None:
        call_cuda(driver.cuMemFreeHost if pinned else driver.cuMemFree, pointer)

    def copy_async(self, destination: int, source: int, size: int, stream: int) -> None:
        """Either pointer may be pinned or device memory, which share a unified address space."""
        call_cuda(driver.cuMemcpyAsync, destination, source, size, stream)

    def fill_with_nan(self, array: DeviceArray, stream: int) -> None:
        call_cuda(driver.cuMemsetD8Async, array.pointer, 0xFF, array.nbytes, stream)

    def record_event(self, event: int, stream: int) -> None:
        call_cuda(driver.cuEventRecord, event, stream)

    def wait_event(self, event: int, stream: int) -> None:
        """Later work on `stream` waits for the most recent record of `event`."""
        call_cuda(driver.cuStreamWaitEvent, stream, event, 0)

    def synchronize_stream(self, stream: int) -> None:
        call_cuda(driver.cuStreamSynchronize, stream)

    def capture_graph(self, enqueue: Callable[[], None], stream: int) -> "CudaGraph":
        """Captures the work that `enqueue` submits to `stream`, without running it."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call_cuda(driver.cuStreamBeginCapture, stream, mode)
        try:
            enqueue()
        except BaseException as error:
            status, captured_graph = driver.cuStreamEndCapture(stream)
            if not status:
                driver.cuGraphDestroy(captured_graph)
            elif isinstance(error, CudaOutOfMemory):  # A capture forbids allocation.
                raise CudaError(f"cuStreamEndCapture failed with {status.name}") from error
            raise
        captured_graph = call_cuda(driver.cuStreamEndCapture, stream)
        try:
            accesses_host = any(map(_accesses_host, _list_nodes(captured_graph)))
            handle = int(call_cuda(driver.cuGraphInstantiate, captured_graph, 0))
        finally:
            driver.cuGraphDestroy(captured_graph)
        graph = CudaGraph(handle, accesses_host=accesses_host)
        weakref.finalize(graph, self._destroy_graph, graph.handle).atexit = False
        return graph

    def _destroy_graph(self, graph: int) -> None:
        with self.push_context():
            driver.cuGraphExecDestroy(graph)


def _list_nodes(graph: Any) -> list[Any]:
    *_, node_count = driver.cuGraphGetNodes(graph)
    return list(call_cuda(driver.cuGraphGetNodes, graph, node_count)) if node_count else []


def _accesses_host(node: Any) -> bool:
    node_type = call_cuda(driver.cuGraphNodeGetType, node)
    if node_type != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY:
        return bool(node_type == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_HOST)
    params = call_cuda(driver.cuGraphMemcpyNodeGetParams, node)
    operands = (params.srcMemoryType, params.srcDevice), (params.dstMemoryType, params.dstDevice)
    return not all(_is_device_memory(memory_type, pointer) for memory_type, pointer in operands)


def _is_device_memory(memory_type: Any, pointer: Any) -> bool:
    if memory_type == driver.CUmemorytype.CU_MEMORYTYPE_UNIFIED:
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        _, memory_type = driver.cuPointerGetAttribute(attribute, pointer)  # None if pageable.
    return bool(memory_type == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE)


@dataclass(frozen=True)
class CudaGraph:
    handle: int
    owner: object = None  # Keeps `handle` alive, if another library created it.
    accesses_host: bool = False  # Whether a replay copies host memory or calls a host function.

    def launch(self, stream: int) -> None:
        call_cuda(driver.cuGraphLaunch, self.handle, stream)


class CudaModule:
    def __init__(self, gpu: Gpu, cubin: bytes) -> None:
        self._gpu, self._module = gpu, call_cuda(driver.cuModuleLoadData, cubin)

    def get_kernel(self, name: str) -> "CudaKernel":
        function = call_cuda(driver.cuModuleGetFunction, self._module, name.encode())
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call_cuda(driver.cuFuncSetAttribute, function, attribute, self._gpu.max_shared_bytes)
        return CudaKernel(function, self._gpu.max_shared_bytes)


_C_TYPES: dict[type, Any] = {DeviceArray: ctypes.c_void_p, int: ctypes.c_int, float: ctypes.c_float}


@dataclass(frozen=True)
class CudaKernel:
    function: Any
    max_shared_bytes: int

    def launch(
        self,
        grid_size: int,
        block_size: int,
        shared_bytes: int,
        stream: int,
        arguments: Sequence[object],
    ) -> None:
        values = tuple(arg.pointer if isinstance(arg, DeviceArray) else arg for arg in arguments)
        types = tuple(_C_TYPES[type(arg)] for arg in arguments)
        config = (grid_size, 1, 1, block_size, 1, 1, shared_bytes, stream)
        call_cuda(driver.cuLaunchKernel, self.function, *config, (values, types), 0)
