"""Text as TF-IDF weights over its language's vocabulary, which is stored as hashes."""

import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from mmedge.runtime.arrays import Array, Arrays, load_arrays
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.preprocessing.buckets import (
    BucketLimit,
    PreparedBranch,
    deduplicate_keys,
    remap_index,
)
from mmedge.runtime.row_warnings import RowWarning, RowWarnings, WarningCause, collect_warnings
from mmedge.runtime.tables.row_batch import RowBatch

MAX_TERMS = 2048  # Per row. A longer text keeps the terms with the largest weights.
MAX_CHARACTERS = 20_000  # Per cell.
# Converts a term count to the unit of a bucket's token limit. A term costs only one table lookup.
TERMS_PER_TOKEN = 16
_PAD_MULTIPLE = 16

# Anything but whitespace and punctuation. `\W` would also split at Indic vowel signs.
_WORD_PATTERN = re.compile(
    r"[^\s\x00-/:-@\[-`{-\xbf\u060c\u061b\u061f\u06d4\u0964\u0965\u2000-\u206f\u3000-\u3004"
    r"\u3008-\u3011]+"
)
# CJK text has no word delimiter, so each ideograph counts as a word.
_IDEOGRAPH_PATTERN = re.compile(r"([\u3400-\u9fff])")

_HASH_BASE = 0x9E3779B97F4A7C15
_HASH_BASE_INVERSE = pow(_HASH_BASE, -1, 1 << 64)
_HASH_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
# A row index and a hash are packed into one uint64, so that one sort orders by both.
_ROW_BITS, _HASH_BITS = np.uint64(13), np.uint64(51)
_MAX_CHUNK_TEXTS, _MAX_CHUNK_WORDS = 1 << int(_ROW_BITS), 1 << 16


class TermsRecipe(Record):
    """The first `len(languages)` ids are bias terms: a row has its language's id, with weight 1."""

    kind: Literal["terms"] = "terms"
    columns: list[str]
    language: str  # The name of the language column.
    languages: list[str]
    gram: int | None  # Terms are words and, if this is set, their character n-grams of this size.
    vocabulary: str = Field(pattern=r"^\w+\.terms\.npz$")
    size: int  # The number of ids.
    skipped_languages: list[str] = []  # noqa: RUF012 (seen in training, but with no vocabulary)
    expects_known_term: bool = True  # Whether a text without one is rare enough for a warning.

    @property
    def input_columns(self) -> list[str]:
        return [*self.columns, self.language]

    def load_preprocessor(self, model_directory: Path) -> "TermsPreprocessor":
        arrays = load_arrays(model_directory / self.vocabulary)
        return TermsPreprocessor(self, TermVocabulary(**arrays))


@dataclass(frozen=True)
class TermVocabulary:
    hashes: Array  # Of the terms of all languages, in ascending order.
    idf: Array
    unseen_idf: Array  # By language, the IDF of an out-of-vocabulary term.


def _compact_cell(cell: str) -> str:
    """Collapse the whitespace of a long cell, so that it does not count toward MAX_CHARACTERS."""
    return cell if len(cell) <= MAX_CHARACTERS else " ".join(cell.split(maxsplit=MAX_CHARACTERS))


def tokenize_words(cells: Iterable[str]) -> list[str]:
    text = " ".join(_compact_cell(cell)[:MAX_CHARACTERS] for cell in cells)
    text = unicodedata.normalize("NFKC", text).casefold()
    # Case folding does not map the Turkish dotless and dotted capital I to their lowercase forms.
    text = text.replace("\u0131", "i").replace("i\u0307", "i")
    return _WORD_PATTERN.findall(text if text.isascii() else _IDEOGRAPH_PATTERN.sub(r" \1 ", text))


def tokenize_in_chunks(texts: Iterable[Iterable[str]]) -> Iterator[tuple[slice, list[list[str]]]]:
    """Each chunk's range in `texts`, and its words. `count_terms` needs tens of MB for a chunk."""
    chunk, start, chunk_size = list[list[str]](), 0, 0
    for cells in texts:
        chunk.append(tokenize_words(cells))
        chunk_size += len(chunk[-1]) + _MAX_CHUNK_WORDS // _MAX_CHUNK_TEXTS
        if chunk_size >= _MAX_CHUNK_WORDS:
            yield slice(start, start + len(chunk)), chunk
            chunk, start, chunk_size = [], start + len(chunk), 0
    if chunk:
        yield slice(start, start + len(chunk)), chunk


