import json
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import psutil
import pytest
from PIL import Image

import mmedge
from mmedge.runtime.batch_inference.stream import InferenceStream
from mmedge.runtime.bundle.record import add_checksum
from mmedge.runtime.bundle.spec import Pass
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.system.atomic_files import compute_checksum
from mmedge.runtime.tables.formats import delimited
from mmedge.runtime.tables.table_reader import ReadOptions
from tests.support.blocked_imports import TRAINING_LIBRARIES, run_offline_without
from tests.support.predictions import compute_match_rate, get_probabilities
from tests.support.stage_calls import record_stage_calls


def test_concurrent_calls_do_not_mix_their_results(model, rows):
    expected = model.predict(rows[:128])
    with ThreadPoolExecutor(16) as pool:
        actual = list(pool.map(lambda i: model.predict(rows[i : i + 2]), range(0, 128, 2)))
    assert all(
        compute_match_rate(table, expected.slice(2 * i, 2)) == 1 for i, table in enumerate(actual)
    )


def test_an_image_may_be_a_path_bytes_a_struct_a_pil_image_or_an_array(model, rows, tmp_path):
    image = Image.open(rows[0]["photo"])
    image.save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    cells = [
        tmp_path / "a.png",
        content,
        {"bytes": content, "path": "x"},
        image,
        np.array(image),
    ]
    table = [rows[0] | {"photo": cell} for cell in cells]
    for source in (table, pandas.DataFrame(table)):
        assert np.ptp(get_probabilities(model.predict(source)), axis=0).max() < 1e-5


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_pil_image_shared_by_rows_predicts_as_its_file_does(name, model, rows, tmp_path):
    Image.open(rows[0]["photo"]).save(tmp_path / name)
    cells = (Image.open(tmp_path / name), tmp_path / name)
    actual, expected = (model.predict([rows[0] | {"photo": cell}] * 6) for cell in cells)
    assert compute_match_rate(actual, expected, 1e-6) == 1


def test_an_invalid_cell_fails_its_row_and_an_empty_one_does_not(model, rows):
    table = [rows[0], rows[1] | {"photo": "gone.jpg"}, rows[2] | {"weight_kg": "x"}, {"note": ""}]
    valid, missing_file, invalid_number, empty = model.predict(table, keep="parcel_id").to_pylist()
    assert (
        valid["parcel_id"] == "00000" and valid["confidence"] == valid[f"p_{valid['prediction']}"]
    )
    assert "gone.jpg" in missing_file["error"] and "'weight_kg'" in invalid_number["error"]
    assert (
        missing_file["prediction"]
        is missing_file["p_express"]
        is invalid_number["confidence"]
        is None
    )
    assert empty["error"] is None and empty["prediction"]
    assert model.predict([]).shape == (0, 8)


def test_uncertain_rows_go_to_the_next_pass_which_reuses_the_branches(model, rows):
    backend, full_pass = model.pipeline.backend, model.spec.passes[0]
    stages = dict(backend.stages)
    calls = record_stage_calls(stages)
    is_confident = np.arange(20) % 2 == 0
    stages["cheap"] = lambda inputs: {
        "probabilities": np.where(is_confident[:, None], [1, 0, 0, 0], 0.25)
    }
    passes = [Pass(branches=["tabular"], head="cheap", threshold=0.9), full_pass]
    spec = model.spec.model_copy(update={"passes": passes})
    cascade = mmedge.Model(
        model.directory, Pipeline(spec, model.directory, replace(backend, stages=stages))
    )
    actual = get_probabilities(cascade.predict(rows[:20]))
    assert (actual[is_confident, 0] == 1).all()
    np.testing.assert_allclose(
        actual[~is_confident], get_probabilities(model.predict(rows[1:20:2])), atol=1e-5
    )
    assert calls.count(("tabular_encoder", 20)) == 1 and ("image0_encoder", 10) in calls
    assert sum(name == "tabular_encoder" for name, _ in calls) == 1
    # A confident row still fails on a missing file. A row with no input for pass 1 goes to pass 2.
    rows[0]["photo"] = "gone.jpg"
    rows[2] |= dict.fromkeys(("weight_kg", "depot", "posted"))
    predictions = cascade.predict(rows[:20])
    assert "does not exist" in predictions["error"][0].as_py()
    np.testing.assert_allclose(
        get_probabilities(predictions[2:3]), get_probabilities(model.predict(rows[2:3])), atol=1e-5
    )


