"""ModernBERT: pre-norm blocks with rotary positions, sliding-window attention and a gated MLP.

Without prompts, the encoder computes exactly what was pretrained. With prompts:

- Every prompt has rotary position 0, like CLS. The tokens keep their pretrained positions, and the
  prompts have no order among themselves, as in BERT, where they get no position embedding.
- The prompts and CLS are the output nodes, so they attend to the whole text in every layer.
- Every token attends to the prompts in addition to its window, as to Longformer's global tokens.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.train.encoders.block import Activation, AttentionFunction, TransformerConfig, Weights
from mmedge.train.encoders.families.native import ACTIVATIONS, DEPTH_PRUNING_FRACTIONS, WeightMap
from mmedge.train.encoders.families.text import TextFamily
from mmedge.train.encoders.prompted import MASK_VALUE, TextEncoder
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.stack import TransformerStack

_SLIDING = "sliding_attention"


class RotaryEmbedding(nn.Module):
    """Looks up cosines and sines in tables, since an FP16 graph would round computed angles."""

    def __init__(self, theta: float, head_size: int, position_ids: Tensor) -> None:
        super().__init__()
        frequencies = 1.0 / theta ** (torch.arange(0, head_size, 2) / head_size)
        angles = position_ids[:, None] * frequencies
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], 1), persistent=False)
        self.sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], 1), persistent=False)

    def forward(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return F.embedding(indices, self.cos), F.embedding(indices, self.sin)


class ModernBertStack(TransformerStack):
    def __init__(self, config: Any, weights: Weights, max_tokens: int, prompt_count: int) -> None:
        stack_config = TransformerConfig(
            layer_count=config.num_hidden_layers,
            head_count=config.num_attention_heads,
            activation=partial(_apply_gate, ACTIVATIONS[config.hidden_activation]),
            norm_eps=config.norm_eps,
            is_pre_norm=True,
        )
        super().__init__(stack_config, weights)
        self.layer_types: list[str] = list(config.layer_types)
        self.window_radius: int = config.local_attention // 2
        self.prompt_count = prompt_count
        head_size = config.hidden_size // config.num_attention_heads
        position_ids = torch.arange(-prompt_count, max_tokens).clamp_min(0)
        self.rotary = nn.ModuleDict()
        for layer_type in dict.fromkeys(self.layer_types):
            theta = config.rope_parameters[layer_type]["rope_theta"]
            self.rotary[layer_type] = RotaryEmbedding(theta, head_size, position_ids)

    def build_attentions(
        self, x: Tensor, mask: Tensor | None, query_count: int | None
    ) -> Sequence[AttentionFunction]:
        assert mask is not None
        indices = torch.arange(x.shape[1], device=x.device)
        rotations = {layer_type: rotary(indices) for layer_type, rotary in self.rotary.items()}
        window_mask = torch.where(self._build_window_mask(indices), mask, MASK_VALUE)
        layer_types = self.layer_types[: len(self.blocks)]
        attentions = [
            partial(_attend, rotations[name], window_mask if name == _SLIDING else mask, None)
            for name in layer_types
        ]
        if query_count is not None:  # The last block has only global queries.
            attentions[-1] = partial(_attend, rotations[layer_types[-1]], mask, query_count)
        return attentions

    def convert_to_half(self, dtype: torch.dtype) -> None:
        super().convert_to_half(dtype)
        self.rotary.to(dtype)

    def _build_window_mask(self, indices: Tensor) -> Tensor:
        """Boolean, [T, T]: whether each query attends to each key in a sliding-window layer."""
        queries, keys = indices[:, None], indices[None]
        is_near = (keys >= queries - self.window_radius) & (keys <= queries + self.window_radius)
        if not self.prompt_count:
            return is_near
        return is_near | (queries <= self.prompt_count) | (keys < self.prompt_count)


def _attend(
    rotation: tuple[Tensor, Tensor],
    mask: Tensor,
    query_count: int | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    # With `query_count`, all queries are at position 0, whose rotation is the identity.
    q = _rotate(q, *rotation) if query_count is None else q
    return F.scaled_dot_product_attention(q, _rotate(k, *rotation), v, mask)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x: [B, heads, T, D]. The first half of `sin` is already negated."""
    first_half, second_half = x.chunk(2, -1)
    return x * cos + torch.cat([second_half, first_half], -1) * sin


def _apply_gate(activation: Activation, x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return activation(gate) * value


class ModernBertFamily(TextFamily):
    pruning_fractions = DEPTH_PRUNING_FRACTIONS
    weight_map = WeightMap(
        block_patterns={
            "qkv": r"attn\.Wqkv",
            "out": r"attn\.Wo",
            "up": r"mlp\.Wi",
            "down": r"mlp\.Wo",
            "norm1": "attn_norm",
            "norm2": "mlp_norm",
        },
        model_patterns={
            "words": "tok_embeddings",
            "first_norm": r"embeddings\.norm",
            "last_norm": "final_norm",
        },
    )

    def supports(self, model: Any) -> bool:
        config = model.config
        rope_types = {config.rope_parameters[name]["rope_type"] for name in config.layer_types}
        return config.hidden_activation in ACTIVATIONS and rope_types == {"default"}

    def build_encoder(
        self, repository: ModelRepository, model: Any, recipe: Recipe, prompt_count: int
    ) -> TextEncoder:
        assert isinstance(recipe, TextRecipe)
        weights = self.weight_map.rename_weights(model.state_dict())
        for key in [key for key in weights if ".qkv." in key]:
            for name, chunk in zip(("query", "key", "value"), weights[key].chunk(3), strict=True):
                weights[key.replace("qkv", name)] = chunk.clone()
        layers = ModernBertStack(model.config, weights, recipe.max_tokens, prompt_count)
        return TextEncoder(weights["words.weight"], None, layers, prompt_count)
