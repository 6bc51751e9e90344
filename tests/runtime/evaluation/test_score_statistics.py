from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sk

from mmedge.runtime.evaluation import score_interval
from mmedge.runtime.evaluation.constant_baseline import compute_constant_scores
from mmedge.runtime.evaluation.score_interval import compute_score_interval
from tests.support.synthetic_reports import (
    generate_classification_rows,
    generate_multilabel_rows,
    generate_regression_rows,
)


def compute_interval(rows):
    score = rows.task.compute_score(rows.outputs, rows.targets)
    return compute_score_interval(rows.task, rows.outputs, rows.targets, score)


def test_the_interval_of_an_accuracy_is_wilsons():
    rows = generate_classification_rows(list("abc"), 50)
    correct_count = int((rows.outputs.argmax(axis=1) == rows.targets).sum())
    expected = binomtest(correct_count, 50).proportion_ci(method="wilson")
    assert compute_interval(rows) == pytest.approx(tuple(expected))


def test_a_perfect_score_on_few_rows_is_uncertain():
    rows = generate_classification_rows(list("ab"), 30, metric="auroc")
    low, high = compute_interval(replace(rows, targets=rows.outputs.argmax(axis=1)))
    assert low < 0.9 and high == pytest.approx(1)


@pytest.mark.parametrize(
    "generate_rows",
    [
        lambda count: generate_classification_rows(list("ab"), count, metric="f1"),
        lambda count: generate_classification_rows(list("abc"), count, metric="log_loss"),
        lambda count: generate_multilabel_rows(list("abc"), count),
        lambda count: generate_regression_rows(count),
    ],
)
def test_an_interval_has_the_width_of_the_scores_sampling_distribution(generate_rows, monkeypatch):
    population = generate_rows(100_000)
    scores = [
        population.task.compute_score(outputs, targets)
        for outputs, targets in zip(
            np.split(population.outputs, 100), np.split(population.targets, 100), strict=True
        )
    ]
    rows = replace(population, outputs=population.outputs[:1000], targets=population.targets[:1000])
    for max_row_count in (1000, 250):
        max_values = max_row_count * rows.task.output_width
        monkeypatch.setattr(score_interval, "_MAX_OUTPUT_VALUES", max_values)
        low, high = compute_interval(rows)
        assert low < scores[0] < high
        assert high - low == pytest.approx(2 * 1.96 * np.std(scores), rel=0.3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_a_constant_class_scores_as_in_scikit_learn(class_count):
    rows = generate_classification_rows(list("abc")[:class_count], 200)
    targets, average = rows.targets, "binary" if class_count == 2 else "macro"
    guesses = [np.full(200, index) for index in range(class_count)]
    prior = np.tile(np.bincount(targets) / 200, (200, 1))
    ranking = targets, prior[:, 1] if class_count == 2 else prior
    assert compute_constant_scores(rows.task, targets) == pytest.approx(
        {
            "accuracy": max(sk.accuracy_score(targets, x) for x in guesses),
            "balanced_accuracy": max(sk.balanced_accuracy_score(targets, x) for x in guesses),
            "f1": max(sk.f1_score(targets, x, average=average) for x in guesses),
            "auroc": sk.roc_auc_score(*ranking, multi_class="ovr"),
            "average_precision": sk.average_precision_score(*ranking),
            "log_loss": sk.log_loss(targets, prior),
        }
    )


def test_a_constant_set_of_labels_or_number_scores_as_in_scikit_learn():
    rows = generate_multilabel_rows(list("abc"), 200)
    targets = rows.targets * (np.arange(200)[:, None] % [1, 1, 4] == 0)  # The last label is rare.
    guesses = [np.tile(labels, (200, 1)) for labels in product([0, 1], repeat=3)]
    assert compute_constant_scores(rows.task, targets) == pytest.approx(
        {
            "f1_macro": max(sk.f1_score(targets, x, average="macro") for x in guesses),
            "f1_micro": max(sk.f1_score(targets, x, average="micro") for x in guesses),
            "average_precision": sk.average_precision_score(targets, guesses[0]),
        }
    )
    rows = generate_regression_rows(200)
    mean, median = (np.full(200, average(rows.targets)) for average in (np.mean, np.median))
    assert compute_constant_scores(rows.task, rows.targets) == pytest.approx(
        {
            "r2": sk.r2_score(rows.targets, mean),
            "rmse": sk.root_mean_squared_error(rows.targets, mean),
            "mae": sk.mean_absolute_error(rows.targets, median),
        }
    )
