"""A frozen encoder's features, computed once for each unique input and cached on disk."""

import logging
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
import torch

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.threads import prefetch_items
from mmedge.runtime.tables.row_batch import select_rows
from mmedge.train.data.batches import BatchLoader, find_unique_inputs
from mmedge.train.encoders.factory import FeatureExtractor
from mmedge.train.stage import CPU, compute_branch_vectors, get_bucket_limit
from mmedge.train.trainer.optimizer import use_mixed_precision
from mmedge.train.trainer.progress import ProgressReporter
from mmedge.train.trainer.run import TrainingRun

log = logging.getLogger(__name__)

_BATCH_SIZE = 256
_CHECKSUM_BYTES = 4


def cache_features(
    encoder: FeatureExtractor, branch: Branch, rows: Array, run: TrainingRun
) -> tuple[Array, Array]:
    """The features of `rows`, which must all have an input, and each table row's index into them.

    The index is -1 outside `rows`. Each batch is appended to a file, so memory use is constant and
    an interrupted run resumes from the last complete and undamaged batch.
    """
    row_batch = select_rows(run.dataset.rows, rows.tolist())
    first_indices, input_index = find_unique_inputs(row_batch, branch.recipe.input_columns)
    unique_rows, index = rows[first_indices], np.full(run.dataset.rows.row_count, -1)
    index[rows] = input_index
    path = run.resume_directory / f"{branch.name}.features"
    path.parent.mkdir(exist_ok=True)
    checksum_path = path.with_suffix(".checksums")  # Each batch's CRC-32.
    with path.open("ab+") as file, checksum_path.open("ab+", buffering=0) as checksum_file:
        bytes_per_batch = _BATCH_SIZE * encoder.width * np.dtype(np.float16).itemsize
        cached_batch_count = truncate_to_valid_batches(file, checksum_file, bytes_per_batch)
        remaining_rows = unique_rows[cached_batch_count * _BATCH_SIZE :]
        with ProgressReporter(-(-len(unique_rows) // _BATCH_SIZE), cached_batch_count) as progress:
            for features in _encode_rows(encoder, branch, remaining_rows, run):
                file.write(content := features.tobytes())
                file.flush()
                checksum_file.write(_compute_checksum(content))
                progress.advance(f"encoding {branch.modality}")
    return np.memmap(path, np.float16, "r", shape=(len(unique_rows), encoder.width)), index


def truncate_to_valid_batches(file: IO[bytes], checksum_file: IO[bytes], batch_bytes: int) -> int:
    """Keep the leading complete batches that match their checksums, and return their count."""
    file.seek(0)
    checksum_file.seek(0)
    batch_count = 0
    while (checksum := checksum_file.read(_CHECKSUM_BYTES)) and (content := file.read(batch_bytes)):
        if len(content) < batch_bytes:
            break
        if _compute_checksum(content) != checksum:
            log.warning(f"{file.name} does not match its checksum. Computing the rest of it again.")
            break
        batch_count += 1
    file.truncate(batch_count * batch_bytes)
    checksum_file.truncate(batch_count * _CHECKSUM_BYTES)
    return batch_count


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _encode_rows(
    encoder: FeatureExtractor, branch: Branch, rows: Array, run: TrainingRun
) -> Iterator[Array]:
    batches = BatchLoader(
        run.dataset.rows, [branch], run.checkpoint_directory, get_bucket_limit(run.device)
    )
    batch_rows = (rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE))
    encoder.to(run.device).eval()
    for batch in prefetch_items(map(batches.prepare_batch, batch_rows)):
        prepared = batch[branch.name]
        with torch.no_grad(), use_mixed_precision(run.device):
            features = compute_branch_vectors([encoder], prepared.buckets, run.device).half().cpu()
        if not features.isfinite().all():
            raise MmedgeError(f"The {branch.modality} encoder's features contain NaN or infinity.")
        yield features.numpy()[prepared.index - 1]
    encoder.to(CPU)
