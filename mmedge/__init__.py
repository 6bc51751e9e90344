"""From a table of text, images and numbers to a verified, fast model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmedge.export.export_bundle import export_bundle
    from mmedge.loading import load
    from mmedge.runtime.errors import MmedgeError
    from mmedge.runtime.model import Model
    from mmedge.train.train_model import train_model

__all__ = ["MmedgeError", "Model", "export_bundle", "load", "train_model"]

# Imported on first use: running a bundle must not import PyTorch.
_MODULE_BY_NAME = {
    "MmedgeError": "mmedge.runtime.errors",
    "Model": "mmedge.runtime.model",
    "export_bundle": "mmedge.export.export_bundle",
    "load": "mmedge.loading",
    "train_model": "mmedge.train.train_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'mmedge' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
