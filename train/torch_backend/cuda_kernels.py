"""Launches the custom kernels on PyTorch tensors, on PyTorch's current stream."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from mmedge.kernels.compressor import CompressorKernels
from mmedge.kernels.driver import CudaError, CudaOutOfMemory, DeviceArray, Gpu
from mmedge.kernels.residual import AddNormKernel
from mmedge.runtime.backends.cuda.kernel_stage import load_kernel_module
from mmedge.runtime.errors import MmedgeError


def view_as_device_array(tensor: Tensor) -> DeviceArray:
    assert tensor.is_contiguous()
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), np.dtype(f"V{tensor.itemsize}"))


class TorchKernels:
    """Each kernel method is equivalent to a reference function in standard PyTorch operators."""

    def __init__(self, device_index: int) -> None:
        try:
            self.gpu = Gpu(device_index)
            with self.gpu.push_context():
                self.compressor = CompressorKernels(load_kernel_module(device_index, "compressor"))
                self._add_norm = AddNormKernel(load_kernel_module(device_index, "residual"))
        except CudaOutOfMemory as error:
            raise MmedgeError(
                f"cuda:{device_index} has no free memory. Stop other processes on this GPU."
            ) from error

    def find_neighbors(self, nodes: Tensor, k: int) -> Tensor:
        nodes = nodes.float().contiguous()
        sources = nodes.new_empty((*nodes.shape[:2], k), dtype=torch.int32)
        with self.use_current_stream() as stream:
            self.compressor.find_neighbors(
                view_as_device_array(nodes), view_as_device_array(sources), stream
            )
        return sources.long()

    def match_edges(self, scores: Tensor, sources: Tensor) -> Tensor:
        scores, sources = scores.float().contiguous(), sources.int().contiguous()
        edge_mask = torch.empty_like(scores)
        with self.use_current_stream() as stream:
            self.compressor.match_edges(
                view_as_device_array(scores),
                view_as_device_array(sources),
                view_as_device_array(edge_mask),
                stream,
            )
        return edge_mask

    def add_norm(
        self, residual: Tensor, update: Tensor, norm: nn.LayerNorm, is_post_norm: bool
    ) -> Tensor:
        update = update.contiguous()
        output = torch.empty_like(update)
        arrays = [*map(view_as_device_array, (residual, update, norm.weight, norm.bias, output))]
        is_bf16 = update.dtype == torch.bfloat16
        with self.use_current_stream() as stream:
            self._add_norm.launch(arrays, norm.eps, is_post_norm, is_bf16, stream)
        return output

    @contextmanager
    def use_current_stream(self) -> Iterator[int]:
        try:
            with self.gpu.push_context():
                yield torch.cuda.current_stream(self.gpu.device_index).cuda_stream
        except CudaError as error:
            raise MmedgeError(f"On cuda:{self.gpu.device_index}, {error}.") from error