def count_terms(
    texts: Sequence[Sequence[str]], language_ids: Array, ngram_size: int | None
) -> tuple[Array, Array, Array]:
    """The text index, hash and count of each text's unique terms, sorted by text index.

    A text is a list of words, and a word includes the space on each side. The hash is polynomial:
    a span's is the difference of two prefix sums of `code * base ** offset`, shifted to offset 0.
    """
    assert len(texts) <= _MAX_CHUNK_TEXTS
    joined_text = " ".join(["", *(" ".join(words) for words in texts if words), ""])
    codes = np.frombuffer(joined_text.encode("utf-32-le"), "<u4")
    is_space = codes == ord(" ")
    spaces = np.flatnonzero(is_space)
    starts, ends, word_indices = spaces[:-1], spaces[1:] + 1, np.arange(len(spaces) - 1)
    if ngram_size:
        word_by_offset = is_space[:-1].cumsum() - 1
        offsets = np.arange(len(word_by_offset))
        ngram_starts = np.flatnonzero(offsets + ngram_size <= ends[word_by_offset])
        starts = np.concatenate([starts, ngram_starts])
        ends = np.concatenate([ends, ngram_starts + ngram_size])
        word_indices = np.concatenate([word_indices, word_by_offset[ngram_starts]])
    powers, inverse_powers = (
        np.full(len(codes), base, np.uint64).cumprod() for base in (_HASH_BASE, _HASH_BASE_INVERSE)
    )
    prefix_sums = np.concatenate([np.zeros(1, np.uint64), (codes * powers).cumsum()])
    word_counts = [len(words) for words in texts]
    rows = np.repeat(np.arange(len(texts), dtype=np.uint64), word_counts)[word_indices]
    span_hashes = (prefix_sums[ends] - prefix_sums[starts]) * inverse_powers[starts]
    # The language id is hashed as a character before the span, whose first had the factor 1.
    hashes = span_hashes * np.uint64(_HASH_BASE) + language_ids.astype(np.uint64)[rows]
    hashes = hashes * _HASH_MULTIPLIER >> _ROW_BITS
    keys, counts = np.unique(rows << _HASH_BITS | hashes, return_counts=True)
    return (keys >> _HASH_BITS).astype(np.intp), keys << _ROW_BITS >> _ROW_BITS, counts


