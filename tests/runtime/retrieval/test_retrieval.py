import faiss
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from mmedge.runtime.evaluation.linear_probes import compute_probe_metrics, fit_logistic_regression
from mmedge.runtime.evaluation.retrieval_metrics import compute_recalls, compute_retrieval_ranks
from mmedge.runtime.retrieval.nearest_neighbors import find_nearest_neighbors


@pytest.mark.parametrize("seed", range(8))
def test_nearest_neighbors_match_a_full_sort_with_ties_nans_and_any_blocks(seed):
    rng = np.random.default_rng(seed)
    row_count, k = int(rng.choice([3, 700, 9000])), int(rng.choice([1, 10, 400]))
    queries, gallery = (rng.integers(-3, 4, (n, 6)).astype(np.float32) for n in (300, row_count))
    gallery[rng.random(row_count) < 0.1] = queries[5] = np.nan
    scores, indices = find_nearest_neighbors(
        queries, np.array_split(gallery, rng.integers(1, 5)), k
    )
    all_scores = np.nan_to_num(np.c_[queries @ gallery.T, np.full((300, k), np.nan)], nan=-np.inf)
    order = np.argsort(-all_scores, axis=1, kind="stable")[:, :k]
    np.testing.assert_array_equal(scores, np.take_along_axis(all_scores, order, 1))
    np.testing.assert_array_equal(indices, np.where(np.isinf(scores), -1, order))


def test_nearest_neighbors_match_faiss():
    queries, gallery = np.split(np.random.default_rng(0).standard_normal((20_050, 32), "f4"), [50])
    index = faiss.IndexFlatIP(32)
    index.add(gallery)
    np.testing.assert_array_equal(
        find_nearest_neighbors(queries, [gallery], 5)[1], index.search(queries, 5)[1]
    )


def test_identical_targets_count_once_and_a_tie_is_a_miss():
    nan = [np.nan] * 2
    targets = np.array([[1, 0], [1, 0], [0, 1], [0, 1], nan, [0, 1]])
    queries = np.array([[1, 0], [0, 1], [1, 1], nan, [1, 0], [0, 1]])
    ranks = compute_retrieval_ranks(queries, targets, np.array([7, 7, 8, 8, 9, 8]))
    assert ranks.tolist() == [0, 1, 1, -1, -1, 0]
    assert compute_recalls(ranks) == {"r1": 0.5, "r5": 1, "r10": 1, "rows": 4}


def make_clusters(row_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=row_count)
    vectors = np.eye(12)[labels] + rng.normal(size=(row_count, 12)) / 2
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32), labels


def test_logistic_regression_matches_scikit_learn():
    vectors, labels = make_clusters(400)
    weights = fit_logistic_regression(vectors, labels, 4)
    exp_logits = np.exp(vectors @ weights[:-1] + weights[-1])
    expected = LogisticRegression(alpha=0.01, tol=1e-8).fit(vectors, labels).predict_proba(vectors)
    np.testing.assert_allclose(exp_logits / exp_logits.sum(1, keepdims=True), expected, atol=5e-3)


@pytest.mark.parametrize("pool", [None, np.arange(1200) < 800])
def test_probes_improve_with_more_shots_and_score_only_held_out_rows(pool):
    vectors, labels = make_clusters(1200)
    metrics = compute_probe_metrics(vectors, labels, pool, np.arange(1200))
    few_shot = metrics["few_shot"]
    assert few_shot["1"]["mean"] < few_shot["20"]["mean"] < metrics["linear"]["mean"]
    assert few_shot["1"]["std"] > 0
    noise = np.random.default_rng(1).standard_normal((1200, 400), "f4") / 20
    assert compute_probe_metrics(noise, labels, pool, np.arange(1200))["linear"]["mean"] < 0.32


def test_duplicate_rows_do_not_leak_from_probe_training_into_scoring():
    rng, keys = np.random.default_rng(0), np.arange(1000) % 200
    noise, labels = rng.standard_normal((200, 128), "f4") / 11, rng.integers(4, size=200)
    assert compute_probe_metrics(noise[keys], labels[keys], None, keys)["linear"]["mean"] < 0.36
