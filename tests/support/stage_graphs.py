"""Runs and builds a single stage's graphs, without the rest of a bundle."""

import numpy as np
import onnx_ir as ir
import pytest

from mmedge.export.bundle.examples import StageCall
from mmedge.export.bundle.stage_writer import ExportableStage
from mmedge.export.graph.fp16_conversion import write_fp16_emulation
from mmedge.runtime.backends.cuda.tensorrt_builder import BuildTarget, build_engine
from mmedge.runtime.backends.cuda.tensorrt_profiles import Profile
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.bundle.manifest import StageEntry, TensorEntry
from mmedge.runtime.bundle.verification import TOLERANCE, compute_row_errors
from mmedge.train.torch_backend.backend import run_stage


def run_graph(model, inputs, directory):
    ir.save(model, directory / "graph.onnx")
    return create_cpu_backend({"graph": directory / "graph.onnx"}).run("graph", inputs)


def run_emulated(model, inputs, directory):
    ir.save(model, directory / "fp16.onnx")
    write_fp16_emulation(directory / "fp16.onnx", directory / "emulated.onnx")
    return create_cpu_backend({"graph": directory / "emulated.onnx"}).run("graph", inputs)


def check_stage_graphs(stage, example, test_inputs, directory):
    """Trace on `example`, and compare every graph with PyTorch. Returns the GPU's graph."""
    exportable = ExportableStage("stage", stage, StageCall(example, {}))
    gpu_precision = "fp16" if stage.supports_fp16 else "fp32"
    gpu_graph = exportable.build_graph("gpu", gpu_precision, "tensorrt")
    graphs = [(exportable.build_graph("cpu", "fp32", "onnxruntime"), run_graph, "fp32")]
    if stage.supports_fp16:
        graphs.append((gpu_graph, run_emulated, "fp16"))
        graphs.append((exportable.build_onnxruntime_gpu_graph(), run_emulated, "fp16"))
    for inputs in test_inputs:
        expected = run_stage(stage, inputs)
        for model, run, precision in graphs:
            errors = compute_row_errors(run(model, inputs, directory), expected)
            assert errors.max() <= TOLERANCE[precision]
    return gpu_graph


def check_engine_builds(model, stage, example, directory):
    """Build with TensorRT-RTX, for one profile in which every dynamic axis is from 1 to 16."""
    inputs = [
        TensorEntry(
            name=name,
            dtype=example[name].dtype.name,
            shape=[*axes, *np.shape(example[name])[len(axes) :]],
        )
        for name, axes in stage.inputs.items()
    ]
    sizes = {axis: 16 for axes in stage.inputs.values() for axis in axes}
    ir.save(model, directory / "gpu.onnx")
    engine = build_engine(
        pytest.importorskip("tensorrt_rtx"),
        directory / "gpu.onnx",
        StageEntry.model_construct(inputs=inputs),
        [Profile(sizes, sizes)],
        BuildTarget("test", "sm_89", 8 << 30),
    )
    assert len(engine) > 1000
