"""Whisper's encoder: two convolutions and pre-norm blocks over a log-mel spectrogram."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.train.encoders.block import Weights
from mmedge.train.encoders.families.base import EncoderFamily, PreprocessingOptions
from mmedge.train.encoders.families.native import (
    DEPTH_PRUNING_FRACTIONS,
    LINEAR_PATTERNS,
    WeightMap,
    convert_config,
    is_supported_config,
)
from mmedge.train.encoders.prompted import NativeEncoder, build_padding_mask, create_prompts
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.sequences import (
    compute_masked_mean,
    convolve_frames,
    halve_lengths,
    zero_padding,
)
from mmedge.train.encoders.stack import TransformerStack


class WhisperEncoder(NativeEncoder):
    """Encodes only a clip's real frames, whereas Whisper pads every clip to 30 seconds."""

    def __init__(self, model: Any, weights: Weights, prompt_count: int) -> None:
        super().__init__()
        self.output_dim = model.config.hidden_size
        self.first = model.conv1.requires_grad_(False)
        self.second = model.conv2.requires_grad_(False)
        self.positions = nn.Parameter(weights["positions.weight"], requires_grad=False)
        config = convert_config(model.config, is_pre_norm=True, default_eps=1e-5)
        self.layers = TransformerStack(config, weights)
        self.prompts = create_prompts(prompt_count, self.output_dim, self.positions)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        x = zero_padding(F.gelu(convolve_frames(self.first, frames)), lengths)
        x = F.gelu(convolve_frames(self.second, x))
        # Padding may extend past the position table.
        position_ids = torch.arange(x.shape[1], device=x.device).clamp_max(len(self.positions) - 1)
        mask = build_padding_mask(x, halve_lengths(lengths), self.prompts)
        return self.encode(x + F.embedding(position_ids, self.positions), mask)


class WhisperFamily(EncoderFamily):
    kinds = ("audio",)
    pruning_fractions = DEPTH_PRUNING_FRACTIONS
    weight_map = WeightMap(
        LINEAR_PATTERNS | {"norm1": "self_attn_layer_norm", "norm2": "final_layer_norm"},
        model_patterns={"positions": "embed_positions", "last_norm": "layer_norm"},
    )

    def load_model(self, repository: ModelRepository, kind: str) -> Any:
        return super().load_model(repository, kind).encoder

    def supports(self, model: Any) -> bool:
        return is_supported_config(model.config)

    def build_preprocessor(
        self, repository: ModelRepository, model: Any, options: PreprocessingOptions
    ) -> AudioRecipe:
        return AudioRecipe(
            column=options.columns[0],
            rate=16_000,
            mels=model.config.num_mel_bins,
            highest=8000,
            decades=8,
            max_frames=2 * model.config.max_source_positions,
            pretrained=True,
        )

    def build_encoder(
        self, repository: ModelRepository, model: Any, recipe: Recipe, prompt_count: int
    ) -> WhisperEncoder:
        weights = self.weight_map.rename_weights(model.state_dict())
        return WhisperEncoder(model, weights, prompt_count)

    def extract_features(self, hidden: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        _, lengths = inputs
        return compute_masked_mean(hidden, halve_lengths(lengths))
