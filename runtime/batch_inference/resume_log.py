"""The partial output of a run that writes a file, so that --resume can continue after a kill.

After a header, each batch is one record: its fingerprint, its warning counts and its columns.
"""

import hashlib
import io
import json
import logging
import pickle
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from mmedge.runtime.batch_inference.stream import InferenceStream, OutputBatches
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.media.references import parse_file_cell
from mmedge.runtime.outputs import OutputBatch
from mmedge.runtime.tables.columns import MEDIA_KINDS, ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch

log = logging.getLogger(__name__)

_MAGIC = b"mmedge journal 1\n"
_RECORD_HEADER = struct.Struct("<QI")  # A record's size and checksum.


def hash_raw_batch(raw_batch: RowBatch, columns: Sequence[ColumnSpec]) -> str:
    """Hash the cells that the outputs depend on. The hash is the same in every process."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 4)
    pickler.fast = True  # Without the memo, the identity of equal cells does not matter.
    pickler.dump((raw_batch.errors, [list(raw_batch.columns[column.name]) for column in columns]))
    return hashlib.sha256(buffer.getbuffer()).hexdigest()


@dataclass(frozen=True)
class ResumeLog:
    path: Path
    mode: int  # It holds the output's rows, so it is as private as the file that they replace.

    @staticmethod
    def for_output(output_path: Path) -> "ResumeLog":
        mode = output_path.stat().st_mode & 0o666 | 0o600 if output_path.exists() else 0o666
        resume_log = ResumeLog(output_path.with_name(f"{output_path.name}.resume"), mode)
        if resume_log.path.exists():
            with resume_log.path.open("rb") as file:
                if not _MAGIC.startswith(file.read(len(_MAGIC))):
                    raise MmedgeError(
                        f"{resume_log.path} is not a resume log. Choose another name."
                    )
        return resume_log

    @contextmanager
    def replay_and_record(
        self,
        stream: InferenceStream,
        run_key: object,
        resume: bool,
        remaining_batches: OutputBatches,
    ) -> Iterator[OutputBatches]:
        """Replay the saved batches, then log the others. `run_key` identifies model and options."""
        header = _MAGIC + hashlib.sha256(repr(run_key).encode()).digest()
        self.path.touch(self.mode)
        with self.path.open("ab+") as file:
            file.seek(0)
            saved_header = file.read(len(header)) if resume else b""
            if len(saved_header) < len(header):
                file.truncate(0)
                file.write(header)
            elif saved_header != header:
                raise MmedgeError(
                    f"{self.path} was saved with another model or other options. Pass the same "
                    "ones, or leave out --resume to start again."
                )
            try:
                yield _replay_then_append(file, stream, remaining_batches)
            except BaseException:
                if self.path.stat().st_size > len(header):
                    log.warning(f"Partial results are in {self.path}. --resume continues from it.")
                else:
                    self.path.unlink()
                raise


def _replay_then_append(
    file: IO[bytes], stream: InferenceStream, remaining_batches: OutputBatches
) -> OutputBatches:
    schema, valid_size = stream.output.schema, file.tell()
    for record in _read_records(file):
        metadata, _, body = record.partition(b"\n")
        fingerprint, warning_counts = json.loads(metadata)
        batch = pa.ipc.read_record_batch(pa.py_buffer(body), schema)
        raw_batch = stream.cursor.peek(len(batch))
        if _compute_fingerprint(stream, raw_batch) != fingerprint:
            log.warning(
                f"The table or its files have changed after its first {stream.row_count:,} rows."
            )
            break
        stream.cursor.skip(raw_batch.row_count)
        valid_size = file.tell()
        yield raw_batch, OutputBatch(batch.columns, Counter(warning_counts))
    file.truncate(valid_size)
    if stream.row_count:
        log.info(f"Resuming after row {stream.row_count:,}.")
    for raw_batch, output_batch in remaining_batches:
        batch = pa.RecordBatch.from_arrays(output_batch.columns, schema=schema)
        metadata = json.dumps(
            [_compute_fingerprint(stream, raw_batch), output_batch.warning_counts]
        ).encode()
        record = b"\n".join([metadata, batch.serialize()])
        file.write(_RECORD_HEADER.pack(len(record), zlib.crc32(record)) + record)
        file.flush()
        yield raw_batch, output_batch


def _compute_fingerprint(stream: InferenceStream, raw_batch: RowBatch) -> str:
    """Hash the rows, and the size and modification time of each media file that they name."""
    file_stats = []
    for column in (column for column in stream.output.columns if column.kind in MEDIA_KINDS):
        for cell in (
            c for c in raw_batch.columns[column.name] if not isinstance(c, list | np.ndarray)
        ):
            with suppress(OSError, ValueError):
                if isinstance(
                    file := parse_file_cell(cell, stream.parse_options.media_root, column.path),
                    Path,
                ):
                    stat = file.stat()
                    file_stats.append((stat.st_size, stat.st_mtime_ns))
    row_hash = hash_raw_batch(raw_batch, stream.output.columns)
    return f"{row_hash} {zlib.crc32(repr(file_stats).encode())}"


def _read_records(file: IO[bytes]) -> Iterator[bytes]:
    """Stops at the first record that is damaged, or that a kill or a full disk truncated."""
    start = file.tell()
    file_size = file.seek(0, io.SEEK_END)
    file.seek(start)
    while len(frame := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
        size, expected_crc = _RECORD_HEADER.unpack(frame)
        if not 0 < size <= file_size - file.tell():
            return
        if zlib.crc32(record := file.read(size)) != expected_crc:
            log.warning(f"{file.name} does not match its checksum. Computing the rest of it again.")
            return
        yield record
