"""Checks of the kernels against their references, for a GPU or the mock driver."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from mmedge.kernels.compressor import CompressorKernels
from mmedge.kernels.driver import DeviceArray, Gpu
from mmedge.kernels.residual import AddNormKernel
from mmedge.runtime.backends.cuda.arena import view_as_numpy
from mmedge.runtime.backends.cuda.kernel_stage import load_kernel_module
from mmedge.train.encoders.half_precision import add_norm
from mmedge.train.methods.magnum.compressor import Compressor

# (node_count, width, k), below and above the tile size of 32 nodes by 128 channels.
COMPRESSOR_CASES = [
    *((1, 8, 3), (2, 33, 3), (3, 7, 3), (9, 256, 3), (12, 45, 2), (13, 129, 5), (17, 16, 16)),
    *((32, 128, 3), (33, 19, 3), (70, 300, 4), (255, 31, 16), (256, 256, 3)),
]
# (width, dtype, is_post_norm)
ADD_NORM_CASES = [
    (4, torch.float16, False),
    (132, torch.bfloat16, True),
    (768, torch.float16, True),
    (4096, torch.bfloat16, False),
]


@contextmanager
def copy_to_device(*tensors):
    """Yields device copies of `tensors` and a stream, and copies them back on exit.

    Each array is a separate, exactly sized allocation, so a sanitizer detects overruns.
    """
    gpu = Gpu(0)
    with gpu.push_context(), ExitStack() as stack:
        stream, buffers = gpu.create_stream(), []
        for tensor in tensors:
            spec = tuple(tensor.shape), np.dtype(f"i{tensor.itemsize}")
            size = max(tensor.nbytes, 4)
            device_pointer, pinned_pointer = gpu.allocate(size), gpu.allocate(size, True)
            stack.callback(gpu.free, device_pointer)
            stack.callback(gpu.free, pinned_pointer, True)
            pinned_array = view_as_numpy(DeviceArray(pinned_pointer, *spec))
            view = torch.from_numpy(pinned_array).view(tensor.dtype)
            buffers.append((DeviceArray(device_pointer, *spec), view.copy_(tensor)))
            gpu.copy_async(device_pointer, pinned_pointer, tensor.nbytes, stream)
        yield [array for array, _ in buffers], stream
        for tensor, (array, view) in zip(tensors, buffers, strict=True):
            gpu.copy_async(view.data_ptr(), array.pointer, tensor.nbytes, stream)
            gpu.synchronize_stream(stream)
            tensor.copy_(view)


def make_compressor_inputs(row_count, node_count, width):
    """Nodes, logits and values. Multiples of 1/8 make distances exact, so ties are exact too."""
    torch.manual_seed(node_count)
    x, values, logits = (torch.randn(row_count, node_count, size) for size in (width, width, 1))
    x = (8 * x).round() / 8
    x[:2], logits[:2] = x[:2].round().clamp(-1, 1), 0  # Ties in distance and in score.
    x[1, node_count // 2 :] = x[1, 0]
    return x, logits[..., 0].contiguous(), values


def check_compressor(node_count, width, k, row_count):
    inputs = make_compressor_inputs(row_count, node_count, width)
    reference = Compressor(width, k).requires_grad_(False)
    reference.bias.normal_()
    for tensor in inputs:
        tensor[2, 0] = torch.nan
    (expected,) = reference(*inputs)
    sources = torch.full((row_count, node_count, min(k, node_count - 1)), -9999, dtype=torch.int32)
    actual = torch.full_like(expected, torch.nan)
    weights = reference.query, reference.attention, reference.bias
    with copy_to_device(*inputs, *weights, sources, actual) as (arrays, stream):
        kernels = CompressorKernels(load_kernel_module(0, "compressor"))
        kernels.compress(arrays[:3], arrays[3:6], *arrays[6:], stream)
    assert expected.isnan().all(1).tolist() == [row == 2 for row in range(row_count)]
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def check_matching(kernels, device, node_count, width, k, row_count):
    """Training's vectors equal the standard operators' bitwise, and its gradients are close."""
    module, results = Compressor(width, k).to(device), []
    for selected_kernels in (None, kernels):
        inputs = [
            tensor.to(device).requires_grad_()
            for tensor in make_compressor_inputs(row_count, node_count, width)
        ]
        (vector,) = module.compress_nodes(*inputs, selected_kernels)
        results.append((vector, torch.autograd.grad(vector.square().sum(), inputs[1:])))
    assert torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(*results)  # A GPU sums gradients in a nondeterministic order.


def check_add_norm(width, dtype, is_post_norm):
    torch.manual_seed(width)
    norm = torch.nn.LayerNorm(width).requires_grad_(False)
    norm.weight.normal_(), norm.bias.normal_()
    x, update = torch.randn(5, width) + 3, torch.randn(5, width).to(dtype)
    x[1] *= 1e6  # Overflows FP16.
    x[2], update[2], x[3, 0] = 7, 0, torch.nan
    expected_residual, actual = x.clone(), torch.full_like(update, torch.inf)
    expected = add_norm(expected_residual, update, norm, is_post_norm)
    with copy_to_device(x, update, norm.weight, norm.bias, actual) as (arrays, stream):
        kernel = AddNormKernel(load_kernel_module(0, "residual"))
        kernel.launch(arrays, norm.eps, is_post_norm, dtype == torch.bfloat16, stream)
    torch.testing.assert_close((x, actual), (expected_residual, expected), equal_nan=True)
    assert (actual == expected)[[0, 1, 2, 4]].float().mean() > 0.99  # Rounds to nearest.
