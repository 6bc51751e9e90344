import tracemalloc

import numpy as np
import pytest
from sklearn import metrics

from mmedge.runtime.errors import UsageError
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.classification_metrics import (
    compute_label_ranks,
    compute_language_metrics,
)
from mmedge.runtime.tasks.names import METRICS_BY_TASK

METRICS = METRICS_BY_TASK["classification"]


def create_task(classes, **fields):
    fields = {"weights": [1] * len(classes)} | fields
    return ClassificationTask(column="y", classes=list(classes), **fields)


def sample_calibrated_rows(row_count, frequencies, seed=0):
    """Probabilities, and labels that are drawn from them."""
    rng = np.random.default_rng(seed)
    odds = frequencies * np.exp(1.5 * rng.normal(size=(row_count, len(frequencies))))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    return probabilities, (probabilities.cumsum(axis=1) < rng.random((row_count, 1))).sum(axis=1)


def compute_reference_metrics(labels, probabilities, weights):
    predictions, one_hot = probabilities.argmax(1), np.eye(probabilities.shape[1])[labels]
    is_binary, options = probabilities.shape[1] == 2, {"sample_weight": weights}
    ranked = (labels, probabilities[:, 1]) if is_binary else (one_hot, probabilities)
    average = "binary" if is_binary else "macro"
    return {
        "accuracy": metrics.accuracy_score(labels, predictions, **options),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predictions, **options),
        "f1": metrics.f1_score(labels, predictions, average=average, **options),
        "auroc": metrics.roc_auc_score(*ranked, **options),
        "average_precision": metrics.average_precision_score(*ranked, **options),
        "log_loss": metrics.log_loss(labels, probabilities, **options),
    }


