"""Loading a bundle or a checkpoint."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4
from weakref import WeakValueDictionary

from mmedge.runtime.bundle.directory import is_bundle
from mmedge.runtime.bundle.loading import load_bundle
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import Model
from mmedge.runtime.system.cpu_limits import limit_thread_pools
from mmedge.runtime.system.extras import require_extra

# `Pool.map` pickles a model with every task, and a forked worker already has it.
_loaded_models = WeakValueDictionary[UUID, Model]()


def load(
    path: str | os.PathLike[str],
    backend: str = "auto",
    device: str | None = None,
    *,
    precision: str | None = None,
    encoders: Mapping[str, Any] | None = None,
    fusions: Mapping[tuple[str, str], Any] | None = None,
) -> Model:
    """Load a model. A requested `backend` or `device` that cannot run is an error.

    A bundle runs on `tensorrt`, `onnxruntime` or `openvino`, and a checkpoint on `torch`.
    `device` is `cpu`, `cuda` or `cuda:N`; without one, a GPU is used if it works.
    `precision` is that of a checkpoint's pretrained encoders: `fp32` (the default), `fp16` or
    `bf16`. A checkpoint that was trained with custom `encoders` or `fusions` needs them again.
    """
    options = (backend, device, precision, encoders, fusions)
    model, model_id = _load_directory(Path(path), *options), uuid4()
    model.reload = partial(_reload, model_id, Path(path).absolute(), model.checksum, options)
    _loaded_models[model_id] = model
    return model


def _reload(model_id: UUID, directory: Path, checksum: str, options: tuple[Any, ...]) -> Model:
    if (model := _loaded_models.get(model_id)) is None:
        model = _load_directory(directory, *options)
        if model.checksum != checksum:
            raise MmedgeError(
                f"{directory} now holds another model than the one that was pickled. Restore it, "
                "or call mmedge.load."
            )
        model.reload = partial(_reload, model_id, directory, checksum, options)
        _loaded_models[model_id] = model
    return model


def _load_directory(
    directory: Path,
    backend: str,
    device: str | None,
    precision: str | None,
    encoders: Mapping[str, Any] | None,
    fusions: Mapping[tuple[str, str], Any] | None,
) -> Model:
    limit_thread_pools()
    if is_bundle(directory):
        if precision:
            raise MmedgeError(
                f"{directory} is a bundle, whose precision was set at export. "
                "Leave out --precision."
            )
        return load_bundle(directory, backend, device)
    if backend not in ("auto", "torch"):
        raise MmedgeError(
            f"{directory} is a checkpoint, which runs only on torch. For {backend}, create a "
            "bundle with `mmedge export`."
        )
    with require_extra("train", "Running a checkpoint"):
        from mmedge.train.checkpoint import open_checkpoint
        from mmedge.train.encoders.custom_modules import CustomModules
        from mmedge.train.torch_backend.devices import resolve_device
    target_device = resolve_device(device)
    checkpoint = open_checkpoint(directory, CustomModules(encoders or {}, fusions or {}))
    return checkpoint.create_model(target_device, precision or "fp32")
