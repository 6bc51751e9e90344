"""ConFu's settings and presets."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from mmedge.train.trainer.settings import MethodSettings, Presets, apply_preset


class ConFuSettings(MethodSettings):
    fusion_weight: float = Field(ge=0, le=1)
    fine_tune: bool
    bilinear_rank: int = Field(default=0, ge=0)  # Of the default fusion; 0 is the MLP alone.
    regularize: bool = True  # Whether a regularized model is trained too, if the first overfits.
    own_fusions: list[tuple[str, str]] = []  # noqa: RUF012 (pydantic copies it)


_DEFAULTS = {
    "text_encoder": None,
    "image_encoder": "facebook/dinov2-small",
    "max_tokens": None,
    "fusion_weight": 0.5,
    "epochs": None,
    "patience": 10,
    "learning_rate": 0.002,
    "weight_decay": 0.05,
}
_PRESETS: Presets = {
    "edge": {
        **_DEFAULTS,
        "crop": False,
        "fine_tune": False,
        "batch_size": 128,
        "bilinear_rank": 128,
        "regularize": True,
    },
    "paper": {
        **_DEFAULTS,
        "crop": True,
        "fine_tune": True,
        "batch_size": 64,
        "bilinear_rank": 0,
        "regularize": False,
    },
}


def resolve_settings(preset: str, overrides: Mapping[str, Any]) -> ConFuSettings:
    return apply_preset(ConFuSettings, _PRESETS, preset, overrides)
