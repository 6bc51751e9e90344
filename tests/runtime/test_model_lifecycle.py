"""A loaded model after its files change, after `fork`, and through `pickle`."""

import gc
import pickle
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import mmedge
from mmedge.runtime.backends import onnx_runtime
from mmedge.runtime.backends.graph_files import verify_graph_files
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.bundle import loading
from mmedge.runtime.bundle.record import write_record
from mmedge.train import checkpoint as checkpoint_module
from mmedge.train.encoders.loading import SourcePin, load_pretrained
from tests.support.forking import run_in_child
from tests.support.predictions import compute_match_rate


@pytest.fixture
def model_copy(backend, bundle, checkpoint, tmp_path):
    return shutil.copytree(checkpoint if backend == "torch" else bundle, tmp_path / "model")


def fill_with_zeros(path):
    with path.open("rb+") as file:  # In place, as `cp` writes.
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch"])
def test_a_model_outlives_its_files_and_predicts_in_a_forked_child(
    backend, model_copy, model, rows, monkeypatch, request
):
    monkeypatch.setenv("MMEDGE_THREADS", "2")
    monkeypatch.setattr(onnx_runtime, "_MIN_MULTITHREADED_BYTES", 0)
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    expected, loaded = model.predict(rows[:64]), [mmedge.load(model_copy, backend, "cpu")]
    torch.set_num_threads(2)
    for path in model_copy.iterdir():
        fill_with_zeros(path)
    assert compute_match_rate(loaded[0].predict(rows[:64]), expected) == 1
    shutil.rmtree(model_copy)

    def predict_and_delete():
        assert compute_match_rate(loaded.pop().predict(rows[:64]), expected) == 1
        gc.collect()

    assert run_in_child(predict_and_delete) == 0


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("onnxruntime", "head.cpu.onnx.data"),
        ("onnxruntime", "tokenizer.json"),
        ("openvino", "text_encoder.cpu.onnx.data"),
        ("torch", "weights.safetensors"),
    ],
)
def test_a_file_that_is_replaced_during_the_load_is_refused(backend, name, model_copy, monkeypatch):
    for module in (loading, checkpoint_module):
        monkeypatch.setattr(
            module, "verify_checksums", lambda *_: fill_with_zeros(model_copy / name)
        )
    with pytest.raises(mmedge.MmedgeError, match=f"{name} is truncated or modified"):
        mmedge.load(model_copy, backend, "cpu")


def test_weights_that_change_while_a_library_reads_them_are_refused(tmp_path):
    (tmp_path / "g.onnx").write_text("location: g.onnx.data")
    (tmp_path / "g.onnx.data").write_text("old")
    with (
        pytest.raises(mmedge.MmedgeError, match=r"g\.onnx\.data was modified while"),
        verify_graph_files(tmp_path / "g.onnx"),
    ):
        (tmp_path / "g.onnx.data").write_text("newer")


def test_fork_waits_for_a_stage_that_another_thread_is_running():
    stage_lock, is_running = threading.Lock(), threading.Event()

    def run_stage(inputs):
        with stage_lock:
            is_running.set()
            time.sleep(0.05)

    backend = HostBackend("mock", "cpu", {"stage": run_stage})
    (thread := threading.Thread(target=backend.run, args=("stage", {}))).start()
    is_running.wait()
    assert run_in_child(stage_lock.acquire) == 0
    thread.join()


@pytest.mark.parametrize("backend", ["onnxruntime"])
def test_a_model_pickles_as_its_path_and_options(backend, model_copy, model, rows, monkeypatch):
    monkeypatch.chdir(model_copy.parent)
    loaded = mmedge.load(model_copy.name, backend, "cpu")
    pickled = pickle.dumps(loaded)
    assert len(pickled) < 1000 and pickle.loads(pickled) is loaded
    monkeypatch.chdir(Path.cwd().parent)
    del loaded
    assert compute_match_rate(pickle.loads(pickled).predict(rows[:8]), model.predict(rows[:8])) == 1
    manifest = loading.read_manifest(model_copy)
    write_record(manifest.model_copy(update={"verification": []}), model_copy / "manifest.json")
    with pytest.raises(mmedge.MmedgeError, match="now holds another model"):
        pickle.loads(pickled)


def test_a_backend_error_in_a_run_is_an_mmedge_error(model):
    with pytest.raises(mmedge.MmedgeError, match="onnxruntime failed in text_encoder on cpu"):
        model.pipeline.backend.run("text_encoder", {"tokens": np.zeros(1)})


def test_a_provider_that_fails_to_start_is_not_retried_on_the_cpu(bundle, monkeypatch):
    providers = []

    def fail_to_start(session, requested_providers, *arguments):
        providers.extend(name for name, _ in requested_providers)
        session._fallback_providers = [("CPUExecutionProvider", {})]
        raise RuntimeError("no cuDNN")

    session_class = onnx_runtime.import_onnxruntime().InferenceSession
    monkeypatch.setattr(session_class, "_create_inference_session", fail_to_start)
    with pytest.raises(mmedge.MmedgeError, match="no cuDNN"):
        onnx_runtime.create_session(bundle / "head.gpu.onnx", 1, onnx_runtime.CUDA_PROVIDER, {})
    assert providers == [onnx_runtime.CUDA_PROVIDER]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_pretrained_encoder_outlives_its_weights_file(name, encoder, tmp_path):
    directory = shutil.copytree(encoder("bert"), tmp_path / "encoder")
    expected = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    if name.endswith(".bin"):
        (directory / "model.safetensors").unlink()
        torch.save(expected, directory / name)
    model = load_pretrained(SourcePin(source=str(directory)), "text").model
    fill_with_zeros(directory / name)
    key = "embeddings.word_embeddings.weight"
    assert model.state_dict()[key].equal(expected[key])
