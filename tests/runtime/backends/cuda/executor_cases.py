"""The executor and its backends, through the real bindings. test_mock_driver.py runs these."""

import ctypes
import gc
import os
import re
import shutil
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorrt
from mock_cuda import driver, get_variable, is_capturing
from tensorrt import IExecutionContext

import mmedge
from mmedge.kernels.driver import Gpu
from mmedge.runtime.backends import onnx_runtime
from mmedge.runtime.backends.cache import write_cache_entry
from mmedge.runtime.backends.cuda import branch_stream, executor, requirements, stage_loading
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.profiling.latency import ProfilingSample, measure_latency
from mmedge.runtime.tables.table_reader import ReadOptions
from tests.support import gpu_checks
from tests.support.forking import run_in_child
from tests.support.mock_cuda.library_mocks import (
    MockOrtSession,
    mock_onnxruntime_cuda,
    mock_torch_cuda,
    ort,
)
from tests.support.predictions import compute_match_rate, get_embeddings

BUNDLE, TABLE = Path(os.environ["BUNDLE"]), Path(os.environ["TABLE"])


@contextmanager
def count_driver_calls():
    """Yields a dict that, after exit, holds the number of calls of each kind in the block."""
    names = "allocations", "synchronizations", "launches", "graph_launches"
    counts = {name: get_variable(name).value for name in names}
    yield counts
    counts |= {name: get_variable(name).value - counts[name] for name in names}


@pytest.fixture(autouse=True)
def engine_builds(monkeypatch, tmp_path):
    monkeypatch.setenv("MMEDGE_CACHE", str(tmp_path / "cache"))
    gc.collect()
    get_variable("eager_streams").value, get_variable("free_bytes").value = 0, 1 << 30
    get_variable("driver_version").value, get_variable("texture_alignment").value = 13000, 512
    tensorrt.builds.clear()
    yield tensorrt.builds
    assert driver.get_context_depth() == 0


@pytest.fixture(scope="module")
def cpu_model():
    return mmedge.load(BUNDLE, device="cpu")


@pytest.fixture(scope="module")
def rows(cpu_model):
    rows = cpu_model.pipeline.generate_rows(np.random.default_rng(0), 71)  # More than one bucket.
    rows[3]["photo"] = rows[4]["note"] = None
    return rows


@pytest.fixture(scope="module")
def expected(cpu_model, rows):
    return cpu_model.predict(rows)


@pytest.mark.parametrize("eager_streams", [0, 1])
def test_steady_state_replays_graphs_with_one_synchronization_and_no_allocation(
    rows, expected, eager_streams, monkeypatch
):
    monkeypatch.setattr(executor, "_OVERLAP_THRESHOLD_BYTES", 20_000)  # Below a full image bucket.
    get_variable("eager_streams").value = eager_streams
    model = mmedge.load(BUNDLE)
    assert (model.backend, model.device) == ("tensorrt", "cuda:0")
    model.predict(rows[::-1])
    with count_driver_calls() as counts:
        assert compute_match_rate(model.predict(rows), expected, 0.02) > 0.95
    # Two buckets in each of three branches, and the head.
    assert counts == {"allocations": 0, "synchronizations": 1, "launches": 0, "graph_launches": 7}
    assert len({branch.stream for branch in model.pipeline.backend.streams.values()}) == 4


@pytest.mark.parametrize("eager_streams", [0, 1])
def test_concurrent_calls_are_isolated(rows, eager_streams, monkeypatch):
    monkeypatch.setattr(executor, "_OVERLAP_THRESHOLD_BYTES", 0)
    get_variable("eager_streams").value = eager_streams
    model = mmedge.load(BUNDLE)
    serial = model.predict(rows[:24])
    with ThreadPoolExecutor(4) as pool:
        slices = list(pool.map(model.predict, (rows[i : i + 3] for i in range(0, 24, 3))))
    assert all(
        compute_match_rate(actual, serial.slice(3 * i, 3)) == 1 for i, actual in enumerate(slices)
    )


def test_the_next_batch_is_enqueued_before_the_current_one_is_fetched(rows, monkeypatch):
    rows, model = rows[:12], mmedge.load(BUNDLE)
    expected, barrier = model.predict(rows), threading.Barrier(2)

    def fetch(session, result, real_fetch=executor.CudaSession.fetch):
        if session._pending_streams:
            barrier.wait(60)
        return real_fetch(session, result)

    monkeypatch.setattr(executor.CudaSession, "fetch", fetch)
    assert compute_match_rate(model.predict(rows, batch_size=6), expected) == 1


