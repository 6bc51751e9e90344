import numpy as np
import pytest
from sklearn import metrics

from mmedge.runtime.tasks.multilabel import MultilabelTask


def create_task(classes="abc", **fields):
    thresholds = [0.5] * len(classes)
    return MultilabelTask(column="y", classes=list(classes), thresholds=thresholds, **fields)


def sample_calibrated_rows(row_count, logit_means, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(logit_means, 1.5, (row_count, len(logit_means)))
    probabilities = (1 / (1 + np.exp(-logits))).astype(np.float32)
    return probabilities, (rng.random(probabilities.shape) < probabilities).astype(np.int8)


@pytest.mark.parametrize(
    "cell",
    [
        "a|é",
        " É | a |",
        ["é", "a", "a"],
        ("a", "é"),
        np.array(["a", "é"]),
        "['a' 'é']",
        '["a", "\\u00e9"]',
    ],
)
def test_every_spelling_of_a_list_has_the_same_targets(cell):
    assert create_task("abé").parse_labels([cell]).tolist() == [[1, 0, 1]]


def test_an_empty_list_has_no_labels_and_a_null_list_is_unlabeled():
    task = create_task()
    for cells, expected in (
        ([["a"], [], None], [True, True, False]),
        (["['a']", "[]", ""], [True, True, False]),
        (["a", "", None, "N/A"], [True, True, True, False]),
    ):
        targets = task.parse_labels(cells)
        assert task.get_labeled_mask(targets).tolist() == expected
        assert targets[:2].tolist() == [[1, 0, 0], [0, 0, 0]]


def test_metrics_match_scikit_learn_with_row_weights():
    probabilities, targets = sample_calibrated_rows(400, [0, -1, -3], 0)
    predictions, weights = probabilities >= 0.5, np.random.default_rng(0).poisson(1, 400)
    for average in ("macro", "micro"):
        task = create_task(metric=f"f1_{average}")
        actual = task.compute_metrics(probabilities, targets)
        expected = metrics.f1_score(targets, predictions, average=average)
        assert actual["score"] == actual[task.metric] == pytest.approx(expected)
        expected = metrics.f1_score(targets, predictions, average=average, sample_weight=weights)
        assert task.compute_score(probabilities, targets, weights) == pytest.approx(expected)
    expected = metrics.average_precision_score(targets, probabilities)
    assert actual["average_precision"] == pytest.approx(expected)
    by_label = [
        [scores[key] for scores in actual["labels"].values()]
        for key in ("precision", "recall", "f1", "rows")
    ]
    np.testing.assert_allclose(
        by_label, metrics.precision_recall_fscore_support(targets, predictions, average=None)
    )


def test_a_label_that_the_model_lacks_counts_as_missed():
    task = create_task("ab")
    targets = task.parse_labels(["a|new", "b"], keeps_unknown=True)
    actual = task.compute_metrics(np.eye(2, dtype=np.float32), targets)
    assert actual["unknown_class_rows"] == 1
    assert (actual["f1_macro"], actual["f1_micro"]) == pytest.approx((2 / 3, 4 / 5))


@pytest.mark.parametrize("metric", ["f1_macro", "f1_micro"])
def test_fitted_thresholds_are_as_good_as_the_best_common_one(metric):
    logit_means = [1, -2, -4, -5]
    probabilities, targets = sample_calibrated_rows(5000, logit_means, 0)
    task = create_task("abcd", metric=metric).fit_decision_rule(probabilities, targets, targets)
    test_rows = sample_calibrated_rows(20_000, logit_means, 1)
    common_scores = [
        task.override_threshold(threshold).compute_score(*test_rows)
        for threshold in np.arange(0.05, 0.6, 0.05)
    ]
    assert task.compute_score(*test_rows) > max(common_scores) - 0.002


def test_a_rare_labels_threshold_is_shrunk_and_a_handful_of_rows_gets_no_boost():
    probabilities, targets = sample_calibrated_rows(3000, [-2] * 5, 0)
    targets[:, 3:], probabilities[:, 3:] = 0, 0.001
    targets[:2, 3:], probabilities[:2, 3:] = 1, 0.005  # Alone, these rows would ask for 0.003.
    training_targets = np.tile(np.array([1, 1, 1, 1, 0], np.int8), (20, 1))
    task = create_task("abcde").fit_decision_rule(probabilities, targets, training_targets)
    assert task.thresholds[3] == pytest.approx(np.mean(task.thresholds[:3]), abs=0.06)
    assert task.thresholds[3] < task.thresholds[4] == 0.5


def test_confidence_is_that_of_the_label_closest_to_its_threshold():
    outputs = np.array([[0.99, 0.01, 0.2], [0.99, 0.01, 0.01], [1, 0, 0]], np.float32)
    confidences = create_task().override_threshold(0.2).compute_confidence(outputs)
    assert confidences[0] == pytest.approx(0, abs=1e-6) and 0.9 < confidences[1] < confidences[2]
