"""MAGNUM under a budget. The tests share one export, of the shared checkpoint."""

import csv
import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import mmedge
from mmedge.export.budget.cascade import plans
from mmedge.export.budget.row_sample import RowSample
from mmedge.export.bundle import building
from mmedge.runtime.bundle.data_splits import TEST, VAL
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.bundle.verification import compare_results
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.checkpoint import read_checkpoint_metadata
from tests.conformance import checks
from tests.support.blocked_imports import TRAINING_LIBRARIES, run_offline_without
from tests.support.budget_search import read_samples, use_short_distillation, use_synthetic_costs
from tests.support.engines import build_all_engines
from tests.support.stage_calls import count_stage_rows, record_stage_calls


@pytest.fixture(scope="module")
def new_rows(split_parcels):
    """The checkpoint's table is the first 400 rows, which are too few to estimate a drop."""
    with split_parcels.open(newline="") as file:
        rows = list(csv.DictReader(file))[400:]
    return [row | {"photo": str(split_parcels.parent / row["photo"])} for row in rows]


@pytest.fixture
def held_out_rows(new_rows):
    return new_rows[250:]


@pytest.fixture(scope="module")
def samples(checkpoint, parcels, new_rows):
    """The checkpoint's training rows, with 250 new rows each for validation and test."""
    spec = read_checkpoint_metadata(checkpoint).spec
    ((_, batch),) = iter_parsed_batches(TableReader(new_rows), spec.columns, len(new_rows))
    targets = spec.label.parse_labels([row["route"] for row in new_rows])
    sample = RowSample(batch, targets, targets, np.arange(len(targets)))
    validation, test = map(sample.take, np.arange(len(targets)).reshape(2, -1))
    return read_samples(checkpoint, parcels) | {VAL: validation, TEST: test}


@pytest.fixture(scope="module")
def budgeted_bundle(checkpoint, samples, tmp_path_factory):
    """Single passes are left out of the search, so that the plan is always a cascade."""
    iter_plans, path = plans._iter_plans, tmp_path_factory.mktemp("budget") / "parcels.bundle"
    with use_synthetic_costs(), use_short_distillation(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "read_split_samples", lambda *_: samples)
        patch.setattr(
            plans, "_iter_plans", lambda *args: (p for p in iter_plans(*args) if p.thresholds)
        )
        return mmedge.export_bundle(checkpoint, path, max_drop=2, device="cpu")


def test_the_plan_fits_the_budget_and_the_report_matches_evaluate(
    budgeted_bundle, checkpoint, held_out_rows
):
    report = read_manifest(budgeted_bundle).budget
    assert report.chosen in report.front and report.chosen.speed_up > 2
    assert report.chosen.drop + 1.645 * report.chosen.error <= 2 and report.bounds == "accuracy"
    model = mmedge.load(budgeted_bundle, device="cpu")
    before, after = (
        run.evaluate(held_out_rows, part="all") for run in (mmedge.load(checkpoint), model)
    )
    outcome = report.outcomes[0]
    assert model.backend == "openvino" and (outcome.part, outcome.rows) == ("test", 250)
    assert before["accuracy"] > 0.9 and outcome.drop < 4
    assert (outcome.before, outcome.after) == pytest.approx((before["accuracy"], after["accuracy"]))
    assert {recall.label: recall.after for recall in outcome.classes} == pytest.approx(
        {name: metrics["recall"] for name, metrics in after["classes"].items()}
    )
    assert after["calibration_error"] < before["calibration_error"] + 0.05


def test_each_pass_gets_the_row_count_that_the_search_reported(budgeted_bundle, samples):
    model = mmedge.load(budgeted_bundle, device="cpu")
    spec = model.spec
    validation_rows = samples[VAL]
    calls = record_stage_calls(model.pipeline.backend.stages)
    model.pipeline.run(validation_rows.batch)
    actual = [count_stage_rows(calls, model_pass.head) for model_pass in spec.passes]
    steps = read_manifest(budgeted_bundle).budget.chosen.steps
    assert len(steps) > 1
    assert actual == pytest.approx([step.reached * len(validation_rows) for step in steps], abs=1)


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_a_prediction_depends_on_its_row_alone(budgeted_bundle, held_out_rows, backend):
    model = mmedge.load(budgeted_bundle, backend, "cpu")
    data = checks.CheckData(checks.clear_random_cells(held_out_rows))
    checks.check_batch_size(model, data)
    checks.check_row_and_column_order(model, data)
    checks.check_missing_input(model, data)


