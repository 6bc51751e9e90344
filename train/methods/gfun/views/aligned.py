"""The aligned view: cross-lingual word vectors under one linear model for all languages."""

from pathlib import Path

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.train.data.dataset import Dataset
from mmedge.train.methods.branches import BranchLayout
from mmedge.train.methods.gfun.probes import PROBE_CPU_SECONDS, fit_probes
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.gfun.views.terms import (
    SECONDS_PER_CHARACTER,
    TermView,
    build_term_branches,
)
from mmedge.train.methods.gfun.views.vocabulary import (
    fit_terms_recipe,
    get_max_term_count,
    hash_words,
)
from mmedge.train.methods.gfun.views.word_vectors import read_word_vectors

_SECONDS_PER_VECTOR = 6e-5  # To parse one line of 300 numbers, on one CPU core.


def build_aligned_branches(
    dataset: Dataset, settings: GFunSettings, directory: Path
) -> BranchLayout:
    paths = {language: Path(pin.source) for language, pin in settings.word_vectors.items()}
    recipe = fit_terms_recipe(dataset, directory / "aligned.terms.npz", vector_paths=paths)
    return build_term_branches(dataset, "aligned", recipe)


class AlignedView(TermView):
    def estimate_cost(self) -> float:
        text_seconds = self.count_characters() * SECONDS_PER_CHARACTER
        return text_seconds + self.recipe.size * _SECONDS_PER_VECTOR + PROBE_CPU_SECONDS

    def fit(self) -> None:
        folds, language_count = self.folds, len(self.recipe.languages)
        word_vectors = [self._load_vectors(language_id) for language_id in range(language_count)]
        embeddings, index = self._embed_texts(word_vectors)
        training_rows = folds.training_rows[index[folds.training_rows] >= 0]
        probes = fit_probes(embeddings, index, training_rows, self.context, self.name)
        weight, bias = probes.get_final_weights()
        self.table[:language_count] = bias
        for ids, vectors in word_vectors:
            self.table[ids] = vectors.astype(np.float32) @ weight

        has_text = index[folds.held_out_rows] >= 0
        rows = folds.held_out_rows[has_text]
        logits = np.full((len(has_text), self.width), np.nan, np.float32)
        logits[has_text] = probes.predict_out_of_fold(rows)
        scale, shift = folds.fit_calibration(logits[has_text], rows)
        self.table *= scale
        self.table[:language_count] += shift
        self.posteriors = folds.to_outputs(logits * scale + shift)

    def _load_vectors(self, language_id: int) -> tuple[Array, Array]:
        """The term ids of a language's words, and their vectors."""
        languages, hashes = self.recipe.languages, self.preprocessor.vocabulary.hashes
        path = Path(self.context.settings.word_vectors[languages[language_id]].source)
        max_word_count = get_max_term_count(len(languages), self.width)
        words, vectors = read_word_vectors(path, max_word_count)
        return len(languages) + np.searchsorted(hashes, hash_words(words, language_id)), vectors

    def _embed_texts(self, word_vectors: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        """TF-IDF-weighted sums of word vectors, and each table row's index among them, or -1."""
        index, blocks = np.full(self.row_batch.row_count, -1), list[Array]()
        for language_id, rows in self.group_by_language(self.folds.get_used_rows()):
            ids, vectors = word_vectors[language_id]
            terms = self.build_term_matrix(rows, language_id)[:, ids]
            index[rows] = sum(map(len, blocks)) + np.arange(len(rows))
            blocks.append((terms @ vectors.astype(np.float32)).astype(np.float16))
        return np.concatenate(blocks), index