def test_embedding_with_cached_images_synchronizes_once_per_batch(rows):
    model, rows = mmedge.load(BUNDLE), rows[:7]
    # The last batch has both cached and new images.
    table = [*rows[:4] * 7, *rows[2:6]]
    expected = get_embeddings(mmedge.load(BUNDLE, device="cpu").embed(table))
    model.pipeline.backend.max_concurrency = 1
    model.embed(table, batch_size=4)
    with count_driver_calls() as counts:
        actual = get_embeddings(model.embed(table, batch_size=4))
    assert np.isclose(actual, expected, atol=0.02, equal_nan=True).all(axis=-1).mean() > 0.9
    assert np.allclose(actual[-4:-2], actual[2:4], atol=1e-5, equal_nan=True)
    assert counts["synchronizations"] == 8


def test_a_cascade_synchronizes_once_per_pass_and_reuses_its_vectors(rows):
    rows, model = rows[:9], mmedge.load(BUNDLE)
    (last_pass,) = model.spec.passes
    first_pass = last_pass.model_copy(update={"threshold": 2.0})  # Above every margin.
    spec = model.spec.model_copy(update={"passes": [first_pass, last_pass]})
    cascade = mmedge.Model(BUNDLE, Pipeline(spec, BUNDLE, model.pipeline.backend))
    expected = model.predict(rows)
    with count_driver_calls() as counts:
        assert compute_match_rate(cascade.predict(rows), expected) == 1
    assert (counts["synchronizations"], counts["graph_launches"]) == (2, 5)


def test_the_graph_cache_is_bounded(rows, monkeypatch):
    monkeypatch.setattr(branch_stream, "MAX_CACHED_SHAPES", 3)
    initial_count, model, rows = get_variable("live_graphs").value, mmedge.load(BUNDLE), rows[:8]
    expected = model.predict(rows)
    for size in (1, 2, 3, 4, 5, 8, 1, 2):
        assert compute_match_rate(model.predict(rows[:size]), expected.slice(0, size)) == 1
        assert 4 <= get_variable("live_graphs").value - initial_count <= 4 * 3
    del model
    gc.collect()
    assert get_variable("live_graphs").value == initial_count
    assert get_variable("free_bytes").value == 1 << 30


def test_an_uncapturable_engine_runs_without_a_graph(rows, expected, monkeypatch):
    def synchronize_and_enqueue(context, stream):
        return driver.cuStreamSynchronize(ctypes.c_void_p(stream)) == 0 and context.enqueue(stream)

    monkeypatch.setattr(IExecutionContext, "execute_async_v3", synchronize_and_enqueue)
    rows, model = rows[:5], mmedge.load(BUNDLE)
    with count_driver_calls() as counts:
        assert compute_match_rate(model.predict(rows), expected.slice(0, 5), 0.02) == 1
    assert counts["graph_launches"] == 0


def test_the_profiler_times_each_stage_on_the_device(rows):
    model = mmedge.load(BUNDLE, backend="tensorrt")
    (batch,) = measure_latency([model], ProfilingSample(rows[:16], ReadOptions()), 8, 0)
    assert all(duration_ms > 0 for duration_ms in batch.get_step_times().values())


def test_engines_are_cached_by_weights_gpu_and_version(engine_builds, tmp_path, monkeypatch):
    mmedge.load(BUNDLE)
    assert len(engine_builds) == 5  # The three compressors run as the kernel.
    mmedge.load(shutil.copytree(BUNDLE, tmp_path / "moved"))
    assert len(engine_builds) == 5
    next((tmp_path / "cache").glob("*.engine")).write_bytes(b"truncated")
    mmedge.load(BUNDLE)
    assert len(engine_builds) == 6
    monkeypatch.setattr(tensorrt, "__version__", "11.1")
    mmedge.load(BUNDLE)
    assert len(engine_builds) == 11
    manifest = read_manifest(BUNDLE)
    changed_checksums = manifest.checksums | {"head.gpu.onnx.data": "0" * 64}
    changed_manifest = manifest.model_copy(update={"checksums": changed_checksums})
    stage_loading.create_cuda_backend(BUNDLE, changed_manifest, "tensorrt", 0)
    assert [config.graph_name for config in engine_builds[11:]] == ["head.gpu.onnx"]
    other_gpu = Gpu(0)
    other_gpu.name = "another GPU"
    monkeypatch.setattr(stage_loading, "Gpu", lambda device_index: other_gpu)
    mmedge.load(BUNDLE)
    assert len(engine_builds) == 17


