"""Adapts the fused Attention and RotaryEmbedding operators to ONNX Runtime's CPU kernels."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, RemoveUnusedNodesPass

from mmedge.export.graph.editing import GraphEditor


def adapt_attention(model: ir.Model) -> None:
    """In place. The outputs do not change."""
    for node in [node for node in model.graph if node.op_type == "Attention"]:
        query_axis = 1 if _absorb_head_split(node) else 2
        if len(node.inputs) > 3 and node.inputs[3] is not None:
            _expand_mask(model.graph, node, query_axis)
    for node in [node for node in model.graph if node.op_type == "RotaryEmbedding"]:
        if len(node.inputs) == 3:  # With no position ids, the tables are [B or 1, T, D / 2].
            _expand_rotary_tables(model.graph, node)
    RemoveUnusedNodesPass()(model)
    CommonSubexpressionEliminationPass()(model)


def _find_unsplit_input(value: ir.Value | None) -> ir.Value | None:
    """The [B, T, C] value that was reshaped and transposed into this [B, heads, T, C / heads]."""
    for operator in ("Transpose", "Reshape"):
        producer = value.producer() if value else None
        if producer is None or not _is_head_layout_change(producer, operator):
            return None
        value = producer.inputs[0]
    return value if value and value.shape and len(value.shape) == 3 else None


def _is_head_layout_change(node: ir.Node, operator: str) -> bool:
    """`operator` is Reshape or Transpose. A Transpose must swap the head and sequence axes."""
    if node.op_type != operator:
        return False
    return operator != "Transpose" or list(node.attributes["perm"].value) == [0, 2, 1, 3]


def _absorb_head_split(node: ir.Node) -> bool:
    """Given [B, T, C], the kernel strides over the heads itself, which saves four copies."""
    unsplit = [_find_unsplit_input(value) for value in node.inputs[:3]]
    output = node.outputs[0]
    for operator in ("Transpose", "Reshape"):
        consumers = output.consumers()
        if len(consumers) != 1 or not _is_head_layout_change(consumers[0], operator):
            return False
        output = consumers[0].outputs[0]
    if None in unsplit or output.shape is None or len(output.shape) != 3:
        return False
    for attribute, split in zip(("q_num_heads", "kv_num_heads"), node.inputs, strict=False):
        assert split is not None and split.shape is not None
        node.attributes[attribute] = ir.AttrInt64(attribute, int(str(split.shape[1])))
    for i, value in enumerate(unsplit):
        node.replace_input_with(i, value)
    node.outputs[0].shape = output.shape
    output.replace_all_uses_with(node.outputs[0])
    return True


def _expand_mask(graph: ir.Graph, node: ir.Node, query_axis: int) -> None:
    """The kernel does not broadcast a mask over the queries."""
    one = ir.node("Constant", [], {"value": ir.tensor(np.ones(1, np.int64))})
    query_count = ir.node("Shape", node.inputs[:1], {"start": query_axis, "end": query_axis + 1})
    shape = ir.node("Concat", [*query_count.outputs, *one.outputs], {"axis": 0})
    mask = ir.node("Expand", [node.inputs[3], *shape.outputs])
    for new_node in (one, query_count, shape, mask):
        new_node.outputs[0].name = f"{node.name}_mask_{new_node.op_type}"
        graph.insert_before(node, new_node)
    node.replace_input_with(3, mask.outputs[0])


def _expand_rotary_tables(graph: ir.Graph, node: ir.Node) -> None:
    """The kernel does not broadcast the cosines and sines over the batch."""
    editor, int64 = GraphEditor(graph, f"{node.name}_tables"), ir.DataType.INT64
    batch_size = editor.add_node(node, "Shape", node.inputs[:1], int64, end=1)
    shape = editor.add_node(node, "Concat", [*batch_size, np.ones(2, np.int64)], int64, axis=0)
    for i in (1, 2):
        node.replace_input_with(i, *editor.add_node(node, "Expand", [node.inputs[i], *shape]))
