"""Every check, on every model of `MODEL_CASES` and every backend that runs on a CPU."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import mmedge
from mmedge.runtime.backends.bucket_limits import GPU_BUCKET_LIMIT
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.pipeline import Pipeline
from tests.conformance import checks
from tests.conformance.cases import MODEL_CASES
from tests.support.engines import build_all_engines
from tests.support.predictions import compute_match_rate

BUNDLE_BACKENDS = "onnxruntime", "openvino"
on_every_backend = pytest.mark.parametrize("backend", ["torch", *BUNDLE_BACKENDS])
load_once = cache(mmedge.load)


@pytest.fixture(params=MODEL_CASES)
def case(request):
    return MODEL_CASES[request.param]


@pytest.fixture
def data(case, request):
    return case.load_data(request.getfixturevalue)


@pytest.fixture
def bundle_directory(case, request):
    return request.getfixturevalue(case.bundle_fixture)


@pytest.fixture
def load_model(case, request):
    def load(backend):
        fixture = case.checkpoint_fixture if backend == "torch" else case.bundle_fixture
        model = load_once(request.getfixturevalue(fixture), backend, "cpu")
        assert model.backend == backend
        return model

    return load


@on_every_backend
def test_batch_size_changes_no_prediction(load_model, backend, data):
    checks.check_batch_size(load_model(backend), data)


@on_every_backend
def test_row_and_column_order_change_no_prediction(load_model, backend, data):
    checks.check_row_and_column_order(load_model(backend), data)


@on_every_backend
def test_padding_changes_no_prediction(load_model, backend):
    checks.check_padding(load_model(backend))


@on_every_backend
def test_any_input_may_be_missing(load_model, backend, data):
    checks.check_missing_input(load_model(backend), data)


@on_every_backend
def test_a_copied_directory_loads_and_predicts_the_same(load_model, backend, data, tmp_path):
    checks.check_save_and_load(load_model(backend), data, tmp_path / "copy")


@pytest.mark.parametrize("backend", BUNDLE_BACKENDS)
def test_the_bundle_agrees_with_the_checkpoint(load_model, backend, data):
    model, reference = load_model(backend), load_model("torch")
    checks.check_predictions_agree(model, reference, data)
    checks.check_embeddings_agree(model, reference, data.take(range(90)))


def test_the_bundle_backends_agree(load_model, data):
    data.assert_match(*(data.predict(load_model(backend)) for backend in BUNDLE_BACKENDS))


def test_gpu_buckets_and_concurrent_calls_change_no_prediction(load_model):
    model = load_model("torch")
    backend = replace(model.pipeline.backend, bucket_limit=GPU_BUCKET_LIMIT, max_concurrency=2)
    gpu_like = mmedge.Model(model.directory, Pipeline(model.spec, model.directory, backend))
    rows = model.pipeline.generate_rows(np.random.default_rng(0), 40) * 2
    assert compute_match_rate(gpu_like.predict(rows, batch_size=7), model.predict(rows), 1e-4) == 1


def test_tensorrt_builds_every_stage(case, bundle_directory):
    assert build_all_engines(bundle_directory) == case.stage_count


def test_gpu_graphs_avoid_patterns_that_tensorrt_does_not_document(bundle_directory):
    for path in bundle_directory.glob("*.gpu.onnx"):
        for node in ir.load(path).graph:
            input_types = {value.dtype for value in node.inputs if value}
            assert node.domain == "", path.name
            assert node.op_type == "Cast" or ir.DataType.UINT8 not in input_types, path.name
            assert node.op_type != "Equal" or ir.DataType.BOOL not in input_types, path.name
            if node.op_type == "MatMul" and "encoder" in path.name:
                operands = [producer.op_type for producer in node.predecessors()]
                assert operands != ["Mul", "Mul"], f"{path.name} scales both Q and K"


def test_weights_are_external_data(bundle_directory):
    """A protobuf file cannot exceed 2 GB."""
    for name in read_manifest(bundle_directory).stages:
        graph = onnx.load(bundle_directory / f"{name}.cpu.onnx", load_external_data=False).graph
        assert max((len(tensor.raw_data) for tensor in graph.initializer), default=0) <= 4096
