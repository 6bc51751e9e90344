"""BERT and its derivatives: post-norm blocks and learned absolute positions."""

from typing import Any

from mmedge.runtime.bundle.spec import Recipe
from mmedge.train.encoders.families.native import (
    DEPTH_PRUNING_FRACTIONS,
    LINEAR_PATTERNS,
    WeightMap,
    convert_config,
    is_supported_config,
)
from mmedge.train.encoders.families.text import TextFamily
from mmedge.train.encoders.prompted import TextEncoder
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.stack import TransformerStack
from mmedge.train.encoders.transformers_encoder import get_first_position_id


class BertFamily(TextFamily):
    pruning_fractions = DEPTH_PRUNING_FRACTIONS
    weight_map = WeightMap(
        block_patterns={
            **LINEAR_PATTERNS,
            "norm1": r"attention\.output\.LayerNorm|sa_layer_norm",
            "norm2": r"(?<=\d\.)output\.LayerNorm|output_layer_norm",
        },
        model_patterns={
            "words": "word_embeddings",
            "positions": "position_embeddings",
            "types": "token_type_embeddings",
            "first_norm": r"embeddings\.LayerNorm",
            "projection": "embeddings_project",
        },
    )

    def supports(self, model: Any) -> bool:
        return is_supported_config(model.config)

    def build_encoder(
        self, repository: ModelRepository, model: Any, recipe: Recipe, prompt_count: int
    ) -> TextEncoder:
        weights = self.weight_map.rename_weights(model.state_dict())
        positions = weights["positions.weight"][get_first_position_id(model) :]
        if "types.weight" in weights:
            positions = positions + weights["types.weight"][0]
        layers = TransformerStack(convert_config(model.config, is_pre_norm=False), weights)
        return TextEncoder(weights["words.weight"], positions, layers, prompt_count)
