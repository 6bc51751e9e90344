import numpy as np
import pytest

import mmedge
from mmedge.export.budget.retrieval.recall_drop import RecallDropEstimator
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation import linear_probes
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions
from tests.support.budget_search import use_short_distillation, use_synthetic_costs


def evaluate_recall_at_1(model_directory, table):
    metrics = evaluate_model(mmedge.load(model_directory, device="cpu"), table, ReadOptions())
    return {direction: recalls["r1"] for direction, recalls in metrics["retrieval"].items()}


def test_each_direction_has_equal_weight_over_the_rows_that_have_it():
    before = {"a->b": np.zeros(100, int), "b->a": np.repeat([0, -1], 50), "a->c": np.full(100, -1)}
    after = before | {"b->a": np.repeat([3, 0, -1], [5, 45, 50])}
    estimator = RecallDropEstimator(before, np.arange(100))
    assert estimator.estimate_drop(after).drop == pytest.approx(5)
    assert [
        direction.drop for direction in estimator.estimate_direction_drops(after)
    ] == pytest.approx([0, 10])


def test_the_budget_is_in_recall_at_1(confu, birds, tmp_path, monkeypatch):
    monkeypatch.setattr(linear_probes, "SEED_COUNT", 1)  # Only the retrieval metrics are read.
    with use_synthetic_costs(), use_short_distillation():
        bundle = mmedge.export_bundle(confu, tmp_path / "b", max_drop=3, target="cpu", device="cpu")
    report = read_manifest(bundle).budget
    assert report.chosen.speed_up > 2 and report.bounds == "mean Recall@1"
    before, after = (evaluate_recall_at_1(path, birds) for path in (confu, bundle))
    (outcome,) = report.outcomes
    reported = {direction.label: direction.after for direction in outcome.classes}
    assert reported == pytest.approx(after)
    drops = [before[direction] - after[direction] for direction in after]
    assert outcome.drop == pytest.approx(100 * np.mean(drops))
    assert outcome.drop < 5 and after["photo+call->name"] > 0.9
