"""The options of `mmedge train`, which are the keywords of `train_model`."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from mmedge.runtime.errors import MmedgeError, UsageError
from mmedge.runtime.model import Names
from mmedge.runtime.tables.columns import ColumnKind
from mmedge.train.common_options import CommonOptions
from mmedge.train.data.column_roles import ColumnRoles, parse_path_template
from mmedge.train.data.task_building import TaskOptions
from mmedge.train.encoders.custom_modules import CustomModules
from mmedge.train.methods.registry import METHODS, SETTINGS_FIELDS, AnySettings, Method, get_method


@dataclass(frozen=True, kw_only=True)
class TrainOptions(CommonOptions):
    """A field that is named like a field of the method's settings overrides the preset."""

    model: str = "magnum"
    preset: str = "edge"
    resume: bool = False

    # None infers the task, and takes its default metric.
    task: str | None = None
    metric: str | None = None

    # Columns.
    label: str | None = None
    text: Names = ()
    image: Names = ()
    image_path: Names = ()
    audio: Names = ()
    video: Names = ()
    signal: Names = ()
    number: Names = ()
    category: Names = ()
    date: Names = ()
    language: str | None = None
    ignore: Names = ()
    split: str | None = None
    group: Names = ()
    time_column: str | None = None
    no_time_split: bool = False

    # Settings. None keeps the preset's value.
    text_encoder: str | os.PathLike[str] | None = None
    image_encoder: str | os.PathLike[str] | None = None
    audio_encoder: str | os.PathLike[str] | None = None
    max_tokens: int | None = None
    image_size: int | None = None
    k: int | None = None
    prompts: int | None = None
    view: Names = ()
    policy: str | None = None
    fine_tune: bool | None = None
    word_vectors: Mapping[str, str | os.PathLike[str]] | None = None
    fusion_weight: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time_column and self.no_time_split:
            raise MmedgeError("--time-column and --no-time-split conflict. Pass one of them.")
        if (self.task or self.metric) and not self.label:
            raise UsageError("--task and --metric describe the label. Pass --label COL.")
        for name in self.method.unsupported_options:
            if getattr(self, name):
                models = [key for key in METHODS if name not in METHODS[key].unsupported_options]
                raise MmedgeError(
                    f"--{name} is not for --model {self.model}. "
                    f"Leave it out, or pass --model {' or '.join(models)}."
                )
        for name, description in self.method.required_columns.items():
            if not getattr(self, name):
                raise MmedgeError(f"--model {self.model} needs --{name} COL, {description}.")

    @property
    def method(self) -> Method:
        return get_method(self.model)

    @property
    def custom_modules(self) -> CustomModules:
        return CustomModules(self.encoders or {}, self.fusions or {})

    def resolve_settings(self) -> AnySettings:
        """The preset with these options applied. An option of another method is an error."""
        collections = {
            **self.custom_modules.get_settings_fields(),
            "view": _as_list(self.view),
            "word_vectors": self.word_vectors,
        }
        values = vars(self) | {name: value or None for name, value in collections.items()}
        overrides = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in values.items()
            if name in SETTINGS_FIELDS and value is not None
        }
        return self.method.resolve_settings(self.preset, overrides)

    def resolve_column_roles(self, supported_kinds: Collection[ColumnKind]) -> ColumnRoles:
        path_patterns = dict(map(parse_path_template, _as_list(self.image_path)))
        columns_by_kind: dict[ColumnKind | None, Names] = {
            "text": self.text,
            "image": [*_as_list(self.image), *path_patterns],
            "audio": self.audio,
            "video": self.video,
            "signal": self.signal,
            "number": self.number,
            "category": self.category,
            "date": self.date,
            "language": self.language or (),
            None: self.ignore,
        }
        column_kinds = [
            (name, kind) for kind, names in columns_by_kind.items() for name in _as_list(names)
        ]
        for name, kind in column_kinds:
            if kind not in (None, "text", "image", "video", *supported_kinds):
                raise MmedgeError(
                    f"--model {self.model} reads no {kind} column. Leave out --{kind} {name}."
                )
        return ColumnRoles(
            self.label,
            column_kinds,
            self.split,
            _as_list(self.group),
            path_patterns,
            supported_kinds,
            self.method.modality_count,
            self.method.validate_columns,
            time_column=self.time_column,
            infers_time_column=not self.no_time_split,
            task=TaskOptions(self.task, self.metric, self.method.supported_tasks),
        )


def _as_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
