"""The pooling and output layers of a `sentence-transformers` model."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.bundle.record import Record
from mmedge.train.encoders.block import load_linear
from mmedge.train.encoders.prompted import MASK_VALUE
from mmedge.train.encoders.repository import ModelRepository

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class OutputLayerConfig(Record):
    subdirectory: str | None  # Of the weights of the linear layer that precedes the activation.
    activation: Literal["Normalize", "Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"]


class PoolingConfig(Record):
    modes: list[PoolingMode]  # Their outputs are concatenated.
    includes_prompt: bool
    prompt_length: int = 0  # The number of leading tokens that are not pooled.
    layers: list[OutputLayerConfig]
    max_width: int | None


class SentencePooler(nn.Module):
    """Maps token embeddings [B, T, C] and lengths [B] to [B, output_dim]."""

    def __init__(self, config: PoolingConfig, repository: ModelRepository, width: int) -> None:
        super().__init__()
        self.config, self.layers = config, nn.Sequential()
        width *= len(config.modes)
        for layer in config.layers:
            if layer.subdirectory is not None:
                self.layers.append(linear := _load_dense(repository, layer.subdirectory, width))
                width = linear.out_features
            is_normalize = layer.activation == "Normalize"
            self.layers.append(_Normalize() if is_normalize else getattr(nn, layer.activation)())
        self.output_dim = min(width, config.max_width or width)

    def forward(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        indices, last = torch.arange(hidden.shape[1], device=hidden.device), lengths[:, None] - 1
        first = last.clamp_max(self.config.prompt_length)
        pooled = [_pool_tokens(mode, hidden, indices, first, last) for mode in self.config.modes]
        features: Tensor = self.layers(torch.cat(pooled, 1))
        return features[:, : self.output_dim]


def _pool_tokens(
    mode: PoolingMode, hidden: Tensor, indices: Tensor, first: Tensor, last: Tensor
) -> Tensor:
    """Pool each row's tokens from index `first` to `last`, which are [B, 1] and inclusive."""
    start, end = (last if mode == "lasttoken" else first), (first if mode == "cls" else last)
    mask = ((indices >= start) & (indices <= end))[..., None]
    if mode == "max":
        return torch.where(mask, hidden, MASK_VALUE).amax(1)
    weights = mask.float()
    if mode == "weightedmean":  # Scaled, since the sum of the indices could overflow in FP16.
        weights = weights * ((indices + 1).float()[:, None] / 1024)
    total = weights.sum(1)
    weighted_sum = (torch.where(mask, hidden, 0.0) * weights).sum(1)
    return weighted_sum / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)


def _load_dense(repository: ModelRepository, subdirectory: str, input_width: int) -> nn.Linear:
    weights = {name: w.float() for name, w in repository.load_tensors(subdirectory).items()}
    if "linear.weight" not in weights or weights["linear.weight"].shape[1:] != (input_width,):
        raise repository.create_error(
            f"{subdirectory} has no linear.weight with {input_width} input features."
        )
    return load_linear(weights, "linear")
