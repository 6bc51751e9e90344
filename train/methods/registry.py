"""The methods, by name: what training and checkpoints need from a method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tasks.names import METRICS_BY_TASK
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.dataset import Dataset
from mmedge.train.encoders.custom_modules import CustomModules
from mmedge.train.methods.branches import BranchLayout
from mmedge.train.methods.confu import settings as confu_settings
from mmedge.train.methods.confu import training as confu_training
from mmedge.train.methods.confu.model import ConFu
from mmedge.train.methods.confu.settings import ConFuSettings
from mmedge.train.methods.gfun import settings as gfun_settings
from mmedge.train.methods.gfun import training as gfun_training
from mmedge.train.methods.gfun.model import GFun
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.magnum import settings as magnum_settings
from mmedge.train.methods.magnum import training as magnum_training
from mmedge.train.methods.magnum.model import Magnum
from mmedge.train.methods.magnum.settings import MagnumSettings
from mmedge.train.stage import Network
from mmedge.train.trainer.loop import EpochRecord
from mmedge.train.trainer.run import TrainingRun

AnySettings = MagnumSettings | GFunSettings | ConFuSettings
SETTINGS_FIELDS = {name for settings in get_args(AnySettings) for name in settings.model_fields}


@dataclass(frozen=True, kw_only=True)
class Method:
    # (preset, overrides)
    resolve_settings: Callable[[str, Mapping[str, Any]], AnySettings]
    # (dataset, settings, checkpoint directory, custom modules). Fits and saves the recipes.
    build_branches: Callable[[Dataset, Any, Path, CustomModules], BranchLayout]
    # (branches, task, settings, encoders)
    build_network: Callable[..., Network]
    # (network, settings, run)
    train_network: Callable[
        [Any, Any, TrainingRun], tuple[PredictionTask | None, list[EpochRecord]]
    ]
    # By option, the description of its column in the error message.
    required_columns: Mapping[str, str]
    # Besides those that are fields of another method's settings.
    unsupported_options: tuple[str, ...] = ()
    supported_tasks: tuple[str, ...] = tuple(METRICS_BY_TASK)
    # The number of columns that a self-supervised method aligns.
    modality_count: int | None = None
    # Rejects unsuitable input columns before any media file is read.
    validate_columns: Callable[[Sequence[ColumnSpec]], None] | None = None


_LABEL_COLUMN = {"label": "the column to predict"}
_LANGUAGE_COLUMN = {"language": "the column that holds each row's language"}

METHODS = {
    "magnum": Method(
        resolve_settings=magnum_settings.resolve_settings,
        build_branches=magnum_training.build_branches,
        build_network=Magnum,
        train_network=magnum_training.train_network,
        required_columns=_LABEL_COLUMN,
        unsupported_options=("language",),
    ),
    "gfun": Method(
        resolve_settings=gfun_settings.resolve_settings,
        build_branches=gfun_training.build_branches,
        build_network=GFun,
        train_network=gfun_training.train_network,
        required_columns=_LANGUAGE_COLUMN | _LABEL_COLUMN,
    ),
    "confu": Method(
        resolve_settings=confu_settings.resolve_settings,
        build_branches=confu_training.build_branches,
        build_network=ConFu,
        train_network=confu_training.train_network,
        required_columns={},
        unsupported_options=("language",),
        supported_tasks=("classification",),
        modality_count=confu_training.MODALITY_COUNT,
        validate_columns=confu_training.validate_columns,
    ),
}


def get_method(name: str) -> Method:
    if name not in METHODS:
        raise MmedgeError(f"There is no model {name!r}. Expected {', '.join(METHODS)}.")
    return METHODS[name]
