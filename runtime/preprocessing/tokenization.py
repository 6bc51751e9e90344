"""Deterministic tokenization of cells, in time that is bounded by the token limit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer
from tokenizers.models import BPE

_CHARACTERS_PER_TOKEN = 32  # Far above the ratio of real text.
_MAX_CHARACTERS = 1 << 20  # Per cell. The tokenizer allocates about 100 bytes per character.
_WHITESPACE_RUN = re.compile(r"\s{64,}")


def configure_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Disable, in place, the padding, truncation and BPE dropout that tokenizer.json may enable."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if isinstance(tokenizer.model, BPE):
        tokenizer.model.dropout = None
    tokenizer.encode_special_tokens = True  # "[SEP]" in a cell is tokenized as ordinary text.
    return tokenizer


@dataclass(frozen=True)
class CellTokenizer:
    """Tokenizes only as much of a long cell as `max_tokens` requires."""

    tokenizer: Tokenizer
    max_tokens: int
    truncates_left: bool

    def tokenize_cells(self, cells: Sequence[str]) -> tuple[list[list[int]], set[int]]:
        """Return each cell's token ids, and the indices of the cells that were not read whole."""
        window_size = self.max_tokens * _CHARACTERS_PER_TOKEN
        long_indices = [i for i, cell in enumerate(cells) if len(cell) > window_size]
        windows = [self.truncate(cell, window_size) for cell in cells] if long_indices else cells
        encodings = self.tokenizer.encode_batch_fast(windows, add_special_tokens=False)
        segments, partial_indices = [encoding.ids for encoding in encodings], set()
        for i in long_indices:
            segments[i], is_partial = self._extend_window(cells[i], segments[i], window_size)
            if is_partial:
                partial_indices.add(i)
        return segments, partial_indices

    def truncate[S: (str, list[int])](self, sequence: S, length: int) -> S:
        if self.truncates_left:
            return sequence[max(0, len(sequence) - length) :]
        return sequence[:length]

    def _extend_window(self, cell: str, ids: list[int], window_size: int) -> tuple[list[int], bool]:
        """Whitespace, control characters and overlong words can fill a window with few tokens."""
        min_token_count = 2 * self.max_tokens  # So that no kept token is of a word that was split.
        if len(ids) >= min_token_count:
            return ids, True
        cell = _WHITESPACE_RUN.sub(lambda run: self.truncate(run[0], window_size), cell)
        while True:
            window_size = min(4 * window_size, _MAX_CHARACTERS)
            window = self.truncate(cell, window_size)
            ids = self.tokenizer.encode(window, add_special_tokens=False).ids
            if len(ids) >= min_token_count or window_size >= min(len(cell), _MAX_CHARACTERS):
                return ids, window_size < len(cell)
