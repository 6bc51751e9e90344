"""Atomic writes of files and directories, which never replace what mmedge did not write."""

import ctypes
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmedge.runtime.errors import MmedgeError, format_value

_IGNORED_FILES = {".DS_Store", "Thumbs.db"}  # File browsers create these anywhere.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class OutputLockedError(MmedgeError):
    """Another run is writing the same output."""


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_checksums(directory: Path) -> dict[str, str]:
    return {file.name: compute_checksum(file) for file in sorted(directory.iterdir())}


def claim_output(output: Path | None, overwrite: bool, *inputs: Path | None) -> None:
    """Fail if the file `output` cannot be written, or is or lies in one of `inputs`."""
    if output:
        output_and_parents = [path for path in (output, *output.resolve().parents) if path.exists()]
        input_paths = (path for path in inputs if path and path.exists())
        if any(source.samefile(path) for source in input_paths for path in output_and_parents):
            raise MmedgeError(f"{output} is this command's own input. Choose another name.")
        check_writable(output, overwrite=overwrite)


def check_writable(path: Path, *, overwrite: bool, marker: str | None = None) -> None:
    """Fail before any work is done if `path` cannot be written.

    For a directory, `marker` is the name of the JSON record that lists the files mmedge wrote.
    """
    if not path.parent.is_dir():
        raise MmedgeError(f"The directory {path.parent} does not exist. Create it first.")
    if not path.exists() or (marker and path.is_dir() and not any(path.iterdir())):
        return
    owned_files = _read_owned_files(path / marker) if marker else None
    if not (owned_files if marker else path.is_file()):
        expected = "a model of this kind" if marker else "a regular file"
        raise MmedgeError(f"{path} already exists and is not {expected}. Choose another name.")
    if not overwrite:
        raise MmedgeError(f"{path} already exists. Choose another name, or pass --overwrite.")
    if owned_files and (foreign_files := _list_file_names(path) - owned_files):
        raise MmedgeError(
            f"{path} also holds {format_value(sorted(foreign_files))}, which mmedge did not write. "
            "Move those files, or choose another name."
        )


def _read_owned_files(record_path: Path) -> set[str] | None:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        fields = json.loads(record_path.read_bytes())
        return {record_path.name, *fields["checksums"]} if "spec" in fields else None
    return None


@contextmanager
def atomic_write(path: Path, marker: str | None = None) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, renamed to `path` if the block succeeds.

    With a `marker`, `path` is checked again, since files may have been added after the first check.
    """
    path = path.resolve()
    with _lock_staging_directory(path) as staging_directory:
        temporary_path, initial_state = staging_directory / path.name, _get_path_state(path)
        if marker:
            check_writable(path, overwrite=True, marker=marker)
        yield temporary_path
        for file in temporary_path.iterdir() if temporary_path.is_dir() else [temporary_path]:
            with file.open("rb+") as handle:  # Or a power loss could leave an empty file.
                os.fsync(handle.fileno())
        if _get_path_state(path) != initial_state:
            raise MmedgeError(f"Another process wrote to {path} in the meantime, so it is kept.")
        if path.exists():
            _copy_permissions(path, temporary_path)
        if path.is_dir():  # A rename cannot replace a non-empty directory.
            if _swap_directories(temporary_path, path):
                return
            path.rename(staging_directory.parent / "old")
        temporary_path.replace(path)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, ACL and owner. A file with a new name gets the most restrictive ones."""
    if destination.is_dir():
        old_files = {name: source / name for name in _list_file_names(source)}
        by_privacy = sorted(old_files.values(), key=lambda file: file.stat().st_mode & 0o77)
        for file in destination.iterdir() if old_files else ():
            _copy_permissions(old_files.get(file.name, by_privacy[0]), file)
    stat = source.stat()
    for owner_and_group in ((-1, stat.st_gid), (stat.st_uid, -1)):
        with suppress(OSError):  # Only root may change the owner.
            os.chown(destination, *owner_and_group)
    with suppress(PermissionError):  # Some file systems, such as FAT, have no modes.
        shutil.copystat(source, destination)
        os.utime(destination)


def _get_path_state(path: Path) -> set[str] | bool:
    return _list_file_names(path) if path.is_dir() else path.exists()


def _list_file_names(directory: Path) -> set[str]:
    return {file.name for file in directory.iterdir()} - _IGNORED_FILES


@contextmanager
def _lock_staging_directory(path: Path) -> Iterator[Path]:
    """An empty, locked directory next to `path`. Removes what a killed process left there."""
    from filelock import FileLock, Timeout

    work_directory = path.with_name(f".{path.name}.partial")
    new_directory, backup_directory = work_directory / "new", work_directory / "old"
    lock_path = work_directory / "lock"

    def clean_up() -> None:
        if backup_directory.exists() and not path.exists():
            backup_directory.rename(path)
        for directory in filter(Path.exists, (new_directory, backup_directory)):
            shutil.rmtree(directory)

    if work_directory.is_symlink():
        raise MmedgeError(
            f"{work_directory} is a symbolic link, and mmedge needs that name. Remove it."
        )
    try:
        lock = FileLock(lock_path, timeout=0).acquire()
    except (Timeout, FileNotFoundError, FileExistsError):  # The last two: its owner is cleaning up.
        if not path.parent.is_dir():
            raise
        raise OutputLockedError(
            f"Another run is writing {path}. Wait for it, or choose another name."
        ) from None
    with lock:
        try:
            clean_up()
            new_directory.mkdir(0o700)  # The output may replace a private one.
            yield new_directory
        finally:
            clean_up()
            with suppress(OSError):
                lock_path.unlink()
                work_directory.rmdir()


def _swap_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically. Returns False if the system does not support it."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2) and not renameat2(  # type: ignore[misc]
        _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    )