class TermsPreprocessor:
    def __init__(self, recipe: TermsRecipe, vocabulary: TermVocabulary) -> None:
        self.recipe, self.vocabulary = recipe, vocabulary
        self._language_ids = {language: i for i, language in enumerate(recipe.languages)}
        self._seen_languages = {*recipe.languages, *recipe.skipped_languages}

    def prepare_inputs(self, row_batch: RowBatch, limit: BucketLimit) -> PreparedBranch:
        rows = list(
            zip(*(row_batch.columns[name] for name in self.recipe.input_columns), strict=True)
        )
        unique_rows, index = deduplicate_keys(
            row if row[-1] in self._language_ids and any(row[:-1]) else None for row in rows
        )
        warnings = self._find_input_warnings(row_batch)
        if not unique_rows:
            return PreparedBranch(index, [], warnings=warnings)
        language_ids = np.array([self._language_ids[row[-1]] for row in unique_rows])
        texts = [row[:-1] for row in unique_rows]
        text_indices, ids, weights = self.compute_weights(texts, language_ids)
        term_counts = np.bincount(text_indices, minlength=len(texts))
        if self.recipe.expects_known_term and not term_counts.all():
            has_no_term = np.append(False, term_counts == 0)[index]
            for name in self.recipe.columns:
                mask = has_no_term & np.fromiter(map(bool, row_batch.columns[name]), bool)
                warnings |= collect_warnings({RowWarning(name, WarningCause.UNREADABLE): mask})
        coordinates = text_indices, 1 + _get_row_offsets(text_indices, term_counts)
        shape = len(texts), _get_padded_length(int(term_counts.max()), limit)
        padded = {"ids": np.zeros(shape, np.int32), "weights": np.zeros(shape, np.float32)}
        padded["ids"][:, 0], padded["weights"][:, 0] = language_ids, 1
        padded["ids"][coordinates], padded["weights"][coordinates] = ids, weights
        order = np.argsort(-term_counts, kind="stable")
        buckets = list(_build_buckets(padded, term_counts, order, limit))
        return PreparedBranch(remap_index(index, order), buckets, warnings=warnings)

    def _find_input_warnings(self, row_batch: RowBatch) -> RowWarnings:
        recipe, masks = self.recipe, {}
        if not self._seen_languages.issuperset(languages := row_batch.columns[recipe.language]):
            is_unseen = np.array([language not in self._seen_languages for language in languages])
            masks[RowWarning(recipe.language, WarningCause.UNSEEN_LANGUAGE)] = is_unseen
        for name in recipe.columns:
            if max(map(len, cells := row_batch.columns[name]), default=0) > MAX_CHARACTERS:
                is_long = np.array([len(_compact_cell(cell)) > MAX_CHARACTERS for cell in cells])
                masks[RowWarning(name, WarningCause.TRUNCATED)] = is_long
        return collect_warnings(masks)

    def compute_weights(
        self, texts: Sequence[Sequence[str]], language_ids: Array
    ) -> tuple[Array, Array, Array]:
        """The text index, id and weight of each text's in-vocabulary terms, sorted by text index.

        Out-of-vocabulary terms count in a text's L2 norm, so they reduce its other weights.
        """
        blocks = []
        for span, words in tokenize_in_chunks(texts):
            rows, ids, weights = self._compute_chunk_weights(words, language_ids[span])
            blocks.append((span.start + rows, ids, weights))
        rows, ids, weights = map(np.concatenate, zip(*blocks, strict=True))
        return rows, ids, weights

    def _compute_chunk_weights(
        self, texts: list[list[str]], language_ids: Array
    ) -> tuple[Array, Array, Array]:
        vocabulary = self.vocabulary
        rows, hashes, counts = count_terms(texts, language_ids, self.recipe.gram)
        indices = np.searchsorted(vocabulary.hashes, hashes).clip(max=len(vocabulary.hashes) - 1)
        is_known = vocabulary.hashes[indices] == hashes
        idf = np.where(is_known, vocabulary.idf[indices], vocabulary.unseen_idf[language_ids[rows]])
        weights = (1 + np.log(counts)) * idf
        weights /= np.sqrt(np.bincount(rows, weights**2))[rows]
        selected = np.flatnonzero(is_known)
        if (term_counts := np.bincount(rows[selected], minlength=1)).max() >= MAX_TERMS:
            selected = selected[np.lexsort((-weights[selected], rows[selected]))]
            selected = selected[_get_row_offsets(rows[selected], term_counts) < MAX_TERMS - 1]
        ids = indices[selected] + len(self._language_ids)
        return rows[selected], ids, weights[selected].astype(np.float32)

    def generate_cells(self, rng: np.random.Generator, row_count: int) -> dict[str, list[Any]]:
        recipe, letters = self.recipe, list(string.ascii_lowercase)

        def generate_text() -> str:
            word_lengths = rng.integers(1, 6, rng.integers(1, 12))
            return " ".join("".join(rng.choice(letters, length)) for length in word_lengths)

        texts = {name: [generate_text() for _ in range(row_count)] for name in recipe.columns}
        return texts | {recipe.language: rng.choice(recipe.languages, row_count).tolist()}


def _get_row_offsets(rows: Array, row_lengths: Array) -> Array:
    """Each entry's offset within its row. `rows` must be sorted."""
    offsets: Array = np.arange(len(rows)) - (row_lengths.cumsum() - row_lengths)[rows]
    return offsets


def _get_padded_length(term_count: int, limit: BucketLimit) -> int:
    return limit.get_padded_length(int(term_count // _PAD_MULTIPLE + 1) * _PAD_MULTIPLE, MAX_TERMS)


def _build_buckets(
    padded: Arrays, term_counts: Array, order: Array, limit: BucketLimit
) -> Iterator[Arrays]:
    start = 0
    while start < len(order):
        length = _get_padded_length(term_counts[order[start]], limit)
        rows = order[start:][: limit.get_max_rows(length / TERMS_PER_TOKEN)]
        yield {name: array[rows, :length] for name, array in padded.items()}
        start += len(rows)
