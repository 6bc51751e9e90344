"""MM-gFun's settings and presets."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.atomic_files import compute_checksum
from mmedge.runtime.tables.columns import ColumnKind
from mmedge.runtime.tables.value_parsing import normalize_language
from mmedge.train.encoders.loading import SourcePin
from mmedge.train.encoders.text_defaults import MULTILINGUAL_ENCODER
from mmedge.train.trainer.settings import MethodSettings, Presets, apply_preset

ViewName = Literal["text", "image", "tfidf", "word-class", "aligned"]
type AggregationPolicy = Literal["mean", "concat"]

VIEW_COLUMN_KINDS: dict[ViewName, tuple[ColumnKind, ...]] = {
    "text": ("text",),
    "image": ("image", "video"),
    "tfidf": ("text",),
    "word-class": ("text",),
    "aligned": ("text",),
}


class GFunSettings(MethodSettings):
    view: list[ViewName] = []  # noqa: RUF012 (pydantic copies it)
    policy: AggregationPolicy = "mean"
    weighs_views: bool = True  # Otherwise the mean policy is the plain mean of the posteriors.
    view_dropout: float = 0.25  # Keeps the predictions calibrated for any subset of the views.
    fine_tune: bool
    word_vectors: dict[str, SourcePin] = {}  # noqa: RUF012

    def is_view_enabled(self, view: ViewName) -> bool:
        """An empty `self.view` enables every view, but `aligned` only with `word_vectors`."""
        return view in self.view if self.view else view != "aligned" or bool(self.word_vectors)

    @property
    def supported_kinds(self) -> Collection[ColumnKind]:
        views = filter(self.is_view_enabled, VIEW_COLUMN_KINDS)
        return {"language", *(kind for view in views for kind in VIEW_COLUMN_KINDS[view])}


_PRESETS: Presets = {
    "edge": {
        "text_encoder": MULTILINGUAL_ENCODER,
        "image_encoder": "facebook/dinov2-small",
        "max_tokens": None,
        "crop": False,
        "fine_tune": False,
        "epochs": None,
        "patience": 5,
    },
    "paper": {
        "text_encoder": "microsoft/mdeberta-v3-base",
        "image_encoder": "openai/clip-vit-base-patch32",
        "max_tokens": 32,
        "crop": True,
        "fine_tune": True,
        "weighs_views": False,
        "view_dropout": 0.0,
        "epochs": 25,
        "patience": 5,
    },
}
_FINE_TUNING_HYPERPARAMETERS = {"batch_size": 32, "learning_rate": 1e-4, "weight_decay": 0.01}
LINEAR_HYPERPARAMETERS = {"batch_size": 256, "learning_rate": 0.01, "weight_decay": 0.0}


def resolve_settings(preset: str, overrides: Mapping[str, Any]) -> GFunSettings:
    presets = {}
    for name, values in _PRESETS.items():
        is_fine_tuned = overrides.get("fine_tune", values["fine_tune"])
        presets[name] = {
            **(_FINE_TUNING_HYPERPARAMETERS if is_fine_tuned else LINEAR_HYPERPARAMETERS),
            **values,
        }
    pins = _pin_word_vectors(overrides.get("word_vectors", {}))
    settings = apply_preset(GFunSettings, presets, preset, {**overrides, "word_vectors": pins})
    if settings.is_view_enabled("aligned") != bool(pins):
        raise MmedgeError(
            "The aligned view reads --word-vectors LANG=FILE. Pass both of them, or neither."
        )
    return settings


def _pin_word_vectors(files: Mapping[str, str | os.PathLike[str]]) -> dict[str, SourcePin]:
    pins = {}
    for language, file in files.items():
        path, key = Path(file), normalize_language(language)
        if not path.is_file():
            raise MmedgeError(f"The word vectors {file} do not exist. Check the path.")
        if not key or key in pins:
            raise MmedgeError(f"--word-vectors names {language!r}. Expected each language once.")
        pins[key] = SourcePin(source=str(path.resolve()), sha256=compute_checksum(path))
    return pins
