"""MAGNUM's settings and presets."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from mmedge.train.trainer.settings import MethodSettings, Presets, apply_preset


class MagnumSettings(MethodSettings):
    prompts: int = Field(default=8, ge=1, le=255)
    k: int = Field(default=3, ge=2, le=16)  # With k = 1, every edge would score 1.5.
    rank: int = Field(ge=0)  # The LoRA rank; 0 disables the adapters.
    prompt_learning_rate: float
    modality_dropout: float = 0.1
    max_column_nodes: int | None = None  # More tabular columns than this share nodes.
    interaction_tasks: tuple[str, ...] = ()  # Those for which columns get `ColumnInteractions`.


_PRESETS: Presets = {
    "edge": {
        "text_encoder": None,
        "image_encoder": "facebook/dinov2-small",
        "max_tokens": None,
        "crop": False,
        "rank": 8,
        "max_column_nodes": 32,
        "interaction_tasks": ("regression",),
        "batch_size": 32,
        "epochs": None,
        "patience": 4,
        "learning_rate": 0.001,
        "prompt_learning_rate": 0.01,
        "weight_decay": 0.01,
    },
    "paper": {
        "text_encoder": "FacebookAI/roberta-base",
        "image_encoder": "google/vit-base-patch16-224",
        "max_tokens": 512,
        "crop": True,
        "rank": 0,
        "max_column_nodes": 128,
        "batch_size": 8,
        "epochs": 30,
        "patience": 30,
        "modality_dropout": 0.0,
        "learning_rate": 0.00325,
        "prompt_learning_rate": 0.00325,
        "weight_decay": 1e-5,
    },
}


def resolve_settings(preset: str, overrides: Mapping[str, Any]) -> MagnumSettings:
    return apply_preset(MagnumSettings, _PRESETS, preset, overrides)
