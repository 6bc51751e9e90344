"""Searches that lack a GPU, enough validation rows or a modality, or whose plan fails its test.

They share one regression checkpoint, and its traces.
"""

import time
from dataclasses import replace

import numpy as np
import pandas
import pytest

import mmedge
from mmedge.export.budget import search
from mmedge.export.budget.budgeted_bundle import write_within_budget
from mmedge.export.bundle import building
from mmedge.export.options import ExportOptions
from mmedge.runtime.bundle.data_splits import TEST, VAL
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.train.checkpoint import open_checkpoint
from tests.support.budget_search import read_samples, reuse_traces, use_short_distillation
from tests.support.engines import build_all_engines

TRAIN_OPTIONS = {"label": "hours", "split": "part", "text": "note", "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def _shorten_searches():
    with use_short_distillation(), reuse_traces():
        yield


@pytest.fixture(scope="module")
def frame(split_parcels):
    """The target depends only on the note, so the photos add nothing."""
    frame = pandas.read_csv(split_parcels)[["photo", "note", "part"]]
    is_urgent = frame["note"].str.contains("hurry|tomorrow|urgent|today")
    frame["hours"] = np.random.default_rng(0).normal(np.where(is_urgent, 24, 96), 6)
    frame["photo"] = [str(split_parcels.parent / path) for path in frame["photo"]]
    frame.loc[(frame["part"] == "train") & (frame.index % 4 > 0), "photo"] = None  # For speed.
    return frame


@pytest.fixture(scope="module")
def hours_checkpoint(frame, encoder, tmp_path_factory):
    encoders = {"text_encoder": encoder("bert"), "image_encoder": encoder("dinov2")}
    path = tmp_path_factory.mktemp("hours") / "c"
    return mmedge.train_model(
        frame, path, epochs=12, learning_rate=0.003, **TRAIN_OPTIONS, **encoders
    )


def test_without_a_gpu_costs_are_flop_counts_and_tensorrt_builds_the_plan(
    hours_checkpoint, frame, cli, tmp_path
):
    bundle = tmp_path / "b"
    frame.to_csv(tmp_path / "t.csv", index=False)
    options = ["--data", tmp_path / "t.csv", "--target", "gpu", "--device", "cpu"]
    stdout = cli("export", hours_checkpoint, "-o", bundle, "--max-drop", 2, *options).stdout
    assert "Plan: text (" in stdout and "counting arithmetic" in stdout
    assert "2 points of r2" in stdout and "intervals cover" in stdout
    manifest = read_manifest(bundle)
    assert manifest.spec.passes[0].branches == ["text_pass1"]
    assert manifest.get_precision("gpu") == "int8"
    assert manifest.select_graphs("onnxruntime").get_precision("gpu") == "fp16"
    outcomes = manifest.budget.outcomes
    assert [outcome.after > 0.9 and outcome.drop < 3 for outcome in outcomes] == [True, True]
    assert outcomes[0].interval_coverages[1] == pytest.approx(0.9, abs=0.06)
    checkpoint_task = mmedge.load(hours_checkpoint).spec.label
    assert manifest.spec.label.interval_factors != checkpoint_task.interval_factors
    assert build_all_engines(bundle) == len(manifest.stages)


def test_a_plan_that_exceeds_the_budget_on_the_test_split_is_not_written(
    hours_checkpoint, frame, tmp_path, monkeypatch
):
    original = search._build_bundle_spec

    def corrupt_heads(directory, chosen, constraints):
        for head in chosen.head_stages.values():
            head.shift[0] += 3
        return original(directory, chosen, constraints)

    monkeypatch.setattr(search, "_build_bundle_spec", corrupt_heads)
    options = {"data": frame, "target": "cpu", "backend": "onnxruntime", "time_limit": 0.01}
    bundle = mmedge.export_bundle(hours_checkpoint, tmp_path / "b", max_drop=2, **options)
    manifest = read_manifest(bundle)
    assert "clearly breaks the budget" in manifest.budget.kept_exact and manifest.is_exact
    assert manifest.get_precision("cpu") == "fp32" and manifest.verification[0].has_passed
    assert not list(bundle.glob("*pass*")) and [path.name for path in tmp_path.iterdir()] == ["b"]
    actual, expected = (
        mmedge.load(path, device="cpu").predict(frame[:100])["prediction"]
        for path in (bundle, hours_checkpoint)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_too_few_independent_rows_keep_the_exact_plan(frame, encoder, tmp_path):
    # 250 validation rows, from 50 senders.
    frame = frame.assign(sender=np.arange(900) // 5, hours=frame["hours"] > 60)
    options = {"group": "sender", "ignore": "photo", "text_encoder": encoder("bert"), "epochs": 1}
    checkpoint = mmedge.train_model(frame, tmp_path / "c", **TRAIN_OPTIONS, **options)
    options = ExportOptions(max_drop=1, target="cpu")
    report, manifest = write_within_budget(
        tmp_path / "b",
        open_checkpoint(checkpoint),
        read_samples(checkpoint, frame),
        options,
        options.resolve_backends(),
        time.monotonic(),
    )
    assert report.validation_rows == 250 and report.independent_rows <= 100
    assert "at least 200 independent" in str(report) and manifest is None


def test_the_search_needs_no_test_rows_and_no_validation_rows_of_a_modality(
    hours_checkpoint, frame, tmp_path, monkeypatch
):
    samples = read_samples(hours_checkpoint, frame)
    batch = samples[VAL].batch
    batch = replace(batch, columns={**batch.columns, "photo": [None] * batch.row_count})
    samples |= {VAL: replace(samples[VAL], batch=batch), TEST: samples[TEST].take_first(0)}
    monkeypatch.setattr(building, "read_split_samples", lambda *_: samples)
    options = {"data": frame, "target": "gpu", "device": "cpu", "max_drop": 50}
    report = read_manifest(mmedge.export_bundle(hours_checkpoint, tmp_path / "b", **options)).budget
    assert report.chosen and "those rows selected the plan" in str(report)
