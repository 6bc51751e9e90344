"""Pretrained models by hub id or directory, pinned to the weights and configuration of training."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from mmedge.runtime.bundle.record import Record
from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.errors import MmedgeError
from mmedge.train.encoders.families import FAMILIES, GENERIC_FAMILY_NAMES
from mmedge.train.encoders.families.base import (
    EncoderFamily,
    PreprocessingOptions,
    UnsupportedEncoderError,
)
from mmedge.train.encoders.lora import add_adapters
from mmedge.train.encoders.pooling import PoolingConfig, SentencePooler
from mmedge.train.encoders.pretrained import PretrainedEncoder
from mmedge.train.encoders.repository import ModelRepository
from mmedge.train.encoders.sentence_config import read_pooling_config, read_transformer_subdirectory
from mmedge.train.encoders.tokenization import load_tokenizer

# A pin of format version 1 names no family. Every other model ran through a generic family then,
# and must still load that way now that it may have a native one.
_FORMAT_1_FAMILY_NAMES = {
    *("bert", "distilbert", "roberta", "xlm-roberta", "whisper"),
    *("vit", "dinov2", "clip", "clip_vision_model"),
    *GENERIC_FAMILY_NAMES.values(),
}


class SourcePin(Record):
    source: str  # A hub id, or an absolute path.
    revision: str | None = None
    sha256: str | None = None
    # Format version 1 has none of the following.
    family: str | None = None
    subdirectory: str = ""
    config_checksums: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    pooling: PoolingConfig | None = None  # None is the family's pooling.

    @property
    def is_complete(self) -> bool:
        """Whether it comes from a checkpoint, and not from the options of a new training run."""
        return self.sha256 is not None


@dataclass(frozen=True)
class PinnedModel:
    pin: SourcePin
    family: EncoderFamily
    repository: ModelRepository
    model: Any  # As `family.load_model` returned it.
    pooler: SentencePooler | None

    def build_preprocessor(self, options: PreprocessingOptions) -> Recipe:
        return self.family.build_preprocessor(self.repository, self.model, options)

    def build_encoder(self, recipe: Recipe, prompt_count: int, lora_rank: int) -> PretrainedEncoder:
        encoder = self.family.build_encoder(self.repository, self.model, recipe, prompt_count)
        encoder.family = self.family
        if lora_rank:
            add_adapters(encoder.layers, lora_rank)
        return encoder


def load_pretrained(pin: SourcePin, kind: str) -> PinnedModel:
    """Load an encoder for a column of that `kind`, and complete or check its pin."""
    repository = ModelRepository(pin.source, pin.revision, pin.subdirectory).resolve()
    pooling = pin.pooling
    if pin.is_complete:
        _verify_config_files(repository, pin)
    else:
        repository = replace(repository, subdirectory=read_transformer_subdirectory(repository))
        pooling = _read_pooling(repository) if kind == "text" else None
    family_name, model = _load_model(repository, pin, kind)
    family = FAMILIES[family_name]
    pooler = SentencePooler(pooling, repository, model.config.hidden_size) if pooling else None
    sha256 = _hash_weights([model] if pooler is None else [model, pooler])
    if pin.sha256 not in (None, sha256):
        raise MmedgeError(
            f"The weights of {repository.source!r} have changed since training. Restore them, or "
            "train again."
        )
    # A hub revision is immutable, so only a directory's files need checksums.
    config_files = family.config_files if Path(repository.source).is_dir() else ()
    pin = SourcePin(
        source=repository.source,
        revision=repository.revision,
        sha256=sha256,
        family=family_name,
        subdirectory=repository.subdirectory,
        config_checksums={name: _hash_config_file(repository, name) for name in config_files},
        pooling=pooling,
    )
    return PinnedModel(pin, family, repository, model, pooler)


def _load_model(repository: ModelRepository, pin: SourcePin, kind: str) -> tuple[str, Any]:
    """Return the name of the first family that supports the model, and the model."""
    model_type = repository.load_config().model_type
    if family_names := _list_candidate_families(pin, model_type, kind):
        model = FAMILIES[family_names[0]].load_model(repository, kind)
        for name in family_names:
            if FAMILIES[name].supports(model):
                return name, model
    raise UnsupportedEncoderError(repository.source, model_type, kind)


def _read_pooling(repository: ModelRepository) -> PoolingConfig | None:
    pooling = read_pooling_config(repository)
    if pooling is None or pooling.includes_prompt:
        return pooling
    prompt_length = load_tokenizer(repository).count_prompt_tokens()
    return pooling.model_copy(update={"prompt_length": prompt_length})


def _verify_config_files(repository: ModelRepository, pin: SourcePin) -> None:
    for name, checksum in pin.config_checksums.items():
        if _hash_config_file(repository, name) != checksum:
            raise MmedgeError(
                f"{Path(repository.source, repository.subdirectory, name)} has changed since "
                "training. Restore it, or train again."
            )


def _hash_config_file(repository: ModelRepository, name: str) -> str:
    """The checksum covers the file's absence, but not its formatting or key order."""
    config = repository.read_json(Path(repository.subdirectory, name).as_posix())
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def _list_candidate_families(pin: SourcePin, model_type: str, kind: str) -> list[str]:
    """List family names in order of preference. A checkpoint keeps the family that trained it."""
    if pin.family is not None:
        if pin.family not in FAMILIES:
            raise MmedgeError(f"The encoder family {pin.family!r} is unknown. Upgrade mmedge.")
        return [pin.family]
    allowed_names = _FORMAT_1_FAMILY_NAMES if pin.is_complete else FAMILIES
    return [
        name
        for name in (model_type, GENERIC_FAMILY_NAMES.get(kind, ""))
        if name in allowed_names and kind in FAMILIES[name].kinds
    ]


def _hash_weights(modules: Iterable[nn.Module]) -> str:
    """Sorted digests do not depend on the names and order that `transformers` gives the weights."""
    digests = (
        hashlib.sha256(parameter.detach().contiguous().numpy().data).digest()
        for module in modules
        for parameter in module.parameters()
    )
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
