"""The file that an interrupted run resumes from: tensors and progress, under one checksum."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.atomic_files import atomic_write


def write_state_file(path: Path, tensors: Mapping[str, Tensor], progress: str) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"progress": progress, "sha256": _compute_checksum(tensors, progress)}
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as temporary_path:
        try:
            save_file(tensors, temporary_path, metadata)
        except SafetensorError as error:  # For example, when the disk is full.
            raise MmedgeError(f"Cannot write {path}: {error}") from error


def read_state_file(path: Path) -> tuple[dict[str, Tensor], str]:
    """Return the tensors and the progress."""
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError:
        metadata, tensors = {}, {}
    progress = metadata.get("progress", "")
    if metadata.get("sha256") != _compute_checksum(tensors, progress):
        raise MmedgeError(
            f"{path} is damaged: it does not match its checksum. Delete it, and that phase of "
            "training starts again."
        )
    return tensors, progress


def _compute_checksum(tensors: Mapping[str, Tensor], progress: str) -> str:
    digest = hashlib.sha256(progress.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
