"""The tfidf view: per language, a linear SVM or ridge regression on words and character n-grams."""

import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.svm import LinearSVC

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.train.data.dataset import Dataset
from mmedge.train.methods.branches import BranchLayout
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.gfun.views.terms import TermMatrix, TermView, build_term_branches
from mmedge.train.methods.gfun.views.vocabulary import fit_terms_recipe
from mmedge.train.trainer.state_file import read_state_file, write_state_file

_NGRAM_SIZE = 4
_MULTILABEL_C = 0.2  # Labels that may co-occur are noisier than exclusive classes.
_LOGIT_SCALE = 3.0  # Logits per unit of the SVM's decision function, before calibration.
# Per character, on one CPU core: computing its n-grams, and fitting one class's SVM in each fold.
_NGRAM_SECONDS, _SVM_SECONDS = 5e-7, 3e-7


def build_tfidf_branches(dataset: Dataset, settings: GFunSettings, directory: Path) -> BranchLayout:
    recipe = fit_terms_recipe(dataset, directory / "tfidf.terms.npz", _NGRAM_SIZE)
    return build_term_branches(dataset, "tfidf", recipe)


class TfidfView(TermView):
    def estimate_cost(self) -> float:
        return self.count_characters() * (_NGRAM_SECONDS + self.width * _SVM_SECONDS)

    def fit(self) -> None:
        # The SVMs bypass the training loop, so their resume state is saved here.
        path = self.context.run.resume_directory / "tfidf.safetensors"
        if not path.exists():
            posteriors = self.calibrate_per_language(*self.fit_per_language(fit_linear_model))
            arrays = {"table": self.table, "posteriors": posteriors}
            write_state_file(path, {name: torch.from_numpy(arrays[name]) for name in arrays}, "")
        tensors, _ = read_state_file(path)
        self.table[:], self.posteriors = tensors["table"].numpy(), tensors["posteriors"].numpy()


def fit_linear_model(
    terms: TermMatrix, targets: Array, task: PredictionTask
) -> tuple[Array, Array]:
    if isinstance(task, RegressionTask):
        return _fit_ridge(terms, task.transform.apply(targets))
    if targets.ndim == 1:
        return fit_svm(terms, targets, task.output_width)
    weight = np.column_stack(
        [fit_svm(terms, column, 2, _MULTILABEL_C)[0][:, 1] for column in targets.T]
    )
    # Relative logits: calibration adds each label's prior, which an SVM's bias already holds.
    mean_terms = terms.sum(axis=0) / max(terms.shape[0], 1)
    return weight, -(mean_terms @ weight)


def _fit_ridge(terms: TermMatrix, values: Array) -> tuple[Array, Array]:
    """Only the location. Calibration makes the expected error a constant."""
    weight, bias = np.zeros((terms.shape[1], 2), np.float32), np.zeros(2, np.float32)
    if terms.nnz:
        ridge = Ridge().fit(terms, values)
        weight[:, 0], bias[0] = ridge.coef_, ridge.intercept_
    return weight, bias


def fit_svm(
    terms: TermMatrix, labels: Array, class_count: int, c: float = 1.0
) -> tuple[Array, Array]:
    """One-vs-rest. A class that is not in `labels` gets the negative margin as its score."""
    weight = np.zeros((terms.shape[1], class_count), np.float32)
    bias = np.full(class_count, -1.0, np.float32)
    if terms.nnz and np.ptp(labels):
        # scikit-learn warns about few rows per class, and about negligible non-convergence.
        with warnings.catch_warnings(action="ignore"):
            svm = LinearSVC(C=c, dual=True, random_state=0).fit(terms, labels)
        signs = np.array([-1, 1]) if len(svm.classes_) == 2 else 1
        weight[:, svm.classes_] = svm.coef_.T * signs
        bias[svm.classes_] = svm.intercept_ * signs
    return _LOGIT_SCALE * weight, _LOGIT_SCALE * bias