@pytest.mark.parametrize("classes", ["ab", "abcdefg"])
def test_metrics_match_scikit_learn_with_ties_and_row_weights(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(len(classes), size=500)
    probabilities = rng.dirichlet(np.ones(len(classes)), 50)[np.arange(500) % 50]
    weights = np.stack([np.ones(500), rng.poisson(1, 500)])
    expected = [compute_reference_metrics(labels, probabilities, row) for row in weights]
    for metric in METRICS:
        task = create_task(classes, metric=metric)
        actual = task.compute_metrics(probabilities, labels)
        assert {name: actual[name] for name in METRICS} == pytest.approx(expected[0])
        assert (actual["metric"], actual["score"]) == (metric, actual[metric])
        scores = task.create_scorer(probabilities, labels)(weights)
        assert scores == pytest.approx([reference[metric] for reference in expected])
    predictions = probabilities.argmax(1)
    assert actual["confusion"] == metrics.confusion_matrix(labels, predictions).tolist()
    f1 = [scores["f1"] for scores in actual["classes"].values()]
    assert f1 == pytest.approx(metrics.f1_score(labels, predictions, average=None))
    if len(classes) > 5:
        assert actual["top5"] == metrics.top_k_accuracy_score(labels, probabilities, k=5)


def test_classes_that_the_model_lacks_count_as_wrong():
    task, cells = create_task("abc"), [*"aabbcxxy", "", "N/A"]
    predicted = [*"abbbcabc"]
    probabilities = np.eye(3)[task.parse_labels(predicted)] * 0.7 + 0.1
    targets = task.parse_labels(cells, keeps_unknown=True)
    assert task.get_labeled_mask(targets).tolist() == [True] * 8 + [False] * 2
    actual = task.compute_metrics(probabilities, targets[:8])
    assert (actual["rows"], actual["unknown_class_rows"]) == (8, 3)
    assert (actual["accuracy"], actual["top5"]) == (4 / 8, 5 / 8)
    expected = metrics.balanced_accuracy_score(cells[:8], predicted)
    assert actual["balanced_accuracy"] == pytest.approx(expected)
    assert actual["f1"] == pytest.approx(metrics.f1_score(cells[:8], predicted, average="macro"))


def test_a_boolean_label_is_read_in_any_spelling():
    assert create_task(["no", "yes"]).parse_labels([1, "0", "TRUE", "n"]).tolist() == [1, 0, 1, 0]
    assert create_task("012").parse_labels(["yes"]) < 0


def test_metrics_of_many_classes_need_a_fraction_of_the_probabilities_memory(monkeypatch):
    monkeypatch.setattr("mmedge.runtime.tasks.classification_metrics._CHUNK_SIZE", 1 << 14)
    rng = np.random.default_rng(0)
    probabilities, labels = rng.random((20_000, 100), np.float32), rng.integers(100, size=20_000)
    tracemalloc.start()
    create_task(list(map(str, range(100)))).compute_metrics(probabilities, labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.25 * probabilities.nbytes


@pytest.mark.parametrize("frequencies", [[0.97, 0.03], [0.85, 0.1, 0.03, 0.02]])
def test_each_metric_scores_best_under_its_own_decision_rule(frequencies):
    validation, test = (sample_calibrated_rows(20_000, frequencies, seed) for seed in (0, 1))
    names, classes = ("accuracy", "balanced_accuracy", "f1"), "abcd"[: len(frequencies)]
    tasks = {
        name: create_task(classes, metric=name).fit_decision_rule(*validation, validation[1])
        for name in names
    }
    np.testing.assert_array_equal(tasks["accuracy"].predict_labels(test[0]), test[0].argmax(1))
    scores = {name: task.compute_metrics(*test) for name, task in tasks.items()}
    for name in names:
        assert max(names, key=lambda rule: scores[rule][name]) == name


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("counts", [[400, 100, 3], [500, 3]])
def test_a_class_with_a_handful_of_rows_gets_no_boost(metric, counts):
    training_labels = np.repeat(np.arange(len(counts)), counts)
    probabilities, labels = sample_calibrated_rows(2000, np.array(counts))
    task = create_task("abc"[: len(counts)], metric=metric)
    predictions = task.fit_decision_rule(probabilities, labels, training_labels).predict_labels(
        probabilities
    )
    assert (probabilities[predictions == len(counts) - 1].argmax(1) == len(counts) - 1).all()


@pytest.mark.parametrize("positive_class", [0, 1])
def test_a_decision_threshold_applies_to_the_rarer_of_two_classes(positive_class):
    probabilities, _ = sample_calibrated_rows(500, [0.5, 0.5])
    task = create_task("ab", positive_class=positive_class).override_threshold(0.2)
    is_positive = task.predict_labels(probabilities) == positive_class
    np.testing.assert_array_equal(is_positive, probabilities[:, positive_class] > 0.2)
    assert task.describe_decision_rule() == (
        f"{'ab'[positive_class]!r} if its probability exceeds 0.2"
    )
    with pytest.raises(UsageError, match="classification into 3 classes"):
        create_task("abc").override_threshold(0.2)
    with pytest.raises(UsageError, match="Expected 0 to 1"):
        task.override_threshold(float("nan"))


def test_a_format_1_label_keeps_its_stored_rule():
    task = create_task("ab", weights=[10, 1.1], balanced=True)
    assert (task.metric, task.positive_class) == ("balanced_accuracy", 0)
    assert task.predict_labels(np.array([[0.2, 0.8], [0.05, 0.95]])).tolist() == [0, 1]
    assert create_task("ab", balanced=False).metric == "accuracy"


def test_calibration_error_is_the_gap_between_confidence_and_accuracy():
    actual = create_task("ab").compute_metrics(np.array([[0.9, 0.1]] * 4), np.array([0, 0, 0, 1]))
    assert actual["calibration_error"] == pytest.approx(0.15)


def test_micro_averages_rows_macro_averages_languages_and_a_tie_is_a_miss():
    ranks = compute_label_ranks(np.array([0, 0, 1, 6, 0]), np.ones((5, 7)) / 7)
    actual = compute_language_metrics(ranks, np.array(["cs", "cs", "cs", "et", ""]))
    assert actual.pop("languages")["et"] == {"rows": 1, "accuracy": 0, "top5": 0}
    assert actual == pytest.approx(
        {"micro": 0.6, "macro": 1 / 3, "micro_top5": 0.8, "macro_top5": 0.5}
    )