def test_an_engine_missing_from_its_cuda_graph_fails_the_self_test(monkeypatch):
    def enqueue_only_once(context, stream):
        context.run_count = getattr(context, "run_count", 0) + 1
        return context.run_count > 1 or context.enqueue(stream)

    monkeypatch.setattr(IExecutionContext, "execute_async_v3", enqueue_only_once)
    with pytest.raises(mmedge.MmedgeError, match="failed its self-test on tensorrt"):
        mmedge.load(BUNDLE)


def test_an_engine_with_an_unexpected_output_shape_is_never_run(monkeypatch):
    monkeypatch.setattr(
        IExecutionContext, "get_tensor_shape", lambda self, name: self.shapes.get(name) or (99,)
    )
    with pytest.raises(mmedge.MmedgeError, match="could not infer the expected shape of nodes"):
        mmedge.load(BUNDLE)


def test_export_of_a_bundle_verifies_real_rows_and_info_reports_it(cli, monkeypatch):
    assert "not yet on this machine's GPU" in cli("info", BUNDLE).stdout
    cli("export", BUNDLE, "--data", TABLE, "--verify-rows", 20)
    assert "tensorrt on cuda:0" in cli("info", BUNDLE).stdout
    other_gpu = Gpu(0)
    other_gpu.name = "another GPU"
    monkeypatch.setattr("mmedge.kernels.driver.Gpu", lambda index: Gpu(index) and other_gpu)
    assert "not yet on this machine's GPU" in cli("info", BUNDLE).stdout


def test_a_forked_child_gets_an_error_and_makes_no_cuda_call(rows):
    model = mmedge.load(BUNDLE)

    def predict_in_child():
        with count_driver_calls() as counts, pytest.raises(mmedge.MmedgeError, match="`spawn`"):
            model.predict(rows[:1])
        assert not any(counts.values())

    assert run_in_child(predict_in_child) == 0


def test_out_of_memory_splits_buckets_or_raises_an_error(rows, expected, monkeypatch, caplog):
    def get_scratch_bytes(context):
        return context.shapes.get("pixels", [0])[0] * bytes_per_row

    rows, model = rows[:20], mmedge.load(BUNDLE)
    monkeypatch.setattr(
        IExecutionContext, "update_device_memory_size_for_shapes", get_scratch_bytes
    )
    get_variable("free_bytes").value, bytes_per_row = 20 << 20, 2 << 20
    assert compute_match_rate(model.predict(rows), expected.slice(0, 20), 0.02) >= 0.95
    assert re.findall(r"of (\w+) is now limited to (\d+)", caplog.text) == [("image0_encoder", "8")]
    bytes_per_row = 1 << 30
    with pytest.raises(mmedge.MmedgeError, match=r"ran out of memory.*smaller --batch-size"):
        model.predict(rows[:2])
    assert model.pipeline.backend.streams["image0_encoder"].max_batch_size == 8
    bytes_per_row = 1000
    assert compute_match_rate(model.predict(rows[:2]), expected.slice(0, 2), 0.02) == 1


def test_out_of_memory_at_startup_raises_an_error(monkeypatch):
    mock_torch_cuda(monkeypatch)
    get_variable("free_bytes").value = 0
    for model_directory in (BUNDLE, os.environ["MAGNUM"]):
        with pytest.raises(mmedge.MmedgeError, match=r"Cannot start .* on cuda:0: .*OUT_OF_MEMORY"):
            mmedge.load(model_directory, device="cuda")


def test_a_shape_that_fits_after_cache_eviction_is_not_split(rows, expected, monkeypatch, caplog):
    def get_scratch_bytes(context):
        return context.shapes.get("pixels", [0])[0] << 21

    rows, model = rows[8:16], mmedge.load(BUNDLE)
    monkeypatch.setattr(
        IExecutionContext, "update_device_memory_size_for_shapes", get_scratch_bytes
    )
    model.predict(rows[:4])
    get_variable("free_bytes").value = 10 << 20  # 8 rows need 16 MB, and the cached 4 hold 8 MB.
    assert compute_match_rate(model.predict(rows), expected.slice(8, 8), 0.02) == 1
    assert "memory is low" not in caplog.text


