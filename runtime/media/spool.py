"""Spooling embedded media to a file, so that a table's media need not fit in memory."""

import hashlib
import io
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

import numpy as np


@dataclass(frozen=True, slots=True)
class SpooledBytes:
    """A byte range of a spool file, compared by content hash."""

    sha256: bytes
    spool: "MediaSpool" = field(compare=False, repr=False)
    offset: int = field(compare=False, repr=False)
    size: int = field(compare=False)

    def __bytes__(self) -> bytes:
        with self.spool.lock:
            self.spool.file.seek(self.offset)
            return self.spool.file.read(self.size)


class MediaSpool:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.lock = file, threading.Lock()
        self._offsets_by_hash: dict[bytes, int] = {}

    def compact_cell(self, cell: object) -> object:
        """Replace bytes by `SpooledBytes` and a numeric list by an array. Other cells are kept."""
        if isinstance(cell, list):  # Python floats use eight times the memory of float32.
            with suppress(ValueError), np.errstate(over="ignore"):
                array = np.array(cell)
                return array.astype(np.float32) if array.dtype.kind in "biuf" else cell
        content = cell.get("bytes") if isinstance(cell, Mapping) else cell
        if not isinstance(content, bytes) or not content:
            return cell
        if (sha256 := hashlib.sha256(content).digest()) not in self._offsets_by_hash:
            with self.lock:
                self._offsets_by_hash[sha256] = self.file.seek(0, io.SEEK_END)
                self.file.write(content)
        return SpooledBytes(sha256, self, self._offsets_by_hash[sha256], len(content))
