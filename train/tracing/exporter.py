"""PyTorch's exporter, with a stage's names and dynamic axes."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from mmedge.runtime.arrays import Arrays
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.garbage_collection import pause_garbage_collection
from mmedge.train.stage import CPU, Stage, to_tensors
from mmedge.train.tracing.exporter_overhead import (
    omit_stack_traces,
    reuse_operator_registry,
    skip_inapplicable_rewrites,
)

# Opset 23 has the fused Attention that ONNX Runtime runs fastest on a CPU. TensorRT cannot build
# that operator in FP32, and both it and OpenVINO fuse the plain form themselves.
FUSED_OPSET, PLAIN_OPSET = 23, 18


@contextmanager
def configure_exporter(stage_name: str) -> Iterator[None]:
    """Silence the exporter's warnings, and raise its failure as a one-line MmedgeError."""
    for library in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with (
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),  # A failed trace prints its partial graph.
        pause_garbage_collection(),  # Tracing allocates millions of objects.
        reuse_operator_registry(),
        omit_stack_traces(),
        skip_inapplicable_rewrites(),
    ):
        try:
            yield
        except Exception as error:  # Tracing fails with whatever the module's code raises.
            cause: BaseException = error
            while cause.__cause__:  # The outer errors name only the exporter's step.
                cause = cause.__cause__
            reason = str(cause).strip().partition("\n")[0]
            raise MmedgeError(f"PyTorch cannot export the stage {stage_name}: {reason}") from error


def trace_stage(stage: Stage, example: Arrays) -> ExportedProgram:
    """Each dynamic axis of `example` must be longer than 1, or tracing specializes it."""
    inputs = to_tensors(example, CPU)
    arguments = tuple(inputs[name] for name in stage.inputs)
    shapes = torch.export.ShapesCollection()
    for name, axes in stage.inputs.items():
        shapes[inputs[name]] = dict.fromkeys(range(len(axes)), torch.export.Dim.DYNAMIC)
    return torch.export.export(
        stage, arguments, dynamic_shapes=shapes.dynamic_shapes(stage, arguments)
    )


def convert_to_onnx(
    stage: Stage, program: ExportedProgram, opset: int, translations: dict[Any, Any] | None = None
) -> ir.Model:
    exported = torch.onnx.export(
        program,
        opset_version=opset,
        input_names=list(stage.inputs),
        output_names=list(stage.outputs),
        custom_translation_table=translations,
        verbose=False,
    )
    assert exported is not None
    model: ir.Model = exported.model
    return model


def normalize_graph(graph: ir.Graph, stage: Stage) -> None:
    """Name the dynamic axes as `stage` does, and drop the stack traces, which hold local paths."""
    axis_names = {
        str(value.shape[i]): axis
        for value, axes in zip(graph.inputs, stage.inputs.values(), strict=True)
        for i, axis in enumerate(axes)
        if value.shape is not None
    }
    node_outputs = [value for node in graph for value in node.outputs]
    for value in node_outputs:  # Named after its operator, it may collide with an input or output.
        if value.name in (*stage.inputs, *stage.outputs) and not value.is_graph_output():
            value.name = f"{value.name}_inner"
    for value in (*graph.inputs, *node_outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [
                    dim if isinstance(dim, int) else axis_names.get(str(dim), dim)
                    for dim in value.shape
                ]
            )
    for element in (graph, *graph, *graph.inputs, *node_outputs):
        element.metadata_props.clear()
