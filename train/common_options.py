"""The options that training and export share. Importing this module needs no PyTorch."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from mmedge.runtime.tables.table_reader import ReadOptions

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class CommonOptions(ReadOptions):
    device: str | None = None
    overwrite: bool = False
    encoders: "Mapping[str, nn.Module] | None" = None  # Custom modules, by column.
    fusions: "Mapping[tuple[str, str], nn.Module] | None" = None  # By pair of columns.

    @property
    def read_options(self) -> ReadOptions:
        """The inherited fields alone, which a checkpoint stores."""
        return ReadOptions(**{f.name: getattr(self, f.name) for f in fields(ReadOptions)})


def expand_signature(options_class: Callable[..., object], function: Any) -> Any:
    """Replace `function`'s trailing `**kwargs` by the fields of `options_class`, for `help()`."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    keywords = inspect.signature(options_class).parameters.values()
    parameters += [keyword.replace(kind=keyword.KEYWORD_ONLY) for keyword in keywords]
    function.__signature__ = signature.replace(parameters=parameters)
    return function
