"""FP16 graphs, with the precision written into the graph as TensorRT requires."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_FP16_MAX = float(np.finfo(np.float16).max)

# Other operators stay in FP32, including LayerNorm, softmax and every reduction.
_FP16_OPERATORS = {
    *("MatMul", "Gemm", "Conv", "Add", "Mul", "Div", "Erf", "Tanh", "Sigmoid", "Relu"),
    *("Gather", "Reshape", "Transpose", "Slice", "Concat", "Expand", "Squeeze", "Unsqueeze"),
    *("Split", "QuantizeLinear", "DequantizeLinear"),
    # ONNX Runtime's own operators, which accumulate in FP32.
    *("Attention", "MultiHeadAttention", "SkipLayerNormalization", "Gelu", "BiasGelu", "FastGelu"),
}


def _create_cast(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Node:
    output = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[output], name=f"{name}_cast")


def find_fp32_nodes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that are cheap in FP32 and would lose the most accuracy in FP16.

    They are the residual additions, whose values are the largest, and every node from the last
    LayerNorm on: the few tokens that remain there decide the compressor's edge matching.
    """
    nodes = list(graph)
    norms = [node for node in nodes if node.op_type.endswith("LayerNormalization")]
    if not norms:
        return set()
    plain_norms = (norm for norm in norms if norm.op_type == "LayerNormalization")
    residual_adds = {
        node for norm in plain_norms for node in norm.predecessors() if node.op_type == "Add"
    }
    return residual_adds.union(nodes[nodes.index(norms[-1]) :])


def convert_to_fp16(model: ir.Model, extra_fp32_nodes: Iterable[ir.Node] = ()) -> None:
    """In place. Inputs, outputs and `extra_fp32_nodes` keep their types."""
    graph = model.graph
    float_values = {
        v for node in graph for v in (*node.inputs, *node.outputs) if v and v.dtype == FLOAT
    }
    converted: dict[ir.Value, ir.Value] = {}  # Each value's copy in the other precision.

    def convert_value(value: ir.Value, dtype: ir.DataType, consumer: ir.Node) -> ir.Value:
        if value not in converted:
            name = f"{value.name}_{dtype.short_name()}"
            if value.is_initializer() and value.const_value is not None:
                # Clipping keeps a mask constant of -3e38 from becoming an infinity.
                clipped = value.const_value.numpy().clip(-_FP16_MAX, _FP16_MAX)
                tensor = ir.tensor(np.asarray(clipped, np.float16))
                converted[value] = ir.val(name, HALF, value.shape, const_value=tensor)
                graph.register_initializer(converted[value])
            else:
                cast = _create_cast(value, dtype, name)
                graph.insert_before(consumer, cast)
                converted[value] = cast.outputs[0]
        return converted[value]

    fp32_nodes = find_fp32_nodes(graph).union(extra_fp32_nodes)
    for node in list(graph):
        if node.op_type == "Shape":
            continue
        dtype = HALF if node.op_type in _FP16_OPERATORS and node not in fp32_nodes else FLOAT
        for i, value in enumerate(node.inputs):
            if value is not None and value in float_values and value.dtype != dtype:
                node.replace_input_with(i, convert_value(value, dtype, node))
        for value in float_values.intersection(node.outputs):
            value.type = ir.TensorType(dtype)  # The old object is shared with the graph's clones.
    for i, value in enumerate(graph.outputs):
        if value.dtype == HALF:
            name, value.name = str(value.name), f"{value.name}_half"
            cast = _create_cast(value, FLOAT, name)
            graph.append(cast)
            graph.outputs[i] = cast.outputs[0]
    RemoveUnusedNodesPass()(model)


def write_fp16_emulation(source: Path, destination: Path) -> None:
    """Write a graph that a CPU runs as a GPU would run `source`: each FP16 result is rounded.

    Given an FP16 graph itself, ONNX Runtime on a CPU computes in FP32 from end to end, which
    hides both rounding error and overflow.
    """
    model = ir.load(source)
    graph = model.graph
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype == HALF:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32))
            value.dtype = FLOAT
    for node in list(graph):
        for value in (value for value in node.outputs if value.dtype == HALF):
            value.dtype = FLOAT
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", int(FLOAT))
            uses = list(value.uses())
            downcast = _create_cast(value, HALF, f"{value.name}_down")
            upcast = _create_cast(downcast.outputs[0], FLOAT, f"{value.name}_up")
            graph.insert_after(node, [downcast, upcast])
            for consumer, i in uses:
                consumer.replace_input_with(i, upcast.outputs[0])
    ir.save(model, destination, external_data=f"{destination.name}.data")
