"""A stack of transformer blocks, with the layers before and after them."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.train.encoders.block import (
    AttentionFunction,
    Block,
    TransformerConfig,
    Weights,
    load_linear,
    load_norm,
)
from mmedge.train.encoders.half_precision import HalfResidualStream
from mmedge.train.encoders.residual_stream import ResidualStream


class TransformerStack(nn.Module):
    def __init__(self, config: TransformerConfig, weights: Weights) -> None:
        super().__init__()
        self.is_pre_norm, self.dtype = config.is_pre_norm, torch.float32
        self.first_norm = load_norm(weights, "first_norm", config.norm_eps)
        is_factorized = "projection.weight" in weights  # Embeddings narrower than the blocks.
        self.projection = load_linear(weights, "projection") if is_factorized else nn.Identity()
        self.blocks = nn.ModuleList(Block(config, weights, i) for i in range(config.layer_count))
        self.last_norm = load_norm(weights, "last_norm", config.norm_eps)

    def project_embeddings(self, embeddings: Tensor) -> Tensor:
        """Map embeddings to the input of `forward`, where the prompts are prepended."""
        x: Tensor = self.projection(self.first_norm(embeddings))
        return x

    def forward(self, x: Tensor, mask: Tensor | None, query_count: int | None) -> Tensor:
        """x: [B, T, C]. mask: additive, [B, 1, 1, T].

        With `query_count`, the last block computes only that many leading positions.
        """
        blocks, stream = self._get_blocks(), self._start_stream(x)
        x = stream.normalize(blocks[0].norm1 if self.is_pre_norm else None)
        mask = None if mask is None else mask.to(self.dtype)
        attentions = self.build_attentions(x, mask, query_count)
        for i, block in enumerate(blocks[:-1]):
            x = block(x, stream, attentions[i], next_norm=blocks[i + 1].norm1)
        blocks[-1](x, stream, attentions[-1], query_count=query_count)
        output: Tensor = self.last_norm(stream.residual)
        return output

    def build_attentions(
        self, x: Tensor, mask: Tensor | None, query_count: int | None
    ) -> Sequence[AttentionFunction]:
        """Return one function per block. Override it for rotary positions or sparse attention."""
        return [partial(F.scaled_dot_product_attention, attn_mask=mask)] * len(self.blocks)

    def convert_to_half(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        for block in self._get_blocks():
            block.convert_to_half(dtype)

    def _get_blocks(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def _start_stream(self, x: Tensor) -> ResidualStream:
        if self.dtype != torch.float32:
            return HalfResidualStream(x, self.is_pre_norm, self.dtype)
        if torch.is_autocast_enabled(x.device.type):  # One cast here avoids one per matrix product.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return ResidualStream(x, self.is_pre_norm)
