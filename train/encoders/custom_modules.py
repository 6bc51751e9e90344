"""Modules that the user supplies. A checkpoint holds their weights, and never their code."""

import copy
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.value_parsing import normalize_column_name
from mmedge.train.trainer.settings import MethodSettings


@dataclass(frozen=True)
class CustomModules:
    encoders: Mapping[str, nn.Module] = field(default_factory=dict)  # By column name.
    fusions: Mapping[tuple[str, str], nn.Module] = field(default_factory=dict)

    def get_settings_fields(self) -> dict[str, list[object]]:
        """Return the settings fields that record which columns have custom modules."""
        return {
            "own_encoders": [*sorted(map(normalize_column_name, self.encoders))],
            "own_fusions": [
                *sorted(tuple(map(normalize_column_name, pair)) for pair in self.fusions)
            ],
        }

    def get_encoder(self, column: str) -> nn.Module | None:
        encoders = {normalize_column_name(name): module for name, module in self.encoders.items()}
        return encoders.get(normalize_column_name(column))

    def copy_by_branch(
        self, branches: Sequence[Branch], settings: MethodSettings
    ) -> dict[str, nn.Module]:
        """Return copies by branch name. A fusion's key is its branches' names, joined by `_`."""
        for field_name, actual in self.get_settings_fields().items():
            if actual != (expected := getattr(settings, field_name, [])):
                raise MmedgeError(
                    f"The checkpoint was trained with custom {field_name.removeprefix('own_')} for "
                    f"{expected}, but received them for {actual}. From Python, pass the same kinds "
                    "of modules."
                )
        modules: dict[str, nn.Module] = {}
        for column, module in self.encoders.items():
            if not isinstance(module, nn.Module) or not hasattr(module, "output_dim"):
                raise MmedgeError(
                    f"The encoder of {column!r} must be an nn.Module with output_dim."
                )
            if modules.setdefault(_find_branch_name(column, branches), module) is not module:
                raise MmedgeError("The text columns are concatenated. Pass one encoder for all.")
        for pair, module in self.fusions.items():
            if not isinstance(module, nn.Module) or len(set(pair)) != 2 or isinstance(pair, str):
                raise MmedgeError(f"fusions has {pair!r}. Expected two columns, and an nn.Module.")
            modules["_".join(_find_branch_name(column, branches) for column in pair)] = module
        return {name: copy.deepcopy(module).cpu() for name, module in modules.items()}


def has_custom_encoder(columns: Iterable[str], settings: MethodSettings) -> bool:
    return any(normalize_column_name(column) in settings.own_encoders for column in columns)


def find_custom_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters of the user's modules, which their wrappers hold as `own`."""
    children = (getattr(module, "own", None) for module in model.modules())
    modules = (child for child in children if isinstance(child, nn.Module))
    return {parameter for module in modules for parameter in module.parameters()}


def _find_branch_name(column: str, branches: Sequence[Branch]) -> str:
    for branch in branches:
        if normalize_column_name(column) in map(normalize_column_name, branch.recipe.input_columns):
            return branch.name
    raise MmedgeError(f"A module was given for {column!r}, which is not among the model's inputs.")


class CustomEncoder(nn.Module):
    """Converts the inputs to PyTorch's usual layouts and dtypes. Returns [B, nodes, width]."""

    is_opaque = True

    def __init__(self, module: nn.Module, kind: str) -> None:
        super().__init__()
        self.own, self.kind = module, kind  # `own` is part of the state_dict keys.
        self.output_dim = int(getattr(module, "output_dim"))  # noqa: B009
        self.takes_lengths = "lengths" in inspect.signature(module.forward).parameters
        if kind == "text" and not self.takes_lengths:
            raise MmedgeError("A custom text encoder must have forward(tokens, lengths).")

    def forward(self, x: Tensor, *lengths: Tensor) -> Tensor:
        if self.kind in ("image", "video"):
            x = x.float().permute(0, 3, 1, 2) / 255
        x = x.long() if self.kind == "text" else x
        keywords = {"lengths": lengths[0].long()} if lengths and self.takes_lengths else {}
        try:
            with torch.autocast(x.device.type, enabled=False):  # The module may assume FP32.
                hidden: Tensor = self.own(x, **keywords)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            name, shape = type(self.own).__name__, list(x.shape)
            raise MmedgeError(f"{name} failed on an input of shape {shape}: {error}") from error
        if hidden.ndim not in (2, 3) or hidden.shape[-1] != self.output_dim:
            raise MmedgeError(
                f"{type(self.own).__name__} returned the shape {list(hidden.shape)}. Expected "
                f"[rows, {self.output_dim}] or [rows, nodes, {self.output_dim}]."
            )
        return hidden[:, None] if hidden.ndim == 2 else hidden
