import pandas
import pytest

import mmedge
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions
from tests.support.budget_search import use_short_distillation, use_synthetic_costs
from tests.support.glami import read_shop


def test_the_budget_bounds_micro_and_macro_top1(gfun, shop, tmp_path):
    with use_synthetic_costs(), use_short_distillation():
        bundle = mmedge.export_bundle(gfun, tmp_path / "b", max_drop=3, target="cpu", device="cpu")
    report = read_manifest(bundle).budget
    assert report.chosen.speed_up > 2 and report.bounds == "accuracy and accuracy over languages"
    models = mmedge.load(gfun), mmedge.load(bundle, device="cpu")
    before, after = (evaluate_model(model, shop, ReadOptions()) for model in models)
    for outcome, name in zip(report.outcomes, ("micro", "macro"), strict=True):
        assert (outcome.before, outcome.after) == pytest.approx((before[name], after[name]))
        assert outcome.drop < 5


def test_a_multilabel_plan_keeps_its_thresholds_and_reports_each_label(train_shop, shop, tmp_path):
    frame = pandas.DataFrame(read_shop(shop))
    frame["tags"] = frame["category_name"] + "|" + frame["geo"]
    frame["name"] += " " + frame["category_name"]
    frame = frame[["name", "geo", "tags"]].assign(geo="cz", name=frame["name"] + " " + frame["geo"])
    options = {"label": "tags", "view": ["text", "tfidf"], "image_path": (), "image_encoder": None}
    checkpoint = train_shop(tmp_path / "c", frame, text="name", **options)
    with use_synthetic_costs():
        bundle = mmedge.export_bundle(
            checkpoint, tmp_path / "b", data=frame, max_drop=1, target="cpu", time_limit=0.01
        )
    report = read_manifest(bundle).budget
    assert str(report.chosen) == "tfidf" and report.bounds == "f1_macro"
    models = mmedge.load(checkpoint), mmedge.load(bundle, device="cpu")
    assert models[0].spec.label == models[1].spec.label
    before, after = (model.evaluate(frame) for model in models)
    (outcome,) = report.outcomes
    assert (outcome.before, outcome.after) == pytest.approx((before["score"], after["score"]))
    assert outcome.after > 0.95 and [row.label for row in outcome.classes] == [*after["labels"]]
