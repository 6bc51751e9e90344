"""Stages that run as custom CUDA kernels, which are compiled on first use and cached on disk."""

from contextlib import suppress
from functools import cache, partial

import numpy as np

from mmedge.kernels.compilation import compile_kernel, read_kernel_source
from mmedge.kernels.compressor import CompressorKernels
from mmedge.kernels.driver import CudaError, CudaModule, CudaOutOfMemory, Gpu
from mmedge.runtime.arrays import Arrays
from mmedge.runtime.backends.cache import get_cache_path, read_cache_entry, write_cache_entry
from mmedge.runtime.backends.cuda.arena import Arena, DeviceArrays, view_as_numpy
from mmedge.runtime.backends.cuda.branch_stream import BoundStage, BranchStream, DeviceStage


@cache
def load_kernel_module(device_index: int, name: str) -> CudaModule:
    """The device's context must be current here, and while the module is used."""
    gpu = Gpu(device_index)
    path = get_cache_path(".cubin", read_kernel_source(name), gpu.architecture)
    if cached_cubin := read_cache_entry(path):
        with suppress(CudaError):  # It was compiled under another driver.
            return CudaModule(gpu, cached_cubin)
    cubin = compile_kernel(name, gpu.architecture)
    try:
        module = CudaModule(gpu, cubin)
    except CudaOutOfMemory:
        raise
    except CudaError as error:
        raise CudaError(f"{error}; NVRTC's CUDA version may be newer than the driver's") from error
    write_cache_entry(path, cubin)
    return module


class _CompressorStage:
    def __init__(self, branch_stream: BranchStream, parameters: Arrays) -> None:
        gpu, stream, self._k = branch_stream.gpu, branch_stream.stream, int(parameters["k"])
        self._kernels = CompressorKernels(load_kernel_module(gpu.device_index, "compressor"))
        weights = np.stack([parameters[name] for name in ("query", "attention", "bias")])
        self._weight_arena, pinned_arena = Arena(gpu), Arena(gpu, pinned=True)
        device_weights = self._weight_arena.allocate(weights.shape, weights.dtype)
        pinned_weights = pinned_arena.allocate(weights.shape, weights.dtype)
        view_as_numpy(pinned_weights)[...] = weights
        gpu.copy_async(device_weights.pointer, pinned_weights.pointer, weights.nbytes, stream)
        gpu.synchronize_stream(stream)
        self._weights = [device_weights.slice_rows(i, 1) for i in range(len(weights))]

    def bind(self, inputs: DeviceArrays, branch_stream: BranchStream) -> BoundStage:
        arrays = [inputs[name] for name in ("nodes", "logits", "values")]
        row_count, node_count, width = arrays[0].shape
        k = min(self._k, node_count - 1)
        sources = branch_stream.arena.allocate((row_count, node_count, k), np.dtype(np.int32))
        vector = branch_stream.arena.allocate((row_count, width), arrays[0].dtype)
        enqueue = partial(
            self._kernels.compress, arrays, self._weights, sources, vector, branch_stream.stream
        )
        return BoundStage({"vector": vector}, enqueue)


def create_kernel_stage(branch_stream: BranchStream, name: str, parameters: Arrays) -> DeviceStage:
    return {"compressor": _CompressorStage}[name](branch_stream, parameters)
