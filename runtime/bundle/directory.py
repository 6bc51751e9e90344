"""Distinguishes a bundle from a checkpoint, and verifies their files' checksums."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from mmedge.runtime.bundle.record import create_corruption_error
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.atomic_files import compute_checksum
from mmedge.runtime.system.threads import parallel_map

MANIFEST_FILE = "manifest.json"
CHECKPOINT_FILE = "checkpoint.json"


class VerifiedPath(Path):
    """A model's directory, or a path in it, whose `read_bytes` verifies the bytes that it returns.

    A model is loaded through one, so a file that is replaced during the load is refused.
    """

    def __init__(self, *segments: str | os.PathLike[str], checksums: Mapping[str, str]) -> None:
        super().__init__(*segments)
        self._checksums = checksums

    def with_segments(self, *segments: str | os.PathLike[str]) -> Self:
        return type(self)(*segments, checksums=self._checksums)

    def read_bytes(self) -> bytes:
        try:
            content = super().read_bytes()
        except FileNotFoundError:
            raise create_corruption_error(self.parent, f"{self.name} is missing") from None
        if hashlib.sha256(content).hexdigest() != self._checksums.get(self.name):
            raise create_corruption_error(self.parent, f"{self.name} is truncated or modified")
        return content


def is_bundle(directory: Path) -> bool:
    """False for a checkpoint. Anything else is an error."""
    if not directory.exists():
        raise MmedgeError(f"The model {directory} does not exist. Check the path.")
    if (directory / MANIFEST_FILE).is_file():
        return True
    if (directory / CHECKPOINT_FILE).is_file():
        return False
    raise MmedgeError(
        f"{directory} is not a model, or is damaged. Expected a bundle's directory, with "
        f"{MANIFEST_FILE}, or a checkpoint's, with {CHECKPOINT_FILE}."
    )


def verify_checksums(directory: Path, checksums: Mapping[str, str]) -> None:
    for name in checksums:
        if Path(name).name != name or not (directory / name).is_file():
            raise create_corruption_error(directory, f"{name} is missing")
        if (directory / name).resolve().parent != directory.resolve():
            raise MmedgeError(
                f"{directory / name} is a link, and a model reads only its own directory. "
                "Copy the files themselves, as `cp -rL` does."
            )
    actual_checksums = parallel_map(compute_checksum, [directory / name for name in checksums])
    for (name, expected), actual in zip(checksums.items(), actual_checksums, strict=True):
        if actual != expected:
            raise create_corruption_error(directory, f"{name} is truncated or modified")
