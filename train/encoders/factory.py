"""Builds a branch's encoder: pretrained, custom, or a small one to train from scratch."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mmedge.runtime.bundle.spec import Branch, Recipe
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.runtime.preprocessing.signal import SignalRecipe
from mmedge.runtime.preprocessing.tabular import TabularRecipe
from mmedge.train.encoders.columns import TabularEncoder
from mmedge.train.encoders.custom_modules import CustomEncoder
from mmedge.train.encoders.loading import PinnedModel
from mmedge.train.encoders.sequences import SequenceEncoder, VectorEncoder
from mmedge.train.stage import Stage

type EncoderSources = Mapping[str, PinnedModel | nn.Module]  # By branch name.


def get_input_axes(recipe: Recipe) -> dict[str, tuple[str, ...]]:
    """Map the name of each array that `recipe` makes to its dynamic axes."""
    if isinstance(recipe, TabularRecipe):
        columns_by_input = {"numbers": recipe.scales, "categories": recipe.vocabularies}
        return {name: ("batch",) for name, columns in columns_by_input.items() if columns}
    if isinstance(recipe, SignalRecipe) and recipe.shape == "vector":
        return {"numbers": ("batch",)}
    if isinstance(recipe, SignalRecipe | AudioRecipe):
        is_fixed = isinstance(recipe, SignalRecipe) and recipe.fixed
        return {"frames": ("batch",) if is_fixed else ("batch", "steps"), "lengths": ("batch",)}
    if recipe.kind == "text":
        return {"tokens": ("batch", "length"), "lengths": ("batch",)}
    return {"pixels": ("batch", "frames") if recipe.kind == "video" else ("batch",)}


def build_encoder(
    branch: Branch,
    sources: EncoderSources,
    prompt_count: int = 0,
    lora_rank: int = 0,
    max_column_nodes: int | None = None,
) -> nn.Module:
    """The module has an `output_dim`, and returns [B, nodes, output_dim]."""
    recipe, source = branch.recipe, sources.get(branch.name)
    encoder: nn.Module
    if isinstance(recipe, TabularRecipe):
        if source:
            raise MmedgeError("A custom encoder cannot encode number, date or category columns.")
        encoder = TabularEncoder(recipe, list(get_input_axes(recipe)), max_column_nodes)
    elif isinstance(source, PinnedModel):
        encoder = source.build_encoder(recipe, prompt_count, lora_rank)
    elif source is not None:
        encoder = CustomEncoder(source, recipe.kind)
    elif isinstance(recipe, AudioRecipe):
        encoder = SequenceEncoder(recipe.mels, is_audio=True)
    else:
        assert isinstance(recipe, SignalRecipe)
        if recipe.shape == "vector":
            encoder = VectorEncoder(recipe.feature_count)
        else:
            encoder = SequenceEncoder(recipe.feature_count, is_audio=False)
    return _VideoEncoder(encoder) if recipe.kind == "video" else encoder


class _VideoEncoder(nn.Module):
    """Averages an image encoder's outputs over the frames."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder, self.output_dim = encoder, getattr(encoder, "output_dim")  # noqa: B009

    def forward(self, pixels: Tensor) -> Tensor:
        hidden: Tensor = self.encoder(pixels.float().flatten(0, 1))
        return torch.unflatten(hidden.float(), 0, pixels.shape[:2]).mean(1)


class FeatureExtractor(Stage):
    """Pools an encoder's outputs into one vector per row.

    A pretrained encoder's pooler, or else its family, does the pooling. A custom encoder's nodes
    are averaged, and those of an encoder trained from scratch are concatenated.
    """

    outputs: tuple[str, ...] = ("features",)

    def __init__(self, branch: Branch, sources: EncoderSources) -> None:
        super().__init__()
        self.inputs, self.supports_fp16 = get_input_axes(branch.recipe), branch.has_encoder
        self.encoder, source = build_encoder(branch, sources), sources.get(branch.name)
        self.family = source.family if isinstance(source, PinnedModel) else None
        self.pooler = source.pooler if isinstance(source, PinnedModel) else None
        self.concatenates_nodes = source is None
        vector_count = self.family.pooled_vector_count if self.family else 1
        if self.concatenates_nodes:
            vector_count = getattr(self.encoder, "node_count")  # noqa: B009
        self.width: int = vector_count * getattr(self.encoder, "output_dim")  # noqa: B009
        if self.pooler:
            self.width = self.pooler.output_dim

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        hidden = self.encoder(*inputs).float()
        if self.pooler:
            return (self.pooler(hidden, inputs[-1]),)
        if self.family:
            return (self.family.extract_features(hidden, inputs),)
        return (hidden.flatten(1) if self.concatenates_nodes else hidden.mean(1),)
