"""Cutting a format's blocks into batches of the requested size."""

from collections import deque
from collections.abc import Iterator, Sequence

from mmedge.runtime.tables.formats.block_source import Block
from mmedge.runtime.tables.row_batch import RowBatch, concat_row_batches, slice_rows

MAX_BATCH_BYTES = 1 << 24  # Of decoded cells. A batch has at least one row.


class RowCursor:
    """A position in a table, which only moves forward."""

    def __init__(self, column_names: Sequence[str], blocks: Iterator[Block]) -> None:
        self._column_names, self._blocks = column_names, blocks
        self._buffer = deque[Block]()
        self._start = 0  # The next row's index in the first buffered block.

    def peek(self, row_count: int, max_bytes: float = float("inf")) -> RowBatch:
        """Return up to `row_count` next rows, without consuming them."""
        parts: list[RowBatch] = []
        start = self._start
        while row_count > 0 and max_bytes > 0 and self._fill_buffer(len(parts) + 1):
            rows, byte_count = self._buffer[len(parts)]
            row_bytes = byte_count / rows.row_count
            if row_count * row_bytes > max_bytes:
                size = max(1, int(max_bytes / row_bytes))
            else:
                size = row_count
            parts.append(slice_rows(rows, start, start + size))
            if start + size < rows.row_count:
                break
            row_count -= parts[-1].row_count
            max_bytes -= parts[-1].row_count * row_bytes
            start = 0
        if not parts:
            return RowBatch(0, dict.fromkeys(self._column_names, ()))
        return concat_row_batches(parts)

    def skip(self, row_count: int) -> None:
        self._start += row_count
        while (
            self._start and self._fill_buffer(1) and self._start >= self._buffer[0].rows.row_count
        ):
            self._start -= self._buffer.popleft().rows.row_count

    def iter_batches(self, batch_size: int) -> Iterator[RowBatch]:
        """Yield the remaining rows. A batch has fewer than `batch_size` if its cells are large."""
        while (batch := self.peek(batch_size, MAX_BATCH_BYTES)).row_count:
            self.skip(batch.row_count)
            yield batch

    def _fill_buffer(self, block_count: int) -> bool:
        """Return whether the table has `block_count` more blocks."""
        if len(self._buffer) < block_count and (block := next(self._blocks, None)):
            self._buffer.append(block)
        return len(self._buffer) >= block_count
