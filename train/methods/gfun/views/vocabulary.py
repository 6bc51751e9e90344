"""Fitting each language's vocabulary and IDF, from its training rows or its word vectors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import TRAIN, VAL
from mmedge.runtime.bundle.privacy import MIN_SHARING_ROWS
from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.preprocessing.tfidf import (
    TermsPreprocessor,
    TermsRecipe,
    TermVocabulary,
    count_terms,
    tokenize_in_chunks,
)
from mmedge.runtime.row_warnings import WarningCause
from mmedge.runtime.tables.row_batch import select_rows
from mmedge.train.data.batches import get_input_mask
from mmedge.train.data.dataset import Dataset
from mmedge.train.methods.gfun.views.word_vectors import check_vector_files, read_word_vectors

_MAX_TERMS_PER_LANGUAGE = 100_000
_MAX_WEIGHTS_PER_VIEW = 1 << 26  # 256 MB in FP32.
# Short texts often have only new words. Above this fraction, such a row is ordinary for a view.
_MAX_UNREADABLE_FRACTION, _VALIDATION_SAMPLE_SIZE = 0.005, 4096


def get_max_term_count(language_count: int, class_count: int) -> int:
    """The limit on one language's vocabulary size."""
    term_count = _MAX_WEIGHTS_PER_VIEW // language_count // class_count
    return max(1, min(_MAX_TERMS_PER_LANGUAGE, term_count))


def fit_terms_recipe(
    dataset: Dataset,
    vocabulary_path: Path,
    ngram_size: int | None = None,
    vector_paths: Mapping[str, Path] | None = None,
) -> TermsRecipe | None:
    """Save the vocabulary at `vocabulary_path`. Returns None if there is no term.

    With `vector_paths`, by language, the terms are the words in those files. Otherwise they come
    from the training rows of each language whose targets differ.
    """
    if not dataset.get_column_names("text"):
        return None
    rows_by_language, targets = _group_training_rows(dataset), dataset.targets
    languages = sorted(
        vector_paths
        or (
            name
            for name, rows in rows_by_language.items()
            if len(rows) >= MIN_SHARING_ROWS and np.ptp(targets[rows], axis=0).any()
        )
    )
    if not languages:
        return None
    if vector_paths:
        check_vector_files(vector_paths, rows_by_language.keys())
    max_term_count = get_max_term_count(len(languages), dataset.require_label().output_width)
    hash_blocks, idf_blocks, unseen_idf = [], [], []
    for language_id, language in enumerate(languages):
        rows = rows_by_language.get(language, [])
        hashes, counts = _count_documents(dataset, rows, language_id, ngram_size)
        if vector_paths:
            count_by_hash = dict(zip(hashes.tolist(), counts.tolist(), strict=True))
            words, _ = read_word_vectors(vector_paths[language], max_term_count)
            hashes = hash_words(words, language_id)
            counts = np.array([count_by_hash.get(word_hash, 0) for word_hash in hashes.tolist()])
        most_frequent = np.argsort(-counts, kind="stable")[:max_term_count]
        hash_blocks.append(hashes[most_frequent])
        idf_blocks.append(1 + np.log((1 + len(rows)) / (1 + counts[most_frequent])))
        unseen_idf.append(1 + np.log(1 + len(rows)))
    hashes, first_indices = np.unique(np.concatenate(hash_blocks), return_index=True)
    if not len(hashes):
        return None
    idf = np.concatenate(idf_blocks, dtype=np.float32)[first_indices]
    vocabulary = TermVocabulary(hashes, idf, np.array(unseen_idf, np.float32))
    np.savez(vocabulary_path, **asdict(vocabulary))
    recipe = TermsRecipe(
        columns=dataset.get_column_names("text"),
        language=dataset.get_column_names("language")[0],
        languages=languages,
        gram=ngram_size,
        vocabulary=vocabulary_path.name,
        size=len(languages) + len(hashes),
        skipped_languages=sorted(rows_by_language.keys() - languages),
    )
    is_rare = (
        _measure_unreadable_fraction(dataset, TermsPreprocessor(recipe, vocabulary))
        <= _MAX_UNREADABLE_FRACTION
    )
    return recipe.model_copy(update={"expects_known_term": is_rare})


def _measure_unreadable_fraction(dataset: Dataset, preprocessor: TermsPreprocessor) -> float:
    """Return the fraction of the validation rows whose text has no known term."""
    rows = select_rows(dataset.rows, dataset.get_split_indices(VAL)[:_VALIDATION_SAMPLE_SIZE])
    warnings = preprocessor.prepare_inputs(rows, SINGLE_BUCKET).warnings
    unreadable = {
        row
        for key, indices in warnings.items()
        if key.cause == WarningCause.UNREADABLE
        for row in indices
    }
    return len(unreadable) / max(1, rows.row_count)


def hash_words(words: Sequence[str], language_id: int) -> Array:
    return _hash_terms(([word] for word in words), language_id, None)


def _group_training_rows(dataset: Dataset) -> dict[str, list[int]]:
    """The training rows that have text, by language."""
    has_text = get_input_mask(dataset.rows, dataset.get_column_names("text"))
    row_languages = dataset.rows.columns[dataset.get_column_names("language")[0]]
    rows_by_language: dict[str, list[int]] = {}
    for row in dataset.get_split_indices(TRAIN):
        if row_languages[row] and has_text[row]:
            rows_by_language.setdefault(row_languages[row], []).append(row)
    return dict(sorted(rows_by_language.items()))


def _count_documents(
    dataset: Dataset, rows: Sequence[int], language_id: int, ngram_size: int | None
) -> tuple[Array, Array]:
    """The hash and document frequency of each term that is in enough of `rows` to be stored."""
    columns = [dataset.rows.columns[name] for name in dataset.get_column_names("text")]
    texts = ((cells[row] for cells in columns) for row in rows)
    hashes, counts = np.unique(_hash_terms(texts, language_id, ngram_size), return_counts=True)
    is_common = counts >= MIN_SHARING_ROWS  # A guessed word can be tested against a stored hash.
    return hashes[is_common], counts[is_common]


def _hash_terms(texts: Iterable[Iterable[str]], language_id: int, ngram_size: int | None) -> Array:
    """The hashes of each text's unique terms, concatenated in the order of `texts`."""
    blocks = [
        count_terms(chunk, np.full(len(chunk), language_id), ngram_size)[1]
        for _, chunk in tokenize_in_chunks(texts)
    ]
    return np.concatenate([np.empty(0, np.uint64), *blocks])