def test_an_interrupted_capture_clears_the_graph_cache(rows, expected, monkeypatch):
    def interrupt_capture(context, stream):
        context.run_count = getattr(context, "run_count", 0) + 1
        if context.run_count > 1:
            raise KeyboardInterrupt
        return context.enqueue(stream)

    rows, model = rows[:3], mmedge.load(BUNDLE)
    initial_count = get_variable("live_graphs").value
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(IExecutionContext, "execute_async_v3", interrupt_capture)
        model.predict(rows)
    assert get_variable("live_graphs").value == initial_count - 2  # The text self-test's graphs.
    assert compute_match_rate(model.predict(rows), expected.slice(0, 3), 0.02) == 1


@pytest.mark.parametrize("alignment", [512, 2048])
def test_scratch_memory_has_the_devices_alignment(rows, expected, alignment):
    get_variable("texture_alignment").value = alignment
    model = mmedge.load(BUNDLE)
    for size in (1, 3, 5):
        assert compute_match_rate(model.predict(rows[:size]), expected.slice(0, size), 0.02) == 1


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_a_bundle_of_format_1_reproduces_its_stored_predictions(backend, tmp_path, monkeypatch):
    mock_onnxruntime_cuda(monkeypatch)
    with tarfile.open(Path(__file__).parents[3] / "stored" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "stored"
    model = mmedge.load(directory / "gfun.bundle", backend, "cuda")
    actual = model.predict(directory / "gfun.rows.parquet")
    assert compute_match_rate(actual, pq.read_table(directory / "gfun.predict.parquet"), 0.02) == 1


def test_a_single_row_has_its_own_profile(rows, monkeypatch):
    def record_profile(context, real_run=IExecutionContext.run):
        used_profiles.add((next(iter(context.shapes.values()))[0] == 1, context.profile_index))
        real_run(context)

    used_profiles = set()
    monkeypatch.setattr(IExecutionContext, "run", record_profile)
    model = mmedge.load(BUNDLE)
    for size in (1, 2, 71):
        model.predict(rows[:size])
    assert used_profiles == {(True, 0), (False, 1)}


def test_builds_share_a_timing_cache_and_have_a_workspace_limit(engine_builds, tmp_path):
    mmedge.load(BUNDLE)
    assert len(engine_builds[-1].timing_cache.names) == 5
    assert engine_builds[0].pool_limits == {tensorrt.MemoryPoolType.WORKSPACE: (1 << 30) // 4}
    assert not engine_builds[0].flags
    write_cache_entry(next((tmp_path / "cache").glob("*.timing")), b"other-device")
    next((tmp_path / "cache").glob("*.engine")).unlink()
    mmedge.load(BUNDLE)
    assert engine_builds[-1].timing_cache.names == [engine_builds[-1].graph_name.encode()]


@pytest.mark.parametrize(
    ("version", "fix"),
    [(12080, 'pip install "mmedge[gpu-cu12]'), (11080, "Upgrade the NVIDIA driver")],
)
def test_a_driver_older_than_the_wheels_is_reported_with_its_fix(version, fix, caplog):
    get_variable("driver_version").value = version
    assert mmedge.load(BUNDLE).device == "cpu" and fix in caplog.text
    with pytest.raises(mmedge.MmedgeError, match=f"NVRTC is built for CUDA 13.*{re.escape(fix)}"):
        mmedge.load(BUNDLE, "tensorrt")


def test_each_backends_cuda_version_is_checked(monkeypatch, tmp_path):
    mock_onnxruntime_cuda(monkeypatch)
    get_variable("driver_version").value = 12080
    monkeypatch.setattr("mmedge.kernels.compilation.get_nvrtc_major", lambda: 12)
    requirements.check_gpu_backend("tensorrt", 0)  # Like JetPack's, the mock has no wheel.
    (tmp_path / "tensorrt_cu13_bindings-11.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for backend, library in (("tensorrt", "TensorRT"), ("onnxruntime", "onnxruntime-gpu")):
        with pytest.raises(requirements.DriverVersionError, match=f"^{library} is built"):
            requirements.check_gpu_backend(backend, 0)


def test_a_tensorrt_run_never_imports_onnx_runtime(rows, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model = mmedge.load(BUNDLE)
    assert compute_match_rate(model.predict(rows[:3]), expected.slice(0, 3), 0.02) == 1


def test_onnx_runtime_replays_its_fused_graphs_as_cuda_graphs(rows, expected, monkeypatch):
    sessions = mock_onnxruntime_cuda(monkeypatch)
    model = mmedge.load(BUNDLE, "onnxruntime", "cuda")
    graph_names = [session.graph_path.name for session in sessions]
    assert sum(name.endswith(".gpu.onnxruntime.onnx") for name in graph_names) == 2
    model.predict(rows[::-1])
    run_count = sum(len(session.kernels) for session in sessions)
    with count_driver_calls() as counts:
        assert compute_match_rate(model.predict(rows), expected, 0.02) > 0.95
    assert counts == {"allocations": 0, "synchronizations": 1, "launches": 0, "graph_launches": 7}
    assert sum(len(session.kernels) for session in sessions) == run_count


@pytest.mark.parametrize(
    ("action", "graph_launch_count"),
    [
        ("copy on the device", 4),
        ("copy from the host", 0),
        ("call a host function", 0),
        ("synchronize", 0),
        ("grow the arena", 0),
        ("read an input on the host", 0),
        ("be version 1.30", 0),
    ],
)
def test_an_uncapturable_onnx_runtime_stage_runs_without_a_graph(
    action, graph_launch_count, rows, expected, monkeypatch, caplog
):
    def prepare_run(session):
        stream = ctypes.c_void_p(session.stream)
        if action.startswith("copy"):
            source = pinned_buffer if action.endswith("host") else device_buffer + 8
            gpu.copy_async(device_buffer, source, 8, session.stream)
        elif action == "call a host function":
            driver.cuLaunchHostFunc(stream, ctypes.CDLL(None).free, None)
        elif action == "synchronize":
            driver.cuStreamSynchronize(stream)
        elif action == "grow the arena" and is_capturing(session.stream):
            assert driver.cuMemAlloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(512))
            raise RuntimeError("Failed to allocate memory for requested buffer")

    mock_onnxruntime_cuda(monkeypatch)
    monkeypatch.setattr(MockOrtSession, "prepare_run", prepare_run)
    if action == "read an input on the host":
        monkeypatch.setattr(MockOrtSession, "input_memory", "Cpu")
    if action == "be version 1.30":
        monkeypatch.setattr(ort, "__version__", "1.30.0")
    with (gpu := Gpu(0)).push_context():
        device_buffer, pinned_buffer = gpu.allocate(16), gpu.allocate(16, pinned=True)
    model = mmedge.load(BUNDLE, "onnxruntime", "cuda")
    for start in (0, 9):
        with count_driver_calls() as counts:
            actual = model.predict(rows[start : start + 9])
        assert compute_match_rate(actual, expected.slice(start, 9), 0.02) == 1
    assert counts["graph_launches"] == graph_launch_count and "memory is low" not in caplog.text


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_silent_fallback_to_the_cpu_raises_an_error(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [onnx_runtime.CUDA_PROVIDER])
    with pytest.raises(mmedge.MmedgeError, match="could not start its CUDAExecutionProvider"):
        mmedge.load(BUNDLE, "onnxruntime", "cuda")


@pytest.mark.parametrize(
    ("method", "precision"),
    [("MAGNUM", "fp32"), ("MAGNUM", "fp16"), ("GFUN", "bf16"), ("CONFU", "fp16")],
)
def test_a_checkpoint_runs_through_the_executor(method, precision, monkeypatch):
    mock_torch_cuda(monkeypatch)
    model, rows = gpu_checks.check_checkpoint(Path(os.environ[method]), precision, row_count=10)
    with count_driver_calls() as counts:
        model.predict(rows)
    assert (counts["allocations"], counts["synchronizations"]) == (0, 1)
    assert counts["graph_launches"] > len(model.spec.branches)
    # On the mock, each replay of a 16-bit PyTorch stage launches the add_norm kernel again.
    assert bool(counts["launches"]) == (precision != "fp32")
