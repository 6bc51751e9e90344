import json
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import mmedge
from mmedge.export.bundle import stage_writer
from mmedge.export.graph.fp16_conversion import convert_to_fp16, write_fp16_emulation
from mmedge.export.graph.tracing import StageTrace
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.bundle.data_splits import DataSplits
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.train.encoders.stack import TransformerStack
from tests.conformance.checks import CheckData, check_predictions_agree

NUMERIC_ROWS = [{"x": i * 0.37, "y": i > 30} for i in range(60)]


def test_the_manifest_states_the_precision_that_each_graph_has(bundle):
    manifest, fp16_files = read_manifest(bundle), []
    for stage in manifest.stages.values():
        for graph in stage.graphs.values():
            path = bundle / graph.files[0]
            onnx.checker.check_model(path, full_check=True)
            nodes = list(ir.load(path).graph)
            fp16_ops = {
                node.op_type for node in nodes if node.outputs[0].dtype == ir.DataType.FLOAT16
            }
            assert ("MatMul" in fp16_ops) == (graph.precision == "fp16")
            assert not fp16_ops & {"LayerNormalization", "Softmax"}
            assert nodes[-1].op_type != "Cast"  # The matching's input was never rounded to FP16.
            fp16_files += [path.name] if fp16_ops else []
    assert fp16_files == ["text_encoder.gpu.onnx", "image0_encoder.gpu.onnx"]
    assert [(check.precision, check.rows) for check in manifest.verification] == [
        ("fp32", 400),
        ("fp16", 400),
        ("fp16", 400),  # Fused for ONNX Runtime.
    ]


def test_cpu_encoders_have_fused_attention_and_no_adapters(bundle):
    graph = ir.load(bundle / "text_encoder.cpu.onnx").graph
    operators = [node.op_type for node in graph]
    assert operators.count("Attention") == 2 and "Transpose" not in operators
    assert not any("adapter" in name for name in graph.initializers)


def test_a_bundle_contains_no_user_text_category_label_or_path(bundle, rows, parcels):
    content = b"".join(file.read_bytes() for file in bundle.iterdir())
    notes = {row["note"] for row in rows}
    for private_text in (*notes, "harbour", "photos/", str(parcels.parent), "site-packages"):
        assert private_text.encode() not in content
    splits = DataSplits.load(bundle)
    assert splits.indexes[0].bucket_width > 1 and not splits.digest


def test_one_modality_alone_exports(text_checkpoint, text_rows, rows, tmp_path):
    bundle = mmedge.export_bundle(text_checkpoint, tmp_path / "b", data=text_rows, device="cpu")
    model, reference = (mmedge.load(path, device="cpu") for path in (bundle, text_checkpoint))
    check_predictions_agree(model, reference, CheckData(rows[80:120]))
    assert read_manifest(bundle).stages["text_encoder"].graphs["gpu"].precision == "fp16"


def test_a_graph_that_disagrees_leaves_no_bundle(tmp_path, monkeypatch):
    checkpoint = mmedge.train_model(NUMERIC_ROWS, tmp_path / "c", label="y", epochs=1)

    def trace_with_shifted_head(name, stage, example):
        if name == "head":
            stage.shift += torch.tensor([0.1, 0.0])
        return StageTrace(name, stage, example)

    monkeypatch.setattr(stage_writer, "StageTrace", trace_with_shifted_head)
    with pytest.raises(mmedge.MmedgeError, match="no bundle was written: head is off"):
        mmedge.export_bundle(checkpoint, tmp_path / "b", data=NUMERIC_ROWS)
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


def test_a_graph_that_is_correct_only_at_the_traced_batch_size_is_rejected(tmp_path, monkeypatch):
    checkpoint = mmedge.train_model(NUMERIC_ROWS, tmp_path / "c", label="y", epochs=1)
    original = StageTrace.build_model

    def trace_with_constant_batch_size(trace, opset):
        if trace._name != "head":
            return original(trace, opset)
        traced_batch_size = len(trace._example["tabular_index"])

        def scale_by_batch_size(module, inputs, outputs):
            return (outputs[0] * torch.ones_like(outputs[0][:, 0]).sum() / traced_batch_size,)

        with trace._stage.register_forward_hook(scale_by_batch_size):
            return original(trace, opset)

    monkeypatch.setattr(StageTrace, "build_model", trace_with_constant_batch_size)
    with pytest.raises(mmedge.MmedgeError, match="no bundle was written: head is off"):
        mmedge.export_bundle(checkpoint, tmp_path / "b", data=NUMERIC_ROWS, target="cpu")


def test_a_stage_that_overflows_in_fp16_stays_in_fp32(
    text_checkpoint, text_rows, tmp_path, monkeypatch
):
    original = TransformerStack.project_embeddings

    def project_with_overflow(*args):
        hidden = original(*args)
        return (torch.relu(hidden * 5e4) - torch.relu(hidden * -5e4)) / 5e4

    monkeypatch.setattr(TransformerStack, "project_embeddings", project_with_overflow)
    export = partial(
        mmedge.export_bundle, text_checkpoint, tmp_path / "b", data=text_rows, target="gpu"
    )
    with pytest.raises(mmedge.MmedgeError, match="Leave out --precision fp16"):
        export(precision="fp16")
    bundle = export()
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert manifest["stages"]["text_encoder"]["graphs"]["gpu"]["precision"] == "fp32"
    with pytest.raises(mmedge.MmedgeError, match="no cpu graphs"):
        mmedge.load(bundle, device="cpu")


def test_emulation_rounds_as_fp16_does_and_a_mask_constant_stays_finite(tmp_path):
    source = """<ir_version: 10, opset_import: ["" : 18]>
        g (float[N] x) => (float[N] y, float[N] z) <float[1] mask = {-3e38}, float[N] square> {
            square = Mul(x, x)
            y = Div(square, x)
            z = Mul(mask, x)
        }"""
    model = ir.from_proto(onnx.parser.parse_model(source))
    convert_to_fp16(model)
    ir.save(model, tmp_path / "half.onnx")
    write_fp16_emulation(tmp_path / "half.onnx", tmp_path / "rounded.onnx")
    x = np.array([0.1234567, 1, 300], np.float32)
    outputs = create_cpu_backend({"g": tmp_path / "rounded.onnx"}).run("g", {"x": x})
    x_fp16 = x.astype(np.float16)
    assert outputs["y"].tolist() == [x_fp16[0] * x_fp16[0] / x_fp16[0], 1, np.inf]
    assert outputs["z"][1] == -65504
