"""Text columns, concatenated into one token sequence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import compress, count
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from tokenizers import Tokenizer

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.preprocessing.buckets import (
    BucketLimit,
    PreparedBranch,
    deduplicate_keys,
    remap_index,
)
from mmedge.runtime.preprocessing.readability import ReadabilityChecker
from mmedge.runtime.preprocessing.tokenization import CellTokenizer, configure_tokenizer
from mmedge.runtime.row_warnings import RowWarning, RowWarnings, WarningCause, collect_warnings
from mmedge.runtime.tables.row_batch import RowBatch

TOKENIZER_FILE = "tokenizer.json"

type _TextRows = Sequence[Sequence[str]]
type _FlaggedCells = dict[WarningCause, set[int]]  # Indices into the non-empty cells, row by row.


class TextRecipe(Record):
    """A row becomes `prefix, column, separator, column, ..., suffix`, in `max_tokens` or fewer."""

    kind: Literal["text"] = "text"
    columns: list[str]
    max_tokens: int
    prefix: list[int]
    separator: list[int]
    suffix: list[int]
    prompt: str = ""  # Prepended to a row's first non-empty cell.
    truncates_left: bool = False
    scripts: list[str] | None = None  # Those that the vocabulary covers, as `get_script` names.
    trained_max_tokens: int | None = None  # Set by `shorten`.

    @property
    def input_columns(self) -> list[str]:
        return self.columns

    def shorten(self, max_tokens: int) -> Self:
        """Lower the limit for a budget's plan, whose measured drop includes this truncation.

        A row gets a warning only if it exceeds the original limit.
        """
        trained_max_tokens = self.trained_max_tokens or self.max_tokens
        return self.model_copy(
            update={"max_tokens": max_tokens, "trained_max_tokens": trained_max_tokens}
        )

    def load_preprocessor(self, model_directory: Path) -> "TextPreprocessor":
        tokenizer_json = (model_directory / TOKENIZER_FILE).read_bytes()
        return TextPreprocessor(self, _build_tokenizer(tokenizer_json))


@lru_cache(maxsize=1)
def _build_tokenizer(tokenizer_json: bytes) -> Tokenizer:
    """Cached: a multilingual tokenizer takes almost a second to build, and passes share it."""
    return configure_tokenizer(Tokenizer.from_buffer(tokenizer_json))


class TextPreprocessor:
    def __init__(self, recipe: TextRecipe, tokenizer: Tokenizer) -> None:
        self.recipe = recipe
        self.tokenizer = tokenizer
        self._warning_limit = recipe.trained_max_tokens or recipe.max_tokens
        self._cell_tokenizer = CellTokenizer(tokenizer, self._warning_limit, recipe.truncates_left)
        self._readability = ReadabilityChecker(tokenizer, recipe.scripts)

    def prepare_inputs(self, row_batch: RowBatch, limit: BucketLimit) -> PreparedBranch:
        rows = zip(*(row_batch.columns[name] for name in self.recipe.columns), strict=True)
        texts, index = deduplicate_keys(row if any(row) else None for row in rows)
        sequences, flagged_cells = self._tokenize_rows(texts)
        order = sorted(range(len(texts)), key=lambda i: -len(sequences[i]))
        buckets = list(_build_buckets([sequences[i] for i in order], limit, self.recipe.max_tokens))
        warnings = self._locate_warnings(flagged_cells, texts, index)
        return PreparedBranch(remap_index(index, order), buckets, warnings=warnings)

    def _tokenize_rows(self, rows: _TextRows) -> tuple[list[list[int]], _FlaggedCells]:
        cells = [cell for row in rows for cell in row if cell]
        prompted_cells = _prepend_prompt(self.recipe.prompt, rows) if self.recipe.prompt else cells
        segments, truncated = self._cell_tokenizer.tokenize_cells(prompted_cells)
        unreadable = set(compress(count(), map(self._readability.is_unreadable, cells, segments)))
        sequences, start = [], 0
        for row in rows:
            end = start + sum(map(bool, row))
            ids, truncated_offsets = self._join_segments(segments[start:end])
            for offset in truncated_offsets:
                truncated.add(start + offset)
            sequences.append(ids)
            start = end
        return sequences, {WarningCause.TRUNCATED: truncated, WarningCause.UNREADABLE: unreadable}

    def _locate_warnings(
        self, flagged_cells: _FlaggedCells, texts: _TextRows, index: Array
    ) -> RowWarnings:
        """`index` maps the batch's rows to `texts`, as `deduplicate_keys` returns it."""
        if not any(flagged_cells.values()):
            return {}
        columns = self.recipe.columns
        locations = [(i, name) for i, row in enumerate(texts, 1) for name in compress(columns, row)]
        masks = defaultdict[RowWarning, Array](lambda: np.zeros(len(texts) + 1, bool))
        for cause, cell_indices in flagged_cells.items():
            for text_index, column in map(locations.__getitem__, cell_indices):
                masks[RowWarning(column, cause)][text_index] = True
        return collect_warnings({warning: mask[index] for warning, mask in masks.items()})

    def _join_segments(self, segments: list[list[int]]) -> tuple[list[int], Sequence[int]]:
        """Return a row's token ids, and the indices of the segments to report as truncated."""
        recipe = self.recipe
        ids = recipe.prefix + segments[0]
        for segment in segments[1:]:
            ids += recipe.separator + segment
        ids += recipe.suffix
        if len(ids) <= recipe.max_tokens:
            return ids or [0], ()
        lengths = [len(segment) for segment in segments]
        special_count = len(ids) - sum(lengths)
        allocations = _allocate_tokens(lengths, recipe.max_tokens - special_count)
        ids, _ = self._join_segments([*map(self._cell_tokenizer.truncate, segments, allocations)])
        allocations = _allocate_tokens(lengths, self._warning_limit - special_count)
        return ids, [i for i, length in enumerate(lengths) if allocations[i] < length]

    def generate_cells(self, rng: np.random.Generator, row_count: int) -> dict[str, list[Any]]:
        vocabulary_size = self.tokenizer.get_vocab_size()
        max_length = max(2, self.recipe.max_tokens // len(self.recipe.columns))

        def generate_text() -> str:
            ids = rng.integers(vocabulary_size, size=rng.integers(1, max_length))
            return self.tokenizer.decode(ids.tolist()).strip() or "a"

        return {name: [generate_text() for _ in range(row_count)] for name in self.recipe.columns}


def _prepend_prompt(prompt: str, rows: _TextRows) -> list[str]:
    """Return the non-empty cells, with `prompt` before the first of each row."""
    cells = []
    for row in rows:
        first, *others = filter(None, row)
        cells += [prompt + first, *others]
    return cells


def _allocate_tokens(lengths: list[int], budget: int) -> list[int]:
    """Divide `budget` equally among the columns, and redistribute what short ones do not use."""
    if sum(lengths) <= budget:
        return lengths
    allocations = [0] * len(lengths)
    for rank, column_index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        allocations[column_index] = min(lengths[column_index], budget // (len(lengths) - rank))
        budget -= allocations[column_index]
    return allocations


def _build_buckets(
    sequences: list[list[int]], limit: BucketLimit, max_tokens: int
) -> Iterator[Arrays]:
    """`sequences` are sorted by descending length."""

    def round_up_length(ids: list[int]) -> int:
        return min(max_tokens, len(ids) + -len(ids) % (limit.pad_multiple or 1))

    start = 0
    while start < len(sequences):
        length = round_up_length(sequences[start])
        padded_length = limit.get_padded_length(length, max_tokens)
        group = sequences[start : start + limit.get_max_rows(padded_length)]
        if limit.pad_multiple:
            group = [ids for ids in group if round_up_length(ids) == length]
        yield _pad_sequences(group, padded_length)
        start += len(group)


def _pad_sequences(sequences: list[list[int]], padded_length: int) -> Arrays:
    tokens = np.zeros((len(sequences), padded_length), np.int32)
    for row, ids in zip(tokens, sequences, strict=True):
        row[: len(ids)] = ids
    return {"tokens": tokens, "lengths": np.array([len(ids) for ids in sequences], np.int32)}
