"""Prompts, padding masks, and the frozen encoders that run on `TransformerStack`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.bundle.spec import Recipe
from mmedge.train.encoders.pretrained import PretrainedEncoder
from mmedge.train.encoders.stack import TransformerStack

# Low enough to zero a key's attention weight, and small enough that FP16 holds it plus any score.
MASK_VALUE = -1e4


def create_prompts(count: int, width: int, embeddings: Tensor) -> nn.Parameter | None:
    """Initialize prompts with the standard deviation of the embeddings that they precede."""
    return nn.Parameter(torch.randn(count, width) * embeddings.detach().std()) if count else None


def count_prompts(prompts: Tensor | None) -> int:
    return 0 if prompts is None else len(prompts)


def prepend_prompts(prompts: Tensor | None, x: Tensor) -> Tensor:
    if prompts is None:
        return x
    return torch.cat([prompts.to(x.dtype).expand(x.shape[0], -1, -1), x], dim=1)


def build_token_mask(x: Tensor, lengths: Tensor, prompt_count: int) -> Tensor:
    """Boolean, [B, prompts + T]: False for padding."""
    positions = torch.arange(x.shape[1] + prompt_count, device=x.device)
    return positions < lengths[:, None] + prompt_count


def build_padding_mask(x: Tensor, lengths: Tensor, prompts: Tensor | None) -> Tensor:
    """Additive, [B, 1, 1, prompts + T]."""
    return torch.where(build_token_mask(x, lengths, count_prompts(prompts)), 0.0, MASK_VALUE)[
        :, None, None
    ]


class NativeEncoder(PretrainedEncoder):
    """Subclasses embed their modality's input, and pass it to `encode`."""

    layers: TransformerStack

    def encode(self, embeddings: Tensor, mask: Tensor | None) -> Tensor:
        x = prepend_prompts(self.prompts, self.layers.project_embeddings(embeddings))
        output_count = None if self.prompts is None else len(self.prompts) + 1
        output: Tensor = self.layers(x, mask, output_count)
        return output

    def convert_to_half(self, dtype: torch.dtype) -> None:
        self.layers.convert_to_half(dtype)

    def prune(self, depth: int, recipe: Recipe) -> None:
        """In place: keep the first `depth` blocks, and accept the inputs that `recipe` makes."""
        del self.layers.blocks[depth:]


class TextEncoder(NativeEncoder):
    def __init__(
        self, words: Tensor, positions: Tensor | None, layers: TransformerStack, prompt_count: int
    ) -> None:
        """`words` and `positions` are embedding tables. Rotary positions need no table."""
        super().__init__()
        self.words = nn.Parameter(words, requires_grad=False)
        self.positions = None if positions is None else nn.Parameter(positions, requires_grad=False)
        self.layers = layers
        sample = layers.project_embeddings(self.words[:4096])
        self.output_dim = sample.shape[1]
        self.prompts = create_prompts(prompt_count, self.output_dim, sample)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        position_ids = torch.arange(tokens.shape[1], device=tokens.device)
        embeddings = F.embedding(tokens, self.words)
        if self.positions is not None:
            embeddings = embeddings + F.embedding(position_ids, self.positions)
        return self.encode(embeddings, build_padding_mask(tokens, lengths, self.prompts))

    def list_backbone_parameters(self) -> list[nn.Parameter]:
        parameters = super().list_backbone_parameters()
        return [parameter for parameter in parameters if parameter is not self.words]
