"""The word-class view: per language, word-class embeddings under one shared linear model."""

from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.special import expit

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.train.data.dataset import Dataset
from mmedge.train.methods.branches import BranchLayout
from mmedge.train.methods.gfun.probes import PROBE_CPU_SECONDS, fit_probes
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.gfun.views.terms import (
    SECONDS_PER_CHARACTER,
    TermMatrix,
    TermView,
    build_term_branches,
)
from mmedge.train.methods.gfun.views.vocabulary import fit_terms_recipe


def build_word_class_branches(
    dataset: Dataset, settings: GFunSettings, directory: Path
) -> BranchLayout:
    recipe = fit_terms_recipe(dataset, directory / "word_class.terms.npz")
    return build_term_branches(dataset, "word-class", recipe)


class WordClassView(TermView):
    def estimate_cost(self) -> float:
        return self.count_characters() * SECONDS_PER_CHARACTER + PROBE_CPU_SECONDS

    def fit(self) -> None:
        folds, index = self.folds, self.folds.get_held_out_index()
        outputs, term_ids = self.fit_per_language(fit_word_class_embeddings)
        has_text = ~np.isnan(outputs[:, 0])
        rows = folds.held_out_rows[has_text]
        # The embeddings are computed from labels, so the probe is fitted on out-of-fold ones.
        training_rows = folds.held_out_rows[has_text & ~folds.is_validation]
        if len(training_rows):
            probes = fit_probes(outputs, index, training_rows, self.context, self.name)
            weight, bias = probes.get_final_weights()
            self.table[:] = self.table @ weight
            self.table[: len(self.recipe.languages)] = bias
            outputs[has_text] = probes.predict_out_of_fold(rows)
        self.posteriors = self.calibrate_per_language(outputs, term_ids)


def fit_word_class_embeddings(
    terms: TermMatrix, targets: Array, task: PredictionTask
) -> tuple[Array, Array]:
    """XᵀY, with each word's row normalized to sum to 1, and then each class's column z-scored."""
    weight = (terms.T @ _to_memberships(targets, task)).toarray()
    is_observed = weight.any(axis=1)
    if is_observed.any():
        fractions = weight[is_observed] / weight[is_observed].sum(axis=1, keepdims=True)
        std = np.maximum(fractions.std(axis=0), 1e-6)
        weight[is_observed] = (fractions - fractions.mean(axis=0)) / std
    return weight, np.zeros(task.output_width, np.float32)


def _to_memberships(targets: Array, task: PredictionTask) -> TermMatrix:
    """Y, as [rows, width]. A number belongs in part to a low class and to a high one."""
    if isinstance(task, RegressionTask):
        targets = expit(np.outer(task.transform.apply(targets), [-1, 1]))
    if targets.ndim == 2:
        return sparse.csr_array(targets, dtype=np.float32)
    return sparse.eye_array(task.output_width, dtype=np.float32, format="csr")[targets]
