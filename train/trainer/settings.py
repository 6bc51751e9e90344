"""The hyperparameters that all methods share. Each method adds fields and defines presets."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from pydantic import Field, ValidationError

from mmedge.runtime.bundle.record import Record
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.columns import ColumnKind

type Presets = Mapping[str, Mapping[str, Any]]


class MethodSettings(Record):
    preset: str
    text_encoder: str | None  # None chooses by the language of the table's text.
    image_encoder: str
    audio_encoder: str | None = None  # None trains a small encoder from scratch.
    own_encoders: list[str] = []  # noqa: RUF012 (pydantic copies it)
    max_tokens: int | None = Field(ge=4)  # None derives it from the table's text lengths.
    image_size: int | None = Field(default=None, ge=1)  # None is the encoder's default.
    crop: bool  # Crop as the encoder's processor does, or keep the whole frame.
    batch_size: int = Field(ge=1)
    epochs: int | None = Field(ge=1)  # None derives it from the table's size.
    patience: int  # Epochs without a better validation score before stopping.
    learning_rate: float = Field(gt=0)
    weight_decay: float
    seed: int = Field(default=0, ge=0)

    @property
    def supported_kinds(self) -> Collection[ColumnKind]:
        """The column kinds that the model reads."""
        return get_args(ColumnKind)


def apply_preset[S: MethodSettings](
    settings_class: type[S], presets: Presets, preset: str, overrides: Mapping[str, Any]
) -> S:
    if preset not in presets:
        raise MmedgeError(f"There is no preset {preset!r}. Expected {' or '.join(presets)}.")
    try:
        return settings_class.model_validate({"preset": preset, **presets[preset], **overrides})
    except ValidationError as error:
        first_error = error.errors()[0]
        option = "--" + str(first_error["loc"][0]).replace("_", "-")
        option = option.replace("--own-", "")  # `encoders` and `fusions` are only in Python.
        if first_error["type"] == "extra_forbidden":
            raise MmedgeError(f"{option} belongs to another --model. Leave it out.") from error
        raise MmedgeError(f"{option} is {first_error['input']!r}. {first_error['msg']}.") from error
