"""Inference in FP16 or BF16. Residual sums and LayerNorm stay in FP32."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.train.encoders.pretrained import find_pretrained_encoders
from mmedge.train.encoders.residual_stream import ResidualStream
from mmedge.train.torch_backend.devices import get_kernels

_MAX_KERNEL_WIDTH = 4096  # The add_norm kernel has one thread for every four channels.


def convert_encoders_to_half(stage: nn.Module, dtype: torch.dtype) -> None:
    """Convert the pretrained encoders in place. Weights are cast here, not on each forward pass."""
    for _, encoder in list(find_pretrained_encoders(stage)):
        encoder.convert_to_half(dtype)


def add_norm(residual: Tensor, update: Tensor, norm: nn.LayerNorm, is_post_norm: bool) -> Tensor:
    """Return the normalized sum in `update`'s dtype, as the CUDA kernel does.

    `residual` is overwritten with the sum, or with the normalized sum if `is_post_norm`.
    """
    normalized: Tensor = norm(residual.add_(update))
    return (residual.copy_(normalized) if is_post_norm else normalized).to(update.dtype)


class HalfResidualStream(ResidualStream):
    """Sums in FP32, in place, and gives the blocks 16-bit inputs. Not differentiable."""

    def __init__(self, residual: Tensor, is_pre_norm: bool, dtype: torch.dtype) -> None:
        super().__init__(residual.float().contiguous(), is_pre_norm)
        width = residual.shape[-1]
        fits_kernel = width % 4 == 0 and width <= _MAX_KERNEL_WIDTH
        kernels = get_kernels(residual.device) if fits_kernel else None
        self._add_norm, self._dtype = kernels.add_norm if kernels else add_norm, dtype

    def normalize(self, norm: nn.Module | None) -> Tensor:
        return super().normalize(norm).to(self._dtype)

    def truncate(self, length: int) -> None:
        self.residual = self.residual[:, :length].contiguous()

    def add_norm(self, update: Tensor, norm: nn.Module) -> Tensor:
        assert isinstance(norm, nn.LayerNorm)
        return self._add_norm(self.residual, update, norm, not self.is_pre_norm)


class HalfPatchEmbedding(nn.Module):
    """Scales pixels to [-1, 1), exactly in both dtypes, so that the folded mean does not cancel."""

    def __init__(self, linear: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        assert isinstance(linear, nn.Linear)
        weight = linear.weight * 128
        self.weight = nn.Buffer(weight.to(dtype))
        self.bias = nn.Buffer((linear.bias + weight.sum(1)).to(dtype))

    def forward(self, patches: Tensor) -> Tensor:
        centered = patches.to(self.weight.dtype).sub_(128).mul_(1 / 128)
        return F.linear(centered, self.weight, self.bias)


class AutocastModel(nn.Module):
    """Runs a `transformers` model, whose layers are opaque, under autocast."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype

    def forward(self, **inputs: Tensor) -> Any:
        with torch.autocast(next(iter(inputs.values())).device.type, self.dtype):
            return self.model(**inputs)
