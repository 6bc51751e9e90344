"""Frame sequences of audio and signals, sorted by length and padded into buckets."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched, groupby

import numpy as np

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.errors import CellError
from mmedge.runtime.media.references import Media
from mmedge.runtime.preprocessing.buckets import (
    BucketLimit,
    PreparedBranch,
    decode_cells,
    remap_index,
)
from mmedge.runtime.row_warnings import RowWarning, WarningCause

FRAME_PAD_MULTIPLE = 16  # Sequences are padded to a multiple of this many frames.
FRAMES_PER_TOKEN = 4  # Converts a frame count to the unit of a bucket's token limit.


def prepare_frames(
    column: str,
    cells: Sequence[Media | None],
    read_frames: Callable[[Media], tuple[Array, Sequence[WarningCause]]],
    limit: BucketLimit,
    min_frames: int | None,
    max_frames: int,
) -> PreparedBranch:
    """`read_frames` returns an array of shape [frames, features], and its warnings.

    If `min_frames` is set there is no padding, so a bucket's sequences have equal lengths.
    """

    def read_and_validate(media: Media) -> tuple[Array, Sequence[WarningCause]]:
        frames, causes = read_frames(media)
        if min_frames and len(frames) < min_frames:
            raise CellError(
                f"it has {len(frames)} frames, and the encoder requires at least {min_frames}"
            )
        return frames, causes

    results, index, errors = decode_cells(column, cells, read_and_validate)
    order = sorted(range(len(results)), key=lambda i: -len(results[i][0]))
    sequences = [results[i][0] for i in order]
    buckets = list(_build_buckets(sequences, limit, min_frames is None, max_frames))
    warnings = {
        RowWarning(column, cause): np.flatnonzero(
            np.array([False, *(cause in causes for _, causes in results)])[index]
        )
        for cause in {cause for _, causes in results for cause in causes}
    }
    return PreparedBranch(remap_index(index, order), buckets, errors, warnings)


def _build_buckets(
    sequences: list[Array], limit: BucketLimit, is_padded: bool, max_frames: int
) -> Iterator[Arrays]:
    """`sequences` are sorted by descending length."""

    def get_length(sequence: Array) -> int:
        if not is_padded:
            return len(sequence)
        return limit.get_padded_length(
            len(sequence) + -len(sequence) % FRAME_PAD_MULTIPLE,
            max_frames + -max_frames % FRAME_PAD_MULTIPLE,
        )

    def get_group_key(sequence: Array) -> int:
        """Only sequences with equal keys share a bucket."""
        length = get_length(sequence)
        return length if limit.pad_multiple or not is_padded else (length - 1).bit_length()

    for _, members in groupby(sequences, get_group_key):
        group = list(members)
        max_rows = limit.get_max_rows(get_length(group[0]) / FRAMES_PER_TOKEN)
        for batch in batched(group, max_rows):
            frames = np.zeros((len(batch), get_length(batch[0]), batch[0].shape[1]), np.float32)
            for row, sequence in zip(frames, batch, strict=True):
                row[: len(sequence)] = sequence
            yield {"frames": frames, "lengths": np.array([*map(len, batch)], np.int32)}
