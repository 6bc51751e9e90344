import json
import time
from dataclasses import replace
from multiprocessing import get_context

import pandas
import pytest
from click.testing import CliRunner
from sklearn.metrics import accuracy_score

import mmedge
from mmedge.commands.main import main
from mmedge.runtime.bundle.budget_report import BudgetReport, PassSummary, PlanSummary
from mmedge.runtime.bundle.data_splits import TEST, DataSplits
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.profiling import latency, profiler, step_timer
from mmedge.runtime.profiling.html_report import render_html
from mmedge.runtime.profiling.records import ModelProfile
from mmedge.runtime.tables.table_reader import ReadOptions
from tests.support.browser import MARKUP, launch_browser, open_page


def test_without_a_table_it_profiles_generated_rows(cli, bundle):
    profile = json.loads(cli("profile", bundle, "--json", "--seconds", 0, "--device", "cpu").stdout)
    assert (profile["backend"], profile["device"], profile["score"]) == ("onnxruntime", "cpu", None)
    assert profile["load_s"] > 0 and 50 < profile["peak_memory_mb"] < 400
    assert [batch["batch_size"] for batch in profile["batches"]] == [1, 8, 32, 256]
    for batch in profile["batches"]:
        assert list(batch["modalities"]) == ["text", "image", "tabular"]
        assert 0 < batch["p50_ms"] <= batch["p99_ms"]


def test_time_is_attributed_to_the_right_step_and_sums_to_the_total(model, rows, monkeypatch):
    """On a mock clock, which only the wrapped stages and preprocessor advance."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def add_latency(ms, function):
        def advance_clock_and_call(*args):
            now[0] += ms / 1000
            return function(*args)

        return advance_clock_and_call

    latencies_ms = {"text_encoder": 40, "text_compressor": 5, "image0_encoder": 20, "head": 3}
    backend = model.pipeline.backend
    stages = {
        name: add_latency(latencies_ms.get(name, 0.001), run)
        for name, run in backend.stages.items()
    }
    pipeline = Pipeline(model.spec, model.directory, replace(backend, stages=stages))
    preprocessor = pipeline.preprocessors["text"]
    preprocessor.prepare_inputs = add_latency(7, preprocessor.prepare_inputs)
    sample = latency.ProfilingSample(rows, ReadOptions())
    (batch,) = latency.measure_latency([mmedge.Model(model.directory, pipeline)], sample, 1, 0.5)
    assert {step: round(ms) for step, ms in batch.get_step_times().items() if ms > 0.1} == {
        ("text", "decode"): 7,
        ("text", "encoder"): 40,
        ("text", "compressor"): 5,
        ("image", "encoder"): 20,
        (None, "head"): 3,
    }
    assert batch.steps_ms == pytest.approx(batch.mean_ms) == pytest.approx(75, abs=0.01)
    assert "the encoder step of 'text', with 53% of the time" in batch.describe_bottleneck()
    assert len(batch.get_step_times()) == 3 * len(step_timer.MODALITY_STEPS) + len(
        step_timer.SHARED_STEPS
    )


@pytest.fixture(scope="module")
def comparison(bundle, checkpoint, parcels, tmp_path_factory):
    page = tmp_path_factory.mktemp("page") / "p.html"
    options = "--seconds", 0, "--batch-size", 1, "--batch-size", 16, "--json", "--html", page
    arguments = "profile", bundle, parcels, "--compare", checkpoint, *options
    with pytest.MonkeyPatch.context() as patch:  # A spawned process would import PyTorch again.
        patch.setattr(profiler, "get_context", lambda method: get_context("fork"))
        result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert "Modality ablation" in page.read_text()
    return json.loads(result.stdout)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_an_ablation_equals_the_score_lost_without_that_modality(comparison, model, parcels):
    test_rows = pandas.read_csv(parcels)[DataSplits.load(model.directory).parts == TEST]

    def compute_score(**replaced_columns):
        table = test_rows.assign(**replaced_columns)
        predictions = model.predict(table, media_root=parcels.parent)["prediction"]
        return 100 * accuracy_score(test_rows["route"], predictions.to_pylist())

    assert (comparison["backend"], comparison["compare"]["backend"]) == ("onnxruntime", "torch")
    for score in (comparison["score"], comparison["compare"]["score"]):
        assert (score["rows"], 100 * score["value"]) == (60, pytest.approx(compute_score()))
        for modality, column in (("text", "note"), ("image", "photo")):
            ablation = score["without"][modality]
            expected = compute_score() - compute_score(**{column: ""})
            assert ablation["points_lost"] == pytest.approx(expected, abs=1e-4)
            assert ablation["interval"][0] <= ablation["points_lost"] <= ablation["interval"][1]


def test_the_page_in_a_browser_fetches_nothing_fits_and_shows_names_as_text(comparison, tmp_path):
    plans = [
        PlanSummary(
            steps=[PassSummary(runs=MARKUP, reached=1)], speed_up=speedup, drop=drop, error=0.2
        )
        for speedup, drop in ((1.5, -0.3), (4, 0.7), (30, 6))
    ]
    counts = {"seconds": 1, "validation_rows": 1, "independent_rows": 1}
    budget = BudgetReport(max_drop=1, backend="", costs="", chosen=plans[1], front=plans, **counts)
    renamed = json.dumps(comparison).replace('"text"', json.dumps(MARKUP))
    first = json.loads(renamed) | {"model": MARKUP, "budget": budget}
    second = ModelProfile(**first.pop("compare"))
    with launch_browser() as page:
        open_page(page, render_html([ModelProfile(**first), second]), tmp_path / "p.html")
        assert page.title() == f"Profile of {MARKUP}" and not page.locator("img").count()
        assert page.locator(".bars span").first.inner_text() == MARKUP
        front = page.locator("svg").last
        dots = [dot.bounding_box() for dot in front.locator("circle:not(.ring)").all()]
        frame, ring = front.bounding_box(), front.locator(".ring").bounding_box()
        assert frame["x"] < dots[0]["x"] < dots[1]["x"] < dots[2]["x"] < frame["x"] + frame["width"]
        assert frame["y"] < dots[2]["y"] < dots[1]["y"] < dots[0]["y"]
        assert ring["x"] < dots[1]["x"] < ring["x"] + ring["width"]


def test_a_row_that_fails_is_excluded(cli, bundle, parcels, tmp_path):
    (tmp_path / "t.csv").write_text(parcels.read_text().replace("00003.jpg", "gone.jpg"))
    options = "--media-root", parcels.parent, "--seconds", 0, "--batch-size", 8
    result = cli("profile", bundle, tmp_path / "t.csv", *options)
    assert "left out. Row 4:" in result.stderr and "the bottleneck is" in result.stdout
