"""The transformer block of every native family, in every precision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mmedge.train.encoders.residual_stream import ResidualStream

type Weights = Mapping[str, Tensor]
type Activation = Callable[[Tensor], Tensor]
type AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # On [B, heads, T, D].


@dataclass(frozen=True)
class TransformerConfig:
    layer_count: int
    head_count: int
    activation: Activation
    norm_eps: float
    is_pre_norm: bool


def build_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    """Build a frozen layer that shares the tensors' memory."""
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.load_state_dict({"weight": weight, "bias": bias}, assign=True)
    return linear.requires_grad_(False)


def load_linear(weights: Weights, name: str, scale: Tensor | None = None) -> nn.Linear:
    """`scale` multiplies the outputs: DINOv2's LayerScale costs nothing once folded in."""
    weight = weights[f"{name}.weight"]
    bias = weights.get(f"{name}.bias", torch.zeros(len(weight)))
    if scale is not None:
        weight, bias = weight * scale[:, None], bias * scale
    return build_linear(weight, bias)


def load_norm(weights: Weights, name: str, eps: float) -> nn.Module:
    """Return a frozen LayerNorm, or the identity if `weights` has no such layer."""
    if (weight := weights.get(f"{name}.weight")) is None:
        return nn.Identity()
    norm = nn.LayerNorm(len(weight), eps)
    bias = weights.get(f"{name}.bias", torch.zeros_like(weight))
    norm.load_state_dict({"weight": weight, "bias": bias})
    return norm.requires_grad_(False)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, weights: Weights, index: int) -> None:
        super().__init__()
        self.heads, self.activation = config.head_count, config.activation
        self.query = load_linear(weights, f"{index}.query")
        self.key = load_linear(weights, f"{index}.key")
        self.value = load_linear(weights, f"{index}.value")
        self.qkv: nn.Linear | None = None  # Replaces those three in 16 bits.
        self.out = load_linear(weights, f"{index}.out", weights.get(f"{index}.scale1.weight"))
        self.up = load_linear(weights, f"{index}.up")
        self.down = load_linear(weights, f"{index}.down", weights.get(f"{index}.scale2.weight"))
        self.norm1 = load_norm(weights, f"{index}.norm1", config.norm_eps)
        self.norm2 = load_norm(weights, f"{index}.norm2", config.norm_eps)

    def forward(
        self,
        x: Tensor,
        stream: ResidualStream,
        attention: AttentionFunction,
        next_norm: nn.Module | None = None,
        query_count: int | None = None,
    ) -> Tensor:
        """Map this block's normalized input [B, T, C] to the next block's.

        Each residual sum is paired with the LayerNorm that follows it, so that one kernel can do
        both. In a pre-norm model, the second is `next_norm`, the next block's `norm1`.
        With `query_count`, only that many leading positions are computed.
        """
        norms = (self.norm2, next_norm) if stream.is_pre_norm else (self.norm1, self.norm2)
        if query_count is not None:
            stream.truncate(query_count)
        context = attention(*self._project_heads(x, query_count))
        x = stream.add_norm(self.out(context.transpose(1, 2).flatten(2)), norms[0])
        update = self.down(self.activation(self.up(x)))
        return stream.add(update) if norms[1] is None else stream.add_norm(update, norms[1])

    def convert_to_half(self, dtype: torch.dtype) -> None:
        """Cast the linear layers, and pack the query, key and value into one matrix product."""
        self.qkv = _concat_linears(dtype, self.query, self.key, self.value)
        del self.query, self.key, self.value
        self.out, self.up, self.down = (
            _concat_linears(dtype, linear) for linear in (self.out, self.up, self.down)
        )

    def _project_heads(self, x: Tensor, query_count: int | None) -> tuple[Tensor, Tensor, Tensor]:
        if self.qkv is not None:
            q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            return q[:, :, :query_count], k, v
        query_input = x if query_count is None else x[:, :query_count]
        q, k, v = (
            projected.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projected in (self.query(query_input), self.key(x), self.value(x))
        )
        return q, k, v


def _concat_linears(dtype: torch.dtype, *linears: nn.Linear) -> nn.Linear:
    weight = torch.cat([linear.weight for linear in linears])
    bias = torch.cat([linear.bias for linear in linears])
    return build_linear(weight.to(dtype), bias.to(dtype))
