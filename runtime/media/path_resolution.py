"""Resolving the path in a media cell, which may have been written on another operating system."""

import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PureWindowsPath

from mmedge.runtime.errors import CellError, format_value

_MAX_PATH_LENGTH = 4096


def resolve_media_path(cell: str, media_root: Path) -> Path:
    if len(text := cell.strip()) > _MAX_PATH_LENGTH:
        raise CellError(f"{format_value(text)} is too long for a path")
    if os.name == "nt" or not ("\\" in text or text[1:3] == ":/"):
        path = media_root / text
        if text.isascii() or os.path.exists(path):  # noqa: PTH110
            return path
        return _join_equivalent_names(media_root, Path(text).parts, match_case=True)
    windows_path = PureWindowsPath(text.strip('"'))  # Explorer's "Copy as path" adds the quotes.
    if not windows_path.drive:
        if windows_path.root:
            return media_root / windows_path.as_posix()
        return _join_equivalent_names(media_root, windows_path.parts, match_case=False)
    # The drive does not exist here. `media_root` replaces only a directory with the same name, so
    # that test\cats\1.jpg never resolves to train/cats/1.jpg.
    root_name = _normalize_name(media_root.resolve().name, match_case=False)
    candidates = [
        _join_equivalent_names(media_root, windows_path.parts[i:], match_case=False)
        for i, component in enumerate(windows_path.parts[:-1], 1)
        if _normalize_name(component, match_case=False) == root_name
    ]
    default = candidates[0] if candidates else Path(str(windows_path))
    return next(filter(os.path.exists, candidates), default)


def _normalize_name(name: str, match_case: bool) -> str:
    """macOS tools write an accented letter as two code points (NFD), and most others as one."""
    return unicodedata.normalize("NFC", name if match_case else name.casefold())


def _join_equivalent_names(path: Path, components: Sequence[str], match_case: bool) -> Path:
    """Replace each component that does not exist by the one entry with its normalized name."""
    for component in components:
        if not os.path.exists(path / component):  # noqa: PTH110
            with suppress(OSError, ValueError):  # Decoding reports a path that is not found.
                names_by_key = _index_directory(path, path.stat().st_mtime_ns, match_case)
                names = names_by_key.get(_normalize_name(component, match_case), [])
                component = names[0] if len(names) == 1 else component
        path /= component
    return path


@lru_cache(maxsize=256)
def _index_directory(directory: Path, mtime_ns: int, match_case: bool) -> dict[str, list[str]]:
    """Group the entry names by their normalized form. `mtime_ns` only invalidates the cache."""
    names: dict[str, list[str]] = {}
    for entry in directory.iterdir():
        names.setdefault(_normalize_name(entry.name, match_case), []).append(entry.name)
    return names
