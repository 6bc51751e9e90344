"""The module that every encoder family builds, and queries over the ones inside a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from mmedge.train.encoders.families.base import EncoderFamily


class PretrainedEncoder(nn.Module, ABC):
    """Returns [B, prompts + 1, C], the prompts and then CLS, or [B, T, C] if it has no prompts."""

    family: "EncoderFamily"  # Set by `PinnedModel.build_encoder`.
    layers: nn.Module  # LoRA adapts the linear layers in here.
    prompts: nn.Parameter | None
    output_dim: int

    @abstractmethod
    def convert_to_half(self, dtype: torch.dtype) -> None:
        """Convert in place for inference in FP16 or BF16. Any adapters must be folded first."""

    def list_backbone_parameters(self) -> list[nn.Parameter]:
        """List all parameters but the prompts and any token embedding table."""
        return [parameter for parameter in self.parameters() if parameter is not self.prompts]


def find_pretrained_encoders(
    model: nn.Module, prefix: str = ""
) -> Iterator[tuple[str, PretrainedEncoder]]:
    for name, module in model.named_modules(prefix=prefix):
        if isinstance(module, PretrainedEncoder):
            yield name, module


def find_backbone_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for _, encoder in find_pretrained_encoders(model)
        for parameter in encoder.list_backbone_parameters()
    }


def get_lr_multipliers(
    model: nn.Module, prefix: str = "", scale: float = 1.0, prompt_scale: float = 1.0
) -> dict[str, float]:
    """Map the name of each trainable parameter of the pretrained encoders to its lr multiplier.

    That is `prompt_scale` for prompts, and `scale` times the family's multiplier for the rest.
    """
    multipliers = {}
    for encoder_name, encoder in find_pretrained_encoders(model, prefix):
        by_parameter = encoder.family.get_lr_multipliers(encoder)
        for name, parameter in encoder.named_parameters(encoder_name):
            if parameter is encoder.prompts:
                multipliers[name] = prompt_scale
            elif parameter.requires_grad:
                multipliers[name] = scale * by_parameter.get(parameter, 1.0)
    return multipliers
