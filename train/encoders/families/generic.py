"""The fallback families: any BERT-like or ViT-like model, run by `transformers`. No pruning."""

from typing import Any

from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.errors import MmedgeError
from mmedge.train.encoders.families.base import PreprocessingOptions
from mmedge.train.encoders.families.image import ImageFamily, load_pixel_statistics
from mmedge.train.encoders.families.text import TextFamily
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.transformers_encoder import (
    TransformersImageEncoder,
    TransformersTextEncoder,
)


class GenericTextFamily(TextFamily):
    def is_encoder(self, model: Any) -> bool:
        return _is_transformer(model, "input_ids")

    def build_encoder(
        self, repository: ModelRepository, model: Any, recipe: Recipe, prompt_count: int
    ) -> TransformersTextEncoder:
        return TransformersTextEncoder(model, prompt_count)


class GenericImageFamily(ImageFamily):
    def is_encoder(self, model: Any) -> bool:
        return _is_transformer(model, "pixel_values")

    def select_image_size(
        self, source: str, pretrained_size: int, options: PreprocessingOptions
    ) -> int:
        if options.image_size not in (None, pretrained_size):
            raise MmedgeError(f"{source!r} takes only --image-size {pretrained_size}.")
        return pretrained_size

    def build_encoder(
        self, repository: ModelRepository, model: Any, recipe: Recipe, prompt_count: int
    ) -> TransformersImageEncoder:
        for module in model.modules():  # SigLIP's pooling head is unused, and LoRA cannot adapt it.
            if getattr(module, "use_head", False):
                module.use_head = False
        return TransformersImageEncoder(model, prompt_count, *load_pixel_statistics(repository))


def _is_transformer(model: Any, input_name: str) -> bool:
    has_embeddings = hasattr(model, "embeddings") and hasattr(model.config, "hidden_size")
    return bool(model.main_input_name == input_name and has_embeddings)
