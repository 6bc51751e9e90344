"""Converts the configuration and weights of a `transformers` model for `TransformerStack`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mmedge.runtime.errors import MmedgeError
from mmedge.train.encoders.block import Activation, TransformerConfig, Weights

ACTIVATIONS: dict[str, Activation] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
}

LINEAR_PATTERNS = {
    "query": "query|q_proj|q_lin",
    "key": "key|k_proj|k_lin",
    "value": "value|v_proj|v_lin",
    "out": r"attention\.output\.dense|o_proj|out_proj|out_lin",
    "up": r"intermediate\.dense|fc1|lin1",
    "down": r"(?<=\d\.)output\.dense|fc2|lin2",
}

# Text and audio keep their accuracy best with fewer layers.
DEPTH_PRUNING_FRACTIONS = ((1 / 6, 1.0), (1 / 3, 1.0))


@dataclass(frozen=True)
class WeightMap:
    """Maps native module names to patterns for the suffixes of `transformers` module names.

    The patterns have alternatives because `transformers` renames modules between releases.
    """

    block_patterns: Mapping[str, str]
    model_patterns: Mapping[str, str]  # For the weights outside the blocks.

    def rename_weights(self, state_dict: Weights) -> dict[str, Tensor]:
        """Return the weights under native names, such as `3.query.weight` and `words.weight`."""
        weights = {}
        for key, tensor in state_dict.items():
            block = re.search(r"\.(\d+\.)", key)
            for name, pattern in (self.block_patterns if block else self.model_patterns).items():
                if match := re.search(rf"(?:^|\.)(?:{pattern})(\.weight|\.bias)?$", key):
                    weights[f"{block[1] if block else ''}{name}{match[1] or '.weight'}"] = tensor
                    break
            else:
                if block:
                    raise MmedgeError(f"The encoder has an unsupported weight: {key}.")
        return weights


def is_supported_config(config: Any) -> bool:
    return _get_activation_name(config) in ACTIVATIONS and not getattr(config, "is_decoder", False)


def convert_config(config: Any, is_pre_norm: bool, default_eps: float = 1e-12) -> TransformerConfig:
    return TransformerConfig(
        layer_count=config.num_hidden_layers,
        head_count=config.num_attention_heads,
        activation=ACTIVATIONS[_get_activation_name(config)],
        norm_eps=getattr(config, "layer_norm_eps", default_eps),
        is_pre_norm=is_pre_norm,
    )


def _get_activation_name(config: Any) -> str:
    fields = "hidden_act", "activation", "activation_function"
    return next((str(getattr(config, field)) for field in fields if hasattr(config, field)), "")
