"""Loads a checkpoint's stages into an executor, as custom kernels or as PyTorch modules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmedge.kernels.driver import (
    CudaError,
    CudaGraph,
    CudaOutOfMemory,
    DeviceArray,
    Gpu,
    is_out_of_memory_message,
)
from mmedge.runtime.backends.cuda.arena import DeviceArrays
from mmedge.runtime.backends.cuda.branch_stream import BoundStage, BranchStream, Enqueue
from mmedge.runtime.backends.cuda.executor import CudaExecutor, wrap_startup_errors
from mmedge.runtime.backends.cuda.kernel_stage import create_kernel_stage
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.train.stage import Stage
from mmedge.train.torch_backend.devices import disable_cudnn_attention
from mmedge.train.torch_backend.full_precision import use_full_precision


def create_torch_executor(
    branches: Sequence[Branch], stages: Mapping[str, Stage], gpu: Gpu
) -> CudaExecutor:
    """`stages` must already be on `gpu`."""
    # The executor's non-blocking streams would not wait for the upload of the weights.
    torch.cuda.current_stream(gpu.device_index).synchronize()
    with wrap_startup_errors("torch", gpu.device_index), gpu.push_context():
        executor = CudaExecutor("torch", gpu, branches, lambda: _TorchGraphCapturer(gpu))
        for name, stage in stages.items():
            kernel, branch_stream = stage.get_cuda_kernel(), executor.streams[name]
            executor.stages[name] = (
                create_kernel_stage(branch_stream, *kernel) if kernel else _TorchStage(stage)
            )
    return executor


@contextmanager
def _use_stream(gpu: Gpu, stream: int) -> Iterator[None]:
    try:
        with (
            torch.cuda.stream(torch.cuda.ExternalStream(stream, gpu.device_index)),
            use_full_precision("cuda"),
            disable_cudnn_attention(),
            torch.no_grad(),
        ):
            yield
    except CudaError:
        raise
    except RuntimeError as error:
        if is_out_of_memory_message(str(error)):
            raise CudaOutOfMemory("PyTorch could not allocate memory") from None
        raise MmedgeError(f"PyTorch failed on cuda:{gpu.device_index}: {error}") from error


def _view_as_tensor(array: DeviceArray, gpu: Gpu) -> Tensor:
    tensor = torch.as_tensor(array, device=torch.device("cuda", gpu.device_index))
    assert tensor.data_ptr() == array.pointer  # It must be a view, not a copy.
    return tensor


@dataclass(frozen=True)
class _TorchStage:
    stage: Stage

    def bind(self, inputs: DeviceArrays, branch_stream: BranchStream) -> BoundStage:
        gpu, stream = branch_stream.gpu, branch_stream.stream
        with _use_stream(gpu, stream):
            input_tensors = {name: _view_as_tensor(array, gpu) for name, array in inputs.items()}
            # A dry run gives the output shapes. 1 is a valid token, length, code and index.
            dummy_inputs = {name: torch.ones_like(tensor) for name, tensor in input_tensors.items()}
            example_outputs = self.stage.run(dummy_inputs)
            outputs = {
                name: branch_stream.arena.allocate(tuple(tensor.shape), np.dtype(np.float32))
                for name, tensor in example_outputs.items()
            }
            output_tensors = {name: _view_as_tensor(array, gpu) for name, array in outputs.items()}

        def enqueue() -> None:
            with _use_stream(gpu, stream):
                for name, result in self.stage.run(input_tensors).items():
                    output_tensors[name].copy_(result)

        return BoundStage(outputs, enqueue, self.stage.is_capturable)


class _TorchGraphCapturer:
    """PyTorch must capture the graphs to retain their memory. A stream's graphs share a pool."""

    def __init__(self, gpu: Gpu) -> None:
        torch.cuda.empty_cache()  # Releases the memory of the stream's previous graphs.
        self._gpu, self._pool = gpu, torch.cuda.graph_pool_handle()

    def __call__(self, enqueue: Enqueue, stream: int) -> CudaGraph:
        # `torch.cuda.graph` would synchronize the device, and so wait for other calls.
        graph = torch.cuda.CUDAGraph()
        with _use_stream(self._gpu, stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                enqueue()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                graph.reset()
                raise
            graph.capture_end()
        return CudaGraph(graph.raw_cuda_graph_exec(), graph)
