"""The disk cache of machine-specific build artifacts: TensorRT engines and cubins."""

import hashlib
import logging
import os
from pathlib import Path

from platformdirs import user_cache_path

from mmedge.runtime.system.atomic_files import OutputLockedError, atomic_write

log = logging.getLogger(__name__)


def get_cache_path(suffix: str, *key: object) -> Path:
    cache_directory = Path(os.environ.get("MMEDGE_CACHE") or user_cache_path("mmedge"))
    return cache_directory / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}{suffix}"


def read_cache_entry(path: Path) -> bytes | None:
    """Returns None if the entry is missing or corrupt."""
    content = path.read_bytes() if path.is_file() else b""
    digest, payload = content[:32], content[32:]
    if hashlib.sha256(payload).digest() == digest:
        return payload
    if content:
        log.warning(f"The cache entry {path} does not match its checksum, so it is not used.")
    return None


def write_cache_entry(path: Path, payload: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
    except OutputLockedError:  # Another process is writing the same entry.
        pass
    except OSError as error:  # In a read-only container, the payload is still usable in memory.
        log.warning(f"Cannot write the cache ({error}). Set MMEDGE_CACHE to a writable directory.")
