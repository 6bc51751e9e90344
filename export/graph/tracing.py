"""Traces a stage's module into ONNX graphs that keep its dynamic axes."""

from functools import cached_property
from typing import Any

import onnx_ir as ir
import torch

from mmedge.export.graph.fused_attention import adapt_attention
from mmedge.export.graph.plain_attention import translate_attention
from mmedge.runtime.arrays import Arrays
from mmedge.train.stage import Stage
from mmedge.train.tracing.exporter import (
    PLAIN_OPSET,
    configure_exporter,
    convert_to_onnx,
    normalize_graph,
    trace_stage,
)

_PLAIN_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.scaled_dot_product_attention.default: translate_attention
}


class StageTrace:
    """Each dynamic axis of `example` must be longer than 1, or tracing specializes it."""

    def __init__(self, name: str, stage: Stage, example: Arrays) -> None:
        self._name, self._stage, self._example = name, stage, example
        self._models: dict[int, ir.Model] = {}

    def build_model(self, opset: int) -> ir.Model:
        """A copy that the caller may rewrite. Copies share their weights."""
        if opset not in self._models:
            self._models[opset] = self._export_model(opset)
        return self._models[opset].clone()

    def _export_model(self, opset: int) -> ir.Model:
        translations = _PLAIN_TRANSLATIONS if opset == PLAIN_OPSET else None
        with configure_exporter(self._name):
            model = convert_to_onnx(self._stage, self._program, opset, translations)
            adapt_attention(model)
            _read_shapes_after_cast(model.graph)
        normalize_graph(model.graph, self._stage)
        return model

    @cached_property
    def _program(self) -> torch.export.ExportedProgram:
        return trace_stage(self._stage, self._example)


def _read_shapes_after_cast(graph: ir.Graph) -> None:
    """TensorRT allows only Cast and Identity on a uint8 input, so Shape reads the cast's output."""
    for value in (value for value in graph.inputs if value.dtype == ir.DataType.UINT8):
        cast = next(node for node in value.consumers() if node.op_type == "Cast")
        for node in (node for node in value.consumers() if node.op_type == "Shape"):
            node.replace_input_with(0, cast.outputs[0])
    graph.sort()
