"""The tests that need an NVIDIA GPU: `make test-gpu`."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import numpy as np
import onnx
import pytest
import torch

import mmedge
from mmedge.kernels.driver import Gpu
from mmedge.runtime.backends.cuda.executor import CudaExecutor
from mmedge.runtime.backends.cuda.onnxruntime_stage import OnnxRuntimeStage, supports_capture
from mmedge.runtime.bundle.manifest import StageEntry, TensorEntry
from mmedge.train.methods.magnum.compressor import compute_edge_scores, find_neighbors, match_edges
from mmedge.train.torch_backend.devices import get_kernels
from tests.support import kernel_checks
from tests.support.gpu_checks import check_checkpoint, skip_if_unavailable
from tests.support.predictions import compute_match_rate

pytestmark = pytest.mark.gpu


ROTATED_INDICES = ", ".join(map(str, np.roll(np.arange(300), -100)))
needs_torch_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


@pytest.mark.parametrize(("node_count", "width", "k"), kernel_checks.COMPRESSOR_CASES)
def test_the_compressor_kernel_equals_the_reference(node_count, width, k):
    kernel_checks.check_compressor(node_count, width, k, row_count=5 if node_count > 20 else 67)


@needs_torch_gpu
@pytest.mark.parametrize(("node_count", "width", "k"), kernel_checks.COMPRESSOR_CASES[1:])
def test_the_training_kernels_match_standard_operators(node_count, width, k):
    kernels = get_kernels(torch.device("cuda"))
    assert kernels
    kernel_checks.check_matching(kernels, "cuda", node_count, width, k, row_count=7)


@needs_torch_gpu
def test_edge_matching_with_only_custom_kernels_on_the_device():
    kernels = get_kernels(torch.device("cuda"))
    nodes, logits, _ = kernel_checks.make_compressor_inputs(5, 70, 33)
    sources = find_neighbors(nodes, 3)
    scores = compute_edge_scores(logits, sources)
    assert torch.equal(
        kernels.match_edges(scores.cuda(), sources.int().cuda()).cpu(), match_edges(scores, sources)
    )


@pytest.mark.parametrize(("width", "dtype", "is_post_norm"), kernel_checks.ADD_NORM_CASES)
def test_the_residual_kernel_equals_the_reference(width, dtype, is_post_norm):
    kernel_checks.check_add_norm(width, dtype, is_post_norm)


@needs_torch_gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("method", ["checkpoint", "gfun", "confu"])
def test_a_checkpoint_runs_through_the_executor(method, precision, request):
    if precision == "bf16" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU has no BF16")
    model, rows = check_checkpoint(request.getfixturevalue(method), precision, row_count=211)
    model.predict(rows)
    allocation_count = torch.cuda.memory_stats()["allocation.all.allocated"]
    model.predict(rows)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocation_count


@pytest.mark.parametrize("backend", ["torch", "tensorrt", "onnxruntime"])
def test_concurrent_calls_are_isolated_during_graph_capture(
    backend, checkpoint, bundle, model, rows
):
    skip_if_unavailable(backend)
    gpu_model = mmedge.load(checkpoint if backend == "torch" else bundle, backend, "cuda")
    batches = [rows[i:][: 1 + i] for i in range(70)]
    tolerance = 1e-3 if backend == "torch" else 0.02
    with ThreadPoolExecutor(8) as pool:
        predictions = list(pool.map(gpu_model.predict, batches))
    close_fractions = [
        compute_match_rate(actual, model.predict(batch), tolerance)
        for actual, batch in zip(predictions, batches, strict=True)
    ]
    assert np.mean(close_fractions) >= 0.99


@needs_torch_gpu
def test_out_of_memory_raises_an_error_and_leaves_the_model_usable(checkpoint, model, rows):
    gpu_model = mmedge.load(checkpoint, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(mmedge.MmedgeError, match="ran out of memory"):
            gpu_model.predict(rows)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert compute_match_rate(gpu_model.predict(rows), model.predict(rows)) >= 0.995


@pytest.mark.parametrize("name", ["bundle", "gfun_bundle", "confu_bundle"])
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_every_stage_is_captured_and_replays_after_other_shapes(backend, name, request):
    skip_if_unavailable(backend)
    model = mmedge.load(request.getfixturevalue(name), backend, "cuda")
    rows = model.pipeline.generate_rows(np.random.default_rng(0), 70)
    initial_predictions = {size: model.predict(rows[:size]) for size in (1, 70, 3, 20, 64)}
    for size, expected in initial_predictions.items():
        assert compute_match_rate(model.predict(rows[:size]), expected, 1e-6) == 1
    if backend == "onnxruntime" and not supports_capture():
        return
    for name, branch_stream in model.pipeline.backend.streams.items():
        for entry in branch_stream._graph_cache.values():
            for launcher in entry.launchers.values():
                assert isinstance(getattr(launcher, "func", None), MethodType), name


@pytest.mark.parametrize(
    "body",
    [
        # Unequal splits copy their sizes from a host buffer that is freed after the run.
        "a, b = Split<axis = 1>(x, sizes) y = Concat<axis = 1>(b, a)",
        # NonZero reads its count on the host.
        "n = NonZero(x) f = Cast<to = 1>(n) z = ReduceMin(f) r = Gather<axis = 1>(x, order) "
        "y = Add(r, z)",
    ],
)
def test_an_uncapturable_onnx_runtime_stage_computes_correct_outputs(body, tmp_path):
    skip_if_unavailable("onnxruntime")
    source = f"""<ir_version: 10, opset_import: ["" : 18]>
        g (float[batch, 300] x) => (float[batch, 300] y)
        <int64[2] sizes = {{100, 200}}, int64[300] order = {{{ROTATED_INDICES}}}> {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(source), tmp_path / "g.onnx")
    x, y = (TensorEntry(name=name, dtype="float32", shape=["batch", 300]) for name in "xy")
    entry = StageEntry(inputs=[x], outputs=[y], limits={}, graphs={}, self_test="")
    with (gpu := Gpu(0)).push_context():
        executor = CudaExecutor("onnxruntime", gpu, [])
        executor.stages["g"] = OnnxRuntimeStage(tmp_path / "g.onnx", entry, executor.streams["g"])
    for seed, row_count in enumerate((2, 8, 2, 8, 1, 2)):
        values = 1 + np.random.default_rng(seed).random((row_count, 300), np.float32)
        with executor.open_session() as session:
            actual = session.fetch(session.run("g", {"x": values})["y"])
        np.testing.assert_array_equal(actual, np.roll(values, -100, axis=1))


@needs_torch_gpu
def test_fp32_stays_fp32_when_the_host_program_enables_tf32(checkpoint, rows):
    expected = mmedge.load(checkpoint, device="cuda").predict(rows)
    torch.set_float32_matmul_precision("high")
    try:
        actual = mmedge.load(checkpoint, device="cuda").predict(rows)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert compute_match_rate(actual, expected, 0) == 1


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_reports_no_errors(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer, of the CUDA toolkit, is not on the PATH")
    if Gpu(0).name == "CPU mock":
        pytest.skip("compute-sanitizer needs the real driver")
    # The bindings look up functions that the driver may lack, which is not an error.
    sanitizer_command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    sanitizer_command += ["--report-api-errors", "no"]
    keywords = "equals_the_reference or only_custom_kernels"
    test_command = [sys.executable, "-m", "pytest", "-qm", "gpu", "-k", keywords, __file__]
    process = subprocess.run([*sanitizer_command, *test_command], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