def test_a_moved_bundle_predicts_offline_without_training_libraries(
    bundle, model, parcels, tmp_path
):
    moved_bundle = shutil.copytree(bundle, tmp_path / "elsewhere")
    blocked_modules = (*TRAINING_LIBRARIES, "onnx_ir", "safetensors", "cuda")
    run_offline_without(
        blocked_modules, "predict", moved_bundle, parcels, "-o", "o.jsonl", cwd=tmp_path
    )
    actual = [json.loads(line)["prediction"] for line in (tmp_path / "o.jsonl").open()]
    assert actual == model.predict(parcels)["prediction"].to_pylist()


def test_streaming_memory_does_not_grow_with_the_table(model, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_CHUNK_CHARACTERS", 1 << 14)  # 500 of these rows.

    def measure_peak_memory(row_count):
        path = tmp_path / f"{row_count}.csv"
        lines = (f",dog {i},{i},north,2026-01-01\n" for i in range(row_count))
        path.write_text("photo,note,weight_kg,depot,posted\n" + "".join(lines))
        tracemalloc.start()
        stream = InferenceStream(
            model.pipeline, model.create_prediction_output(), path, ReadOptions()
        )
        assert sum(map(len, stream)) == row_count
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(2_000)  # Fills the caches, which are bounded.
    assert measure_peak_memory(12_000) < 1.3 * measure_peak_memory(3_000)


def test_memory_is_bounded_over_new_input_shapes(model):
    rng = np.random.default_rng(0)
    empty_row = dict.fromkeys(column.name for column in model.spec.columns)

    def measure_rss_after(call_count):
        for _ in range(call_count):
            lengths = rng.integers(1, 40, rng.integers(1, 24))
            model.predict([empty_row | {"note": "dog " * length} for length in lengths])
        return psutil.Process().memory_info().rss

    # A leak shows in every interval, unlike an allocator's one-time growth.
    assert np.diff([measure_rss_after(300) for _ in range(4)]).min() < 1 << 20


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        (
            "head.cpu.onnx.data",
            lambda data: data[:-9],
            "head.cpu.onnx.data is truncated or modified",
        ),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("manifest.json", lambda data: data[:99], "manifest.json is damaged"),
        (
            "manifest.json",
            lambda data: data.replace(b'version": 2', b'version": 9'),
            "Upgrade mmedge",
        ),
    ],
)
def test_a_damaged_bundle_is_reported(file, corrupt, message, bundle, tmp_path):
    path = Path(shutil.copytree(bundle, tmp_path / "b"), file)
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(mmedge.MmedgeError, match=message):
        mmedge.load(path.parent)


def test_wrong_outputs_on_this_machine_fail_the_self_test(bundle, tmp_path):
    bundle_copy = shutil.copytree(bundle, tmp_path / "b")
    weights, manifest = bundle_copy / "head.cpu.onnx.data", bundle_copy / "manifest.json"
    old_checksum = compute_checksum(weights)
    for weights_file in bundle_copy.glob("head.*.data"):
        weights_file.write_bytes(bytes(weights_file.stat().st_size))
    fields = json.loads(manifest.read_text().replace(old_checksum, compute_checksum(weights)))
    manifest.write_text(json.dumps(add_checksum(fields)))
    with pytest.raises(mmedge.MmedgeError, match=r"self-test .* head has a relative error"):
        mmedge.load(bundle_copy, device="cpu")
