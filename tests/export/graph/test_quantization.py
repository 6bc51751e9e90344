import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from mmedge.export.bundle.examples import StageCall
from mmedge.export.bundle.stage_writer import ExportableStage
from mmedge.export.graph.fp16_conversion import write_fp16_emulation
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.backends.openvino_cpu import create_openvino_backend
from mmedge.train.stage import Stage


class OutlierStage(Stage):
    """Two channels have a hundred times the range of the rest, and a mean far from zero."""

    outputs = ("y",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inputs = {"x": ("batch", "length")}
        self.first, self.last = nn.LayerNorm(64), nn.LayerNorm(64)
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64, bias=False)
        self.requires_grad_(False).eval()
        self.first.weight[:2], self.first.bias[:2] = 100, 300
        self.up.weight[:, :2] /= 100

    def forward(self, x):
        return (self.last(self.down(torch.relu(self.up(self.first(x))))),)


def make_inputs(seed, row_count):
    return {"x": np.random.default_rng(seed).normal(size=(row_count, 24, 64)).astype(np.float32)}


@pytest.fixture(scope="module")
def exportable():
    exportable_stage = ExportableStage("s", OutlierStage(), StageCall(make_inputs(0, 2), {}))
    exportable_stage.calibration_inputs = [make_inputs(1, 64)]
    return exportable_stage


@pytest.mark.parametrize("backend_name", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.03), ("bf16", 0.02)])
def test_quantization_tolerates_outlier_channels_in_any_batch(
    exportable, backend_name, precision, tolerance, tmp_path
):
    ir.save(exportable.build_graph("cpu", precision, backend_name), tmp_path / "s.onnx")
    graphs = {"s": tmp_path / "s.onnx"}
    backend = create_cpu_backend(graphs)
    if backend_name == "openvino":
        backend = create_openvino_backend(graphs, {"s": precision})
    x = make_inputs(2, 9)["x"]
    actual, expected = backend.run("s", {"x": x})["y"], exportable.stage(torch.tensor(x))[0].numpy()
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < tolerance
    np.testing.assert_allclose(backend.run("s", {"x": x[4:5]})["y"], actual[4:5], atol=1e-5)


@pytest.mark.parametrize(
    ("target", "max_weight", "zero_point"), [("cpu", 63, 128), ("gpu", 127, 0)]
)
def test_weights_cannot_saturate_on_a_cpu_and_a_gpu_gets_no_zero_point(
    exportable, target, max_weight, zero_point
):
    exportable.build_graph("gpu", "fp16", "tensorrt")  # Must not affect the next graph.
    model = exportable.build_graph(target, "int8", "onnxruntime")
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    graph = model.graph
    matmuls = [node for node in graph if node.op_type == "MatMul"]
    assert len(matmuls) == 2
    for activation, weight in ([value.producer() for value in node.inputs] for node in matmuls):
        assert activation.op_type == weight.op_type == "DequantizeLinear"
        assert activation.inputs[2].const_value.numpy() == zero_point
        assert np.abs(weight.inputs[0].const_value.numpy()).max() == max_weight
        assert not weight.inputs[2].const_value.numpy().any()
        scale_type = ir.DataType.FLOAT16 if target == "gpu" else ir.DataType.FLOAT
        assert activation.inputs[1].dtype == weight.inputs[1].dtype == scale_type


def test_int8_with_fp16_scales_tolerates_outlier_channels(exportable, tmp_path):
    ir.save(exportable.build_graph("gpu", "int8", "tensorrt"), tmp_path / "s.onnx")
    write_fp16_emulation(tmp_path / "s.onnx", tmp_path / "emulated.onnx")
    x = make_inputs(2, 9)["x"]
    actual = create_cpu_backend({"s": tmp_path / "emulated.onnx"}).run("s", {"x": x})["y"]
    expected = exportable.stage(torch.tensor(x))[0].numpy()
    assert 1e-3 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.03
