"""Writes one stage into a bundle: its graphs, its kernel's parameters and its self-test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from mmedge.export.bundle.examples import StageCall
from mmedge.export.graph.fp16_conversion import convert_to_fp16
from mmedge.export.graph.onnxruntime_fusion import fuse_for_onnxruntime
from mmedge.export.graph.plain_attention import pack_projections
from mmedge.export.graph.quantization import (
    ChannelStatistics,
    collect_channel_statistics,
    quantize_to_int8,
    store_weights_in_bf16,
)
from mmedge.export.graph.tracing import StageTrace
from mmedge.export.graph.weight_files import save_graphs
from mmedge.runtime.arrays import Arrays
from mmedge.runtime.backends.bucket_limits import GPU_BUCKET_LIMIT
from mmedge.runtime.bundle.manifest import (
    GraphEntry,
    KernelEntry,
    Precision,
    StageEntry,
    Target,
    TensorEntry,
)
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.bundle.verification import save_self_test
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.pipeline import MAX_BATCH_SIZE
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.runtime.preprocessing.frames import FRAME_PAD_MULTIPLE
from mmedge.runtime.preprocessing.image import VIDEO_FRAME_COUNT
from mmedge.runtime.preprocessing.signal import SignalRecipe
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.runtime.preprocessing.tfidf import MAX_TERMS
from mmedge.train.stage import Stage
from mmedge.train.tracing.exporter import FUSED_OPSET, PLAIN_OPSET


class ExportableStage:
    """A stage that is traced once, and then builds a graph at any precision."""

    def __init__(self, name: str, stage: Stage, example: StageCall) -> None:
        self.stage, self.example = stage, example
        self.calibration_inputs: Sequence[Arrays] = ()  # INT8 scales are fitted to these.
        self._trace = StageTrace(name, stage, example.inputs)
        self._statistics_by_opset: dict[int, list[ChannelStatistics]] = {}

    def build_graph(self, target: Target, precision: Precision, backend: str) -> ir.Model:
        """A graph of standard operators. `backend` matters only for the `cpu` target."""
        is_fused = self.stage.supports_fp16 and (target, backend) == ("cpu", "onnxruntime")
        opset = FUSED_OPSET if is_fused else PLAIN_OPSET
        model, fp32_nodes = self._trace.build_model(opset), set()
        if target == "gpu":
            pack_projections(model)
        if precision == "int8":
            if opset not in self._statistics_by_opset:
                inputs = [*self.calibration_inputs, self.example.inputs]
                self._statistics_by_opset[opset] = collect_channel_statistics(model, inputs)
            fp32_nodes = quantize_to_int8(model, self._statistics_by_opset[opset], target)
            if not fp32_nodes:
                raise MmedgeError("No MatMul of the stage is accurate enough in INT8.")
        if precision == "bf16":
            store_weights_in_bf16(model)
        if target == "gpu" and precision != "fp32":
            convert_to_fp16(model, fp32_nodes)
        return model

    def build_onnxruntime_gpu_graph(self) -> ir.Model:
        """FP16 even for an INT8 plan, whose MatMuls the CUDA provider would compute in floats."""
        model = self._trace.build_model(PLAIN_OPSET)
        fuse_for_onnxruntime(model)
        convert_to_fp16(model)
        return model


@dataclass(frozen=True)
class BundleSpec:
    """What to write into a bundle: the stages, and their precision on each target."""

    spec: ModelSpec
    stages: Mapping[str, ExportableStage]
    precisions: Mapping[Target, Mapping[str, Precision]]  # Unlisted stages are in FP32.
    cpu_backend: str = "onnxruntime"  # The `cpu` graphs are optimized for it.
    unfused_stages: frozenset[str] = frozenset()  # They get no graph for ONNX Runtime on a GPU.


def write_stage(directory: Path, bundle_spec: BundleSpec, name: str) -> StageEntry:
    exportable = bundle_spec.stages[name]
    stage, example = exportable.stage, exportable.example
    graphs: dict[Target, GraphEntry] = {}
    onnxruntime_gpu_graph, fused_file = None, f"{name}.gpu.onnxruntime.onnx"
    for target, precisions in bundle_spec.precisions.items():
        precision, graph_file = precisions.get(name, "fp32"), f"{name}.{target}.onnx"
        models = {graph_file: exportable.build_graph(target, precision, bundle_spec.cpu_backend)}
        if target == "gpu" and precision != "fp32" and name not in bundle_spec.unfused_stages:
            models[fused_file] = exportable.build_onnxruntime_gpu_graph()
        weight_files = save_graphs(directory, models, f"{graph_file}.data")
        graphs[target] = GraphEntry(files=[graph_file, *weight_files], precision=precision)
        if fused_file in models:
            onnxruntime_gpu_graph = GraphEntry(files=[fused_file, *weight_files], precision="fp16")
    kernel = None
    if kernel_source := stage.get_cuda_kernel():
        kernel_name = kernel_source[0]
        parameters: dict[str, Any] = kernel_source[1]
        kernel = KernelEntry.model_validate(
            {"name": kernel_name, "parameters": f"{name}.kernel.npz"}
        )
        np.savez(directory / kernel.parameters, **parameters)
    save_self_test(directory / f"{name}.test.npz", example.inputs, example.outputs)
    output_axes = list(stage.inputs.values())[-1][:1]  # Outputs share the last input's first axis.
    return StageEntry(
        inputs=[
            _describe_tensor(tensor, example.inputs[tensor], axes)
            for tensor, axes in stage.inputs.items()
        ],
        outputs=[
            _describe_tensor(tensor, example.outputs[tensor], output_axes)
            for tensor in stage.outputs
        ],
        limits=_get_axis_limits(bundle_spec.spec, name, stage, example),
        graphs=graphs,
        onnxruntime_gpu_graph=onnxruntime_gpu_graph,
        kernel=kernel,
        self_test=f"{name}.test.npz",
    )


def _describe_tensor(name: str, array: Any, axes: Sequence[str]) -> TensorEntry:
    return TensorEntry(name=name, dtype=array.dtype.name, shape=[*axes, *array.shape[len(axes) :]])


def _get_axis_limits(
    spec: ModelSpec, name: str, stage: Stage, example: StageCall
) -> dict[str, int]:
    """The maximum of each dynamic axis. A head runs on a row batch, other stages on a bucket."""
    limits = {"batch": GPU_BUCKET_LIMIT.max_rows, "terms": MAX_TERMS, "frames": VIDEO_FRAME_COUNT}
    for branch in spec.branches:
        if name == branch.stages[0] and isinstance(branch.recipe, TextRecipe):
            limits["length"] = max(branch.recipe.max_tokens, example.inputs["tokens"].shape[1])
        if name == branch.stages[0] and isinstance(branch.recipe, AudioRecipe | SignalRecipe):
            limits["steps"] = branch.recipe.max_frames + FRAME_PAD_MULTIPLE
    return {
        axis: limits.get(axis, MAX_BATCH_SIZE) for axes in stage.inputs.values() for axis in axes
    }
