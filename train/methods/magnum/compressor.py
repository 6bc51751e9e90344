"""MAGNUM's mid level: kNN, EdgePool and the virtual node's attention, with fixed shapes.

Ties decide most matchings, so each selection is a minimum followed by the lowest index that attains
it. `topk` and `argmax` do not specify how ties are broken, in PyTorch or in TensorRT.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.arrays import Arrays
from mmedge.train.stage import Stage
from mmedge.train.torch_backend.devices import get_kernels

if TYPE_CHECKING:
    from mmedge.train.torch_backend.cuda_kernels import TorchKernels

_LARGE_VALUE = 1e30


def _find_first_argmin(values: Tensor, indices: Tensor) -> Tensor:
    """Reduce the last axis, with keepdim. The index is valid even if `values` has NaN."""
    is_minimum = values == values.amin(-1, keepdim=True)
    return torch.where(is_minimum, indices, indices[-1]).amin(-1, keepdim=True)


def find_neighbors(nodes: Tensor, k: int) -> Tensor:
    """[B, N, k]: the k nearest neighbors of each target, in ascending order of index."""
    node_count = nodes.shape[1]
    indices = torch.arange(node_count, dtype=nodes.dtype, device=nodes.device)
    centered = nodes - nodes[:, :1]  # A common offset would cause catastrophic cancellation.
    # |s|² - 2 t·s orders the sources of a target as their distances do.
    distances = centered.square().sum(-1)[:, None] - 2 * centered @ centered.transpose(1, 2)
    distances = torch.where(indices[:, None] == indices, _LARGE_VALUE, distances)
    neighbors = []
    for _ in range(k):
        neighbors.append(_find_first_argmin(distances, indices))
        distances = torch.where(indices == neighbors[-1], _LARGE_VALUE, distances)
    remaining, ordered = torch.cat(neighbors, -1), []
    for _ in range(k):
        ordered.append(remaining.amin(-1, keepdim=True))
        remaining = torch.where(remaining == ordered[-1], indices[-1], remaining)
    return torch.cat(ordered, -1).long()


def compute_edge_scores(logits: Tensor, sources: Tensor) -> Tensor:
    """[B, N, k]. The sum runs in source order, so equal scores are equal bit for bit."""
    gathered = logits.gather(1, sources.flatten(1)).reshape(sources.shape)
    weights = (gathered - gathered.amax(-1, keepdim=True)).exp()
    total = weights[..., :1]
    for j in range(1, sources.shape[-1]):
        total = total + weights[..., j : j + 1]
    return 0.5 + weights / total


def match_edges(scores: Tensor, sources: Tensor) -> Tensor:
    """[B, N, k]: 1 for the edges that greedy matching selects, 0 for the others."""
    _, node_count, k = scores.shape
    edges = torch.arange(node_count * k, device=scores.device)
    indices, target = edges.to(scores.dtype), (edges // k).to(scores.dtype)
    source = sources.flatten(1).to(scores.dtype)
    cost = -scores.flatten(1)  # A free edge costs less than 0, and a blocked one 0.
    selected = torch.zeros_like(cost)
    for _ in range(node_count // 2):
        is_best = indices == _find_first_argmin(cost, indices)
        selected = torch.where(is_best & (cost < 0), 1.0, selected)
        best_source = torch.where(is_best, source, 0.0).amax(-1, keepdim=True)
        best_target = torch.where(is_best, target, 0.0).amax(-1, keepdim=True)
        is_adjacent = (
            (source == best_source)
            | (source == best_target)
            | (target == best_source)
            | (target == best_target)
        )
        cost = torch.where(is_adjacent, 0.0, cost)
    return selected.reshape(scores.shape)


class Compressor(Stage):
    """Takes nodes x with `logits` = w·x and `values` = W·x, since merging commutes with both.

    `query` is GATv2's transform of the virtual node. That node is the only target, so its
    embedding, the target weights and their bias are one free vector; the source bias is in
    `query` and `bias`.
    """

    outputs = ("vector",)

    def __init__(self, width: int, k: int) -> None:
        super().__init__()
        self.inputs = dict.fromkeys(("nodes", "logits", "values"), ("batch",))
        self.k = k
        self.query = nn.Parameter(torch.randn(width) * 0.1)
        self.attention = nn.Parameter(torch.randn(width) * width**-0.5)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, nodes: Tensor, logits: Tensor, values: Tensor) -> tuple[Tensor]:
        return self.compress_nodes(nodes, logits, values, get_kernels(nodes.device))

    def compress_nodes(
        self, nodes: Tensor, logits: Tensor, values: Tensor, kernels: "TorchKernels | None"
    ) -> tuple[Tensor]:
        """With `kernels`, CUDA kernels select the neighbors and edges, which have no gradient."""
        if nodes.shape[1] == 1:
            return (values[:, 0] + self.bias,)
        with torch.autocast(nodes.device.type, enabled=False):
            k = min(self.k, nodes.shape[1] - 1)
            sources = (kernels.find_neighbors if kernels else find_neighbors)(nodes.detach(), k)
            scores = compute_edge_scores(logits, sources)
            selected = (kernels.match_edges if kernels else match_edges)(scores.detach(), sources)
            # [B, target, source]: 1 where the source was merged into the target's slot.
            partner = (selected * (sources + 1)).sum(-1, keepdim=True) - 1
            slots = torch.arange(nodes.shape[1], dtype=nodes.dtype, device=nodes.device)
            merged_into = (partner == slots).to(values.dtype)
            scale = 1 + (selected * (scores - 1)).sum(-1, keepdim=True)
            merged = scale * (values + merged_into @ values)
            energy = (F.leaky_relu(merged + self.query, 0.2) * self.attention).sum(-1)
            weights = torch.where(merged_into.sum(1) > 0, -_LARGE_VALUE, energy).softmax(-1)
            return ((weights[..., None] * merged).sum(1) + self.bias,)

    def get_cuda_kernel(self) -> tuple[str, Arrays]:
        arrays = {name: value.detach().cpu().numpy() for name, value in self.named_parameters()}
        return "compressor", arrays | {"k": np.array(self.k, np.int32)}
