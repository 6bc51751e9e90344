import numpy as np
import pytest
from sklearn import metrics

from mmedge.export.budget.cascade.class_recalls import create_class_veto
from mmedge.export.budget.cascade.plans import select_cascade
from mmedge.export.budget.drop_estimation import DropEstimator
from mmedge.runtime.tasks.names import TASK_BY_METRIC
from tests.support.simulated_models import build_pass, create_classifier, simulate_models

BALANCED = create_classifier(2, "balanced_accuracy")


def create_balanced_estimator(labels, groups):
    return DropEstimator(BALANCED, np.eye(2)[labels], labels, groups)


def simulate_searches(metric):
    """Search on three samples of a population. Return the plans' true drops, and their costs."""
    task, targets, baseline, students = simulate_models(metric, row_count=30_000)
    runs, costs = [*students, baseline], [0.03, 0.08, 0.16, 0.7]
    baseline_score, drops, plan_costs = task.compute_score(baseline, targets), [], []
    for seed in range(3):
        rows = np.random.default_rng(seed).choice(len(targets), 2000, replace=False)
        runs_by_pass = {
            build_pass(task, {str(cost): cost}, outputs[rows], baseline[rows]): outputs
            for cost, outputs in zip(costs, runs, strict=True)
        }
        estimator = DropEstimator(task, baseline[rows], targets[rows], np.arange(len(rows)))
        plan = select_cascade([*runs_by_pass], [estimator], lambda _: False, 1, 0.9).best
        *earlier_runs, outputs = (runs_by_pass[pass_] for pass_ in plan.passes)
        for run, threshold in reversed([*zip(earlier_runs, plan.thresholds, strict=True)]):
            outputs = np.where(task.compute_confidence(run)[:, None] < threshold, outputs, run)
        drops.append(task.compute_drop(baseline_score, task.compute_score(outputs, targets)))
        plan_costs.append(plan.cost)
    assert task.compute_drop(baseline_score, task.compute_score(students[0], targets)) > 2
    return drops, plan_costs


def test_selected_plans_hold_their_budget_in_every_metric_and_are_still_fast():
    drops, costs = np.transpose([*map(simulate_searches, TASK_BY_METRIC)], (1, 0, 2))
    assert (drops.mean(axis=1) <= 1).all() and drops.max() <= 1.5
    assert (drops > 1).mean() <= 0.1  # The bound is at 95%.
    assert (costs.mean(axis=1) < 0.5).all()  # The exact plan costs 1, and its unpruned pass 0.7.


def test_the_bound_covers_the_drop_although_the_checkpoint_is_underconfident():
    task, targets, baseline, (_, outputs, _) = simulate_models("accuracy", row_count=60_000)
    true_drop = 100 * np.subtract(*((p.argmax(1) == targets).mean() for p in (baseline, outputs)))
    assert task.compute_expected_drop(outputs, baseline) < 0.85 * true_drop
    estimates = [
        DropEstimator(task, baseline[rows], targets[rows], rows).estimate_drop(outputs[rows])
        for rows in np.arange(len(targets)).reshape(60, -1)
    ]
    assert np.mean([estimate.upper_bound >= true_drop for estimate in estimates]) >= 0.9


@pytest.mark.parametrize(
    ("metric", "compute_expected"),
    [
        ("auroc", lambda y, p: metrics.roc_auc_score(y, p[:, 1])),
        ("log_loss", metrics.log_loss),
        ("r2", lambda y, p: metrics.r2_score(y, p[:, 0])),
    ],
)
def test_the_measured_drop_and_its_error_match_repeated_samples(metric, compute_expected):
    task, targets, baseline, (_, outputs, _) = simulate_models(metric, row_count=30_000)
    samples = np.arange(len(targets)).reshape(100, -1)
    drops, errors = np.transpose(
        [
            DropEstimator(task, baseline[rows], targets[rows], rows).measure_drop(outputs[rows])
            for rows in samples
        ]
    )
    before, after = (
        compute_expected(targets[samples[0]], p[samples[0]]) for p in (baseline, outputs)
    )
    expected = after / before - 1 if metric == "log_loss" else before - after
    assert drops[0] == pytest.approx(100 * expected, abs=0.02)
    assert 0.75 < errors.mean() / drops.std() < 1.3


def test_the_duplicates_in_a_group_add_no_certainty():
    labels, groups = np.arange(300) % 2, np.arange(300)
    outputs = np.eye(2)[np.where(groups < 9, 1 - labels, labels)]
    expected = create_balanced_estimator(labels, groups).estimate_drop(outputs)
    estimator = create_balanced_estimator(np.tile(labels, 13), np.tile(groups, 13))
    assert estimator.estimate_drop(np.tile(outputs, (13, 1))) == pytest.approx(expected)
    assert expected.drop == pytest.approx(3, abs=0.1)


def test_identical_predictions_have_a_nonzero_standard_error():
    labels = np.arange(200) % 2
    estimator = create_balanced_estimator(labels, np.arange(200))
    assert estimator.measure_drop(np.eye(2)[labels]) == pytest.approx((0, 0.5))
    assert 0 < estimator.estimate_drop(np.eye(2)[labels]).upper_bound < 0.5


def test_a_lucky_sample_of_a_rare_class_does_not_hide_a_drop():
    """The plan changes 20 rows that are positive with a probability of 0.1, and here none is."""
    task = BALANCED.model_copy(update={"weights": [1, 50]})
    positives = np.repeat([0.1, 0.9, 0.001], [20, 40, 1940])
    baseline = np.stack([1 - positives, positives], axis=1)
    outputs = np.where(positives[:, None] == 0.1, [1, 0], baseline)
    estimator = DropEstimator(task, baseline, (positives > 0.5).astype(int), np.arange(2000))
    assert estimator.measure_drop(outputs).upper_bound < 0
    assert estimator.estimate_drop(outputs).upper_bound > 1


def test_labels_overrule_a_checkpoint_that_expects_no_drop():
    labels = np.arange(2000) % 2
    baseline = 0.5 + (np.eye(2)[labels] - 0.5) / 1000
    outputs = np.where(np.arange(2000)[:, None] < 60, 1 - baseline, baseline)
    estimator = DropEstimator(BALANCED, baseline, labels, np.arange(2000))
    assert estimator.estimate_drop(outputs).drop == pytest.approx(3, abs=0.5)


@pytest.mark.parametrize(("flipped_count", "is_significant"), [(1, False), (3, False), (8, True)])
def test_class_drop_is_significant_only_with_enough_independent_rows(flipped_count, is_significant):
    labels = np.array([1] * 20 + [0] * 980)
    baseline, outputs = np.eye(2)[labels], np.eye(2)[(np.arange(1000) >= flipped_count) * labels]
    assert (
        create_class_veto(BALANCED, baseline, labels, np.arange(1000), 1)(outputs) == is_significant
    )
    groups = np.where(labels, -1, np.arange(1000))  # All rows of class 1 are one group.
    assert not create_class_veto(BALANCED, baseline, labels, groups, 1)(outputs)
