"""ViT and its derivatives: pre-norm blocks over a class token and a grid of patches."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.train.encoders.block import Weights, build_linear
from mmedge.train.encoders.families.base import PreprocessingOptions
from mmedge.train.encoders.families.image import ImageFamily, load_pixel_statistics
from mmedge.train.encoders.families.native import (
    LINEAR_PATTERNS,
    WeightMap,
    convert_config,
    is_supported_config,
)
from mmedge.train.encoders.half_precision import HalfPatchEmbedding
from mmedge.train.encoders.prompted import NativeEncoder, create_prompts, prepend_prompts
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.stack import TransformerStack


class ViTEncoder(NativeEncoder):
    """Takes uint8 pixels [B, H, W, 3], which the model expects as `(pixel - mean) / std`."""

    def __init__(
        self, config: Any, weights: Weights, size: int, mean: Tensor, std: Tensor, prompt_count: int
    ) -> None:
        super().__init__()
        self.output_dim, self.patch_size = config.hidden_size, config.patch_size
        # The patch convolution is a matrix product, with the normalization folded in.
        kernel = weights["patches.weight"].permute(0, 2, 3, 1) / std
        bias = weights.get("patches.bias", 0) - (kernel * mean).sum((1, 2, 3))
        self.patches: nn.Module = build_linear(kernel.flatten(1), bias)
        positions = weights["positions.weight"].reshape(-1, self.output_dim)
        cls = weights["cls.weight"].reshape(1, -1) + positions[:1]
        self.cls = nn.Parameter(cls, requires_grad=False)
        self._set_image_size(size, positions[1:])
        self.layers = TransformerStack(convert_config(config, is_pre_norm=True), weights)
        sample = self.layers.project_embeddings(self.positions)
        self.prompts = create_prompts(prompt_count, self.output_dim, sample)

    def forward(self, pixels: Tensor) -> Tensor:
        grid_size, patch_size = self.grid_size, self.patch_size
        patches = pixels.float().reshape(-1, grid_size, patch_size, grid_size, patch_size * 3)
        patches = patches.transpose(2, 3).reshape(-1, grid_size**2, patch_size**2 * 3)
        with torch.autocast(pixels.device.type, enabled=False):  # The folded mean cancels here.
            embeddings = prepend_prompts(self.cls, self.patches(patches) + self.positions)
        return self.encode(embeddings, None)

    def convert_to_half(self, dtype: torch.dtype) -> None:
        super().convert_to_half(dtype)
        self.patches = HalfPatchEmbedding(self.patches, dtype)

    def prune(self, depth: int, recipe: Recipe) -> None:
        assert isinstance(recipe, ImageRecipe)
        super().prune(depth, recipe)
        self._set_image_size(recipe.size, self.positions)

    def _set_image_size(self, size: int, positions: Tensor) -> None:
        self.grid_size: int = size // self.patch_size
        positions = _interpolate_positions(positions, self.grid_size)
        self.positions = nn.Parameter(positions, requires_grad=False)


def _interpolate_positions(positions: Tensor, grid_size: int) -> Tensor:
    source_size = round(len(positions) ** 0.5)
    if source_size == grid_size:
        return positions
    grid = positions.T.reshape(1, -1, source_size, source_size)
    return F.interpolate(grid, (grid_size, grid_size), mode="bicubic").flatten(2)[0].T.contiguous()


class ViTFamily(ImageFamily):
    # Images keep their accuracy best with fewer pixels.
    pruning_fractions = ((1.0, 0.3), (1.0, 0.44), (1.0, 0.65))
    weight_map = WeightMap(
        block_patterns={
            **LINEAR_PATTERNS,
            "norm1": "layernorm_before|norm1|layer_norm1",
            "norm2": "layernorm_after|norm2|layer_norm2",
            "scale1": r"layer_scale1\.lambda1",
            "scale2": r"layer_scale2\.lambda1",
        },
        model_patterns={
            "cls": "cls_token|class_embedding",
            "patches": r"patch_embeddings\.projection|patch_embedding",
            "positions": "position_embeddings?",
            "first_norm": "pre_layrnorm",
            "last_norm": "layernorm|post_layernorm",
        },
    )

    def supports(self, model: Any) -> bool:
        has_swiglu = getattr(model.config, "use_swiglu_ffn", False)
        return is_supported_config(model.config) and not has_swiglu

    def select_image_size(
        self, source: str, pretrained_size: int, options: PreprocessingOptions
    ) -> int:
        return options.image_size or min(pretrained_size, options.max_image_size or pretrained_size)

    def build_encoder(
        self, repository: ModelRepository, model: Any, recipe: Recipe, prompt_count: int
    ) -> ViTEncoder:
        assert isinstance(recipe, ImageRecipe)
        weights = self.weight_map.rename_weights(model.state_dict())
        mean, std = load_pixel_statistics(repository)
        return ViTEncoder(model.config, weights, recipe.size, mean, std, prompt_count)
