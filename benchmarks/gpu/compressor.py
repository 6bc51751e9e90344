"""The compressor alone: our kernel, its standard operators, and PyTorch Geometric."""

from functools import partial

import torch

from benchmarks.baselines.runtimes.gpu_peers import capture_cuda_graph, synchronize
from benchmarks.baselines.runtimes.paper_stack import GeometricCompressor
from benchmarks.support.timing import measure_latencies
from mmedge.train.methods.magnum.compressor import Compressor
from mmedge.train.methods.magnum.nodes import NodeStage
from mmedge.train.torch_backend.devices import get_kernels

WIDTH, K = 256, 3
KERNEL, OPERATORS = "kernel", "standard operators in a CUDA graph"
WITH_PRODUCTS, GEOMETRIC = "kernel after its two products", "PyTorch Geometric"
_REPEATS = 10  # Per synchronization, whose overhead would otherwise dominate.
_MAX_GEOMETRIC_NODES = 12  # Its matching is a Python loop over the edges.


def run_kernel(kernels, compressor, inputs):
    from mmedge.train.torch_backend.cuda_kernels import view_as_device_array

    row_count, node_count, _ = inputs[0].shape
    sources = inputs[0].new_empty(
        (row_count, node_count, min(K, node_count - 1)), dtype=torch.int32
    )
    vector = inputs[0].new_empty((row_count, WIDTH))
    weights = compressor.query, compressor.attention, compressor.bias
    arguments = [[*map(view_as_device_array, tensors)] for tensors in (inputs, weights)]
    with kernels.use_current_stream() as stream:
        kernels.compressor.compress(
            *arguments, view_as_device_array(sources), view_as_device_array(vector), stream
        )
    return vector


def measure_compressor(device, row_count, node_count, seconds):
    """Microseconds per call, on nodes that are already on the device."""
    torch.manual_seed(0)
    identity = torch.nn.Identity()
    identity.output_dim = WIDTH
    stage, compressor = NodeStage(identity, {}, WIDTH).to(device), Compressor(WIDTH, K).to(device)
    stage.project, nodes = identity, torch.randn(row_count, node_count, WIDTH, device=device)
    inputs = stage(nodes)
    contenders = {
        OPERATORS: capture_cuda_graph(
            lambda: compressor.compress_nodes(*inputs, kernels=None)[0], device
        )
    }
    if kernels := get_kernels(device):
        contenders[KERNEL] = capture_cuda_graph(
            partial(run_kernel, kernels, compressor, inputs), device
        )
    if node_count <= _MAX_GEOMETRIC_NODES:
        contenders[GEOMETRIC] = partial(GeometricCompressor(stage, compressor).to(device), nodes)
    if kernels and GEOMETRIC in contenders:
        contenders[WITH_PRODUCTS] = capture_cuda_graph(
            lambda: run_kernel(kernels, compressor, stage(nodes)), device
        )

    def run_repeatedly(contender, repeat_count):
        for _ in range(repeat_count):
            contender()
        synchronize(device)

    expected = contenders[OPERATORS]().clone()
    is_close = {
        name: (contender() - expected).abs().amax(1) < 1e-3
        for name, contender in contenders.items()
    }
    repeat_counts = {name: [1 if name == GEOMETRIC else _REPEATS] for name in contenders}
    timings = measure_latencies(
        {n: partial(run_repeatedly, contender) for n, contender in contenders.items()},
        repeat_counts,
        seconds,
    )
    metrics = {
        name: {
            "us": 1000 * timing["ms"] / repeat_counts[name][0],
            "range": [1000 * limit / repeat_counts[name][0] for limit in timing["range"]],
            "rows_within_1e-3": float(is_close[name].float().mean()),
        }
        for name, timing in timings.items()
    }
    pairs = ((KERNEL, OPERATORS), (WITH_PRODUCTS, GEOMETRIC))
    ratios = {
        f"{kernel} against {peer}": metrics[peer]["us"] / metrics[kernel]["us"]
        for kernel, peer in pairs
        if kernel in metrics
    }
    return {"sides": metrics, "ratios": ratios}
