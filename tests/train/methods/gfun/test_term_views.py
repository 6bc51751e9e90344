import numpy as np
import pytest
from scipy import sparse
from sklearn.svm import LinearSVC

from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.train.methods.gfun.views.tfidf import fit_svm
from mmedge.train.methods.gfun.views.word_class import fit_word_class_embeddings


def test_word_class_embeddings_match_a_manual_calculation():
    terms = sparse.csr_array(np.array([[1, 1, 0, 0], [0, 3, 2, 0]], np.float32))
    task = ClassificationTask(column="y", classes=[*"abc"], weights=[1] * 3)
    weight, _ = fit_word_class_embeddings(terms, np.array([0, 1]), task)
    z_scores = (np.array([1, 0.25, 0]) - 5 / 12) / np.std([1, 0.25, 0])
    np.testing.assert_allclose(weight[:3], np.c_[z_scores, -z_scores, np.zeros(3)], atol=1e-6)
    assert not weight[3].any()


@pytest.mark.parametrize("observed_classes", [[1, 3], [0, 2, 4]])
def test_svm_predictions_match_scikit_learn_on_a_subset_of_the_classes(observed_classes):
    rng = np.random.default_rng(0)
    terms = sparse.csr_array(rng.random((60, 40), np.float32) * (rng.random((60, 40)) < 0.2))
    labels = rng.choice(observed_classes, 60)
    weight, bias = fit_svm(terms, labels, 5)
    expected = LinearSVC(dual=True, random_state=0).fit(terms, labels).predict(terms)
    np.testing.assert_array_equal((terms @ weight + bias).argmax(1), expected)