def test_tensorrt_builds_every_stage_of_a_plan_chosen_on_the_cpu(budgeted_bundle):
    assert build_all_engines(budgeted_bundle) > 2


def test_the_manifest_states_each_graphs_precision(budgeted_bundle):
    manifest = read_manifest(budgeted_bundle)
    dtypes = {"int8": ir.DataType.INT8, "bf16": ir.DataType.BFLOAT16, "fp16": ir.DataType.FLOAT16}
    for graph in (graph for stage in manifest.stages.values() for graph in stage.graphs.values()):
        path = budgeted_bundle / graph.files[0]
        onnx.checker.check_model(path, full_check=True)
        weight_dtypes = {value.dtype for value in ir.load(path).graph.initializers.values()}
        precision = next((name for name, dtype in dtypes.items() if dtype in weight_dtypes), "fp32")
        assert precision == graph.precision
    assert (manifest.get_precision("cpu"), manifest.get_precision("gpu")) == ("int8", "fp16")


def test_it_runs_offline_without_training_libraries_or_openvino(budgeted_bundle, split_parcels):
    script = """
import mmedge
model = mmedge.load(sys.argv[1], device="cpu")
assert model.predict(sys.argv[2])["error"].null_count == 900
if "openvino_telemetry" in sys.modules:
    assert not sys.modules["openvino_telemetry"].Telemetry().consent
print(model.backend)
"""
    with_openvino, without_openvino = (
        run_offline_without(blocked_modules, budgeted_bundle, split_parcels, script=script)
        for blocked_modules in (TRAINING_LIBRARIES, (*TRAINING_LIBRARIES, "openvino"))
    )
    assert (with_openvino.stdout, without_openvino.stdout) == ("openvino\n", "onnxruntime\n")
    assert "chosen for OpenVINO" in without_openvino.stderr


def test_info_and_profile_show_the_plan(cli, budgeted_bundle):
    stdout = cli("info", budgeted_bundle).stdout
    assert "expected drop" in stdout and "95% interval" in stdout and "recall before" in stdout
    assert json.loads(cli("info", budgeted_bundle, "--json").stdout)["budget"]["max_drop"] == 2
    assert "rows/s" in cli("profile", budgeted_bundle, "--seconds", 0.05, "--device", "cpu").stdout


def test_a_gpu_may_change_labels_only_within_half_the_budget(budgeted_bundle):
    manifest = read_manifest(budgeted_bundle)
    confident, tied = np.tile(np.eye(4), (25, 1)), 1 / np.array(manifest.spec.label.weights)
    actual = InferenceResult(np.vstack([[confident[1]] * 3, confident]), {})
    for changed_row, should_pass in ((confident[0], False), (tied / tied.sum(), True)):
        expected = InferenceResult(np.vstack([[changed_row] * 3, confident]), {})
        agreement = compare_results(manifest, "gpu", actual, expected, "the GPU", "the CPU")
        assert agreement.has_passed == should_pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": -1}, "from 0 to 100"),
        ({"max_drop": float("nan")}, "from 0 to 100"),
        ({"time_limit": 5}, "Add --max-drop"),
        ({"max_drop": 1, "time_limit": 0}, "above 0"),
        ({"max_drop": 1}, "Pass the training table"),
    ],
)
def test_invalid_options_are_reported(checkpoint, held_out_rows, tmp_path, options, message):
    with pytest.raises(mmedge.MmedgeError, match=message):
        mmedge.export_bundle(checkpoint, tmp_path / "b", data=held_out_rows, **options)
