import numpy as np
import pytest
from sklearn import metrics

from mmedge.runtime.errors import UsageError
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.runtime.tasks.target_transform import TargetTransform

TARGET_MAPS = {
    "standard": lambda z: z,
    "huge": lambda z: 1e15 + 1e6 * z,
    "tiny": lambda z: 1e-12 * z,
    "skewed": lambda z: 1000 * np.exp(3 * z),
    "skewed left": lambda z: -np.exp(2 * z),
    "rating": lambda z: np.clip(np.round(3.5 + z), 1, 5),
}


def sample_rows(target_map, row_count, seed):
    """The noise grows with the location, and the outputs wrongly expect a constant error."""
    rng = np.random.default_rng(seed)
    locations = rng.normal(size=row_count)
    noise = rng.normal(size=row_count) * 0.5 * np.exp(0.3 * locations)
    transform = TargetTransform.fit(target_map(np.random.default_rng(9).normal(size=1000)))
    centers = target_map(locations)
    jitter = rng.normal(0, 0.05, row_count)  # A model's outputs do not tie.
    outputs = np.c_[transform.apply(centers) + jitter, np.zeros(row_count)].astype(np.float32)
    return RegressionTask(column="y", transform=transform), outputs, target_map(locations + noise)


@pytest.mark.parametrize("name", ["standard", "huge", "tiny", "skewed", "skewed left"])
def test_the_transform_standardizes_and_survives_fp32(name):
    normal = np.random.default_rng(0).normal(size=2000)
    targets = TARGET_MAPS[name](normal)
    transform = TargetTransform.fit(targets)
    values = transform.apply(targets)
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=1e-6)
    assert abs(np.corrcoef(values, normal)[0, 1]) > 0.98
    errors = np.abs(transform.invert(values.astype(np.float32)) - targets)
    assert np.median(errors) < 1e-6 * targets.std()
    assert not np.isin(list(dict(transform).values()), targets).any()


@pytest.mark.parametrize("name", ["standard", "huge", "skewed"])
def test_metrics_match_scikit_learn_with_row_weights(name):
    task, outputs, targets = sample_rows(TARGET_MAPS[name], 300, 0)
    predictions, weights = task.predict_labels(outputs), np.random.default_rng(0).poisson(1, 300)
    actual = task.compute_metrics(outputs, targets)
    for metric, reference in {
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }.items():
        assert actual[metric] == pytest.approx(reference(targets, predictions))
        score = task.model_copy(update={"metric": metric}).compute_score(outputs, targets, weights)
        assert score == pytest.approx(reference(targets, predictions, sample_weight=weights))


@pytest.mark.parametrize("name", TARGET_MAPS)
def test_intervals_cover_90_percent_in_each_third_of_the_predictions(name):
    task, outputs, targets = sample_rows(TARGET_MAPS[name], 6000, 0)
    task = task.fit_decision_rule(outputs, targets, targets)
    _, outputs, targets = sample_rows(TARGET_MAPS[name], 30_000, 1)
    predictions, lower, upper = task.predict_intervals(outputs)
    assert ((lower <= predictions) & (predictions <= upper)).all()
    is_covered = (lower <= targets) & (targets <= upper)
    for rows in np.array_split(outputs[:, 0].argsort(), 3):
        assert 0.87 < is_covered[rows].mean() < 0.93
    assert task.compute_metrics(outputs, targets)["interval_coverage"] == is_covered.mean()
    assert (task.minimum, task.maximum) == {
        "rating": (1, 5),
        "skewed": (0, None),
        "huge": (0, None),
        "skewed left": (None, 0),
    }.get(name, (None, None))


def test_coverage_holds_in_each_third_when_smooth_predictions_meet_discrete_targets():
    def sample_ratings(seed):
        rng = np.random.default_rng(seed)
        means = rng.normal(4.3, 0.8, 10_000)
        ratings = np.round(means + rng.normal(size=10_000) * 0.25 * np.maximum(6 - means, 0.5))
        return np.c_[means, np.zeros(10_000)], np.clip(ratings, 1, 5)

    outputs, targets = sample_ratings(0)
    task = RegressionTask(column="y", transform=TargetTransform(width=1e4, std=1e-4))
    task = task.fit_decision_rule(outputs, targets, targets)
    outputs, targets = sample_ratings(1)
    _, lower, upper = task.predict_intervals(outputs)
    is_covered = (lower <= targets) & (targets <= upper)
    low, middle, high = (x.mean() for x in np.array_split(is_covered[outputs[:, 0].argsort()], 3))
    assert (low, middle) == pytest.approx((0.9, 0.9), abs=0.02)
    assert high > 0.9  # Even the interval from 5 to 5 covers more of these rows.


def test_a_wider_interval_has_a_lower_confidence():
    task, _, _ = sample_rows(TARGET_MAPS["skewed"], 1, 0)
    outputs = np.array([[0, -3], [0, -2], [1, -2]], np.float32)
    _, lower, upper = task.predict_intervals(outputs)
    assert (np.diff(upper - lower) > 0).all()
    assert (np.diff(task.compute_confidence(outputs)) < 0).all()


def test_targets_are_parsed_as_a_number_column():
    task, cells = RegressionTask(column="y"), ["$1,200", "$5.50", "N/A", "call us", "inf"]
    np.testing.assert_array_equal(task.parse_labels(cells), [1200, 5.5, *[np.nan] * 3])
    assert sorted(task.find_label_errors(cells)) == [3, 4]


def test_a_decision_threshold_is_a_usage_error():
    with pytest.raises(UsageError, match="this is regression"):
        RegressionTask(column="y").override_threshold(0.5)


def test_a_given_decimal_mark_applies_to_ambiguous_targets():
    task = RegressionTask(column="y")
    cells = task.apply_decimal_mark(["1.250", "", "call us"], "comma")
    np.testing.assert_equal(task.parse_labels(cells), [1250, np.nan, np.nan])
    assert list(task.find_label_errors(cells)) == [2]
