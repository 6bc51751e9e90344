"""Encoders that `transformers` runs unchanged. A hook prepends the prompts to the embeddings."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.train.encoders.half_precision import AutocastModel
from mmedge.train.encoders.pretrained import PretrainedEncoder
from mmedge.train.encoders.prompted import (
    build_token_mask,
    count_prompts,
    create_prompts,
    prepend_prompts,
)


def get_first_position_id(model: Any) -> int:
    """RoBERTa and its derivatives count positions from their padding id + 1."""
    padding_id = getattr(model.embeddings, "padding_idx", None)
    return 0 if padding_id is None else int(padding_id) + 1


class TransformersEncoder(PretrainedEncoder):
    is_opaque = True

    def __init__(self, model: Any, prompt_count: int) -> None:
        super().__init__()
        self.layers = model.requires_grad_(False).eval()
        self.model_type: str = model.config.model_type
        self.output_dim = model.config.hidden_size
        # ALBERT's embeddings are narrower than its blocks.
        norm = getattr(model.embeddings, "LayerNorm", None)
        prompt_width = self.output_dim if norm is None else len(norm.weight)
        self.prompts = create_prompts(prompt_count, prompt_width, torch.tensor([0.0, 0.5]))

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return self

    def convert_to_half(self, dtype: torch.dtype) -> None:
        self.layers = AutocastModel(self.layers, dtype)


class TransformersTextEncoder(TransformersEncoder):
    def __init__(self, model: Any, prompt_count: int) -> None:
        super().__init__(model, prompt_count)
        self.first_position_id = get_first_position_id(model)
        # The default token types are a buffer, which has no room for the prompts.
        self.needs_token_types = hasattr(model.embeddings, "token_type_ids")
        model.embeddings.register_forward_hook(self._insert_prompts)

    def _insert_prompts(self, module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
        return prepend_prompts(self.prompts, embeddings[:, count_prompts(self.prompts) :])

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        # Placeholder tokens occupy the prompts' positions, so that the model sizes its masks.
        prompt_count = count_prompts(self.prompts)
        position_ids = torch.arange(tokens.shape[1], device=tokens.device) + self.first_position_id
        input_ids = F.pad(tokens.long(), (prompt_count, 0))
        hidden: Tensor = self.layers(
            **{"token_type_ids": torch.zeros_like(input_ids)} if self.needs_token_types else {},
            input_ids=input_ids,
            attention_mask=build_token_mask(tokens, lengths, prompt_count).long(),
            position_ids=F.pad(position_ids, (prompt_count, 0))[None],
        ).last_hidden_state
        return hidden[:, : prompt_count + 1] if prompt_count else hidden


class TransformersImageEncoder(TransformersEncoder):
    def __init__(self, model: Any, prompt_count: int, mean: Tensor, std: Tensor) -> None:
        super().__init__(model, prompt_count)
        self.mean = nn.Buffer(mean, persistent=False)
        self.std = nn.Buffer(std, persistent=False)
        self.node_count = prompt_count + hasattr(model.embeddings, "cls_token")
        model.embeddings.register_forward_hook(self._insert_prompts)

    def _insert_prompts(self, module: nn.Module, inputs: object, embeddings: Tensor) -> Tensor:
        return prepend_prompts(self.prompts, embeddings)

    def forward(self, pixels: Tensor) -> Tensor:
        normalized = ((pixels.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        hidden: Tensor = self.layers(pixel_values=normalized).last_hidden_state
        return hidden if self.prompts is None else hidden[:, : self.node_count]
