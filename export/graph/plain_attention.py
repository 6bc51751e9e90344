"""Attention in opset 18 operators, in the form that TensorRT fuses into the fewest kernels."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from mmedge.export.graph.editing import (
    GraphEditor,
    PatternMismatchError,
    match_constant,
    match_consumer,
    match_producer,
    match_shape,
)
from mmedge.runtime.arrays import Array

_SWAP_HEADS = [0, 2, 1, 3]  # [B, T, heads, D] to [B, heads, T, D], and back.
_TRANSPOSE_KEYS = [0, 1, 3, 2]


def translate_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention` with only the query scaled.

    PyTorch's translation multiplies both Q and K by sqrt(scale), which TensorRT 10.7 miscompiles
    (NVIDIA/TensorRT#4333).
    """
    op: Any = opset18
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scaled_query = op.Mul(query, op.Constant(value=ir.tensor(scale, dtype=query.dtype)))
    scaled_query.shape, scaled_query.type = query.shape, ir.TensorType(query.dtype)
    if is_causal or enable_gqa or (attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL):
        return aten_scaled_dot_product_attention(
            scaled_query, key, value, attn_mask, dropout_p, is_causal, 1.0, enable_gqa
        )
    scores = op.MatMul(scaled_query, op.Transpose(key, perm=_TRANSPOSE_KEYS))
    scores = scores if attn_mask is None else op.Add(scores, attn_mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)


@dataclass(frozen=True)
class Projection:
    input: ir.Value  # [B, T, C]
    weight: Array  # [C, heads * D]
    bias: Array


@dataclass(frozen=True)
class AttentionMatch:
    """One multi-head attention in a graph. The query's projection includes the scale."""

    query: Projection
    key: Projection
    value: Projection
    head_count: int
    mask: ir.Value | None  # Additive.
    scores: ir.Node  # Q @ K^T
    context: ir.Node  # softmax(scores) @ V
    output: ir.Value  # [B, T, heads * D]


def find_attentions(graph: ir.Graph) -> Iterator[AttentionMatch]:
    """The attentions from `translate_attention` whose Q, K and V are outputs of linear layers."""
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        with suppress(PatternMismatchError):
            yield _match_attention(softmax)


def _match_attention(softmax: ir.Node) -> AttentionMatch:
    logits, mask = softmax.inputs[0], None
    with suppress(PatternMismatchError):
        logits, mask = match_producer(logits, "Add").inputs
    scores = match_producer(logits, "MatMul")
    context = match_consumer(softmax.outputs[0], "MatMul")
    merged = match_consumer(context.outputs[0], "Transpose", perm=_SWAP_HEADS)
    output = match_consumer(merged.outputs[0], "Reshape").outputs[0]
    unscaled, scale_value = match_producer(scores.inputs[0], "Mul").inputs
    query, scale = _match_projection(unscaled, _SWAP_HEADS), match_constant(scale_value, rank=0)
    key = _match_projection(scores.inputs[1], [_SWAP_HEADS[axis] for axis in _TRANSPOSE_KEYS])
    value = _match_projection(context.inputs[1], _SWAP_HEADS)
    head_count = match_shape(unscaled, rank=4)[1]
    widths = {len(query.bias), len(key.bias), len(value.bias), match_shape(output, rank=3)[2]}
    if not isinstance(head_count, int) or len(widths) > 1:
        raise PatternMismatchError
    query = replace(query, weight=query.weight * scale, bias=query.bias * scale)
    return AttentionMatch(query, key, value, head_count, mask, scores, context, output)


def _match_projection(heads: ir.Value | None, permutation: list[int]) -> Projection:
    split = match_producer(heads, "Transpose", perm=permutation).inputs[0]
    projected, bias = match_producer(split, "Reshape").inputs[0], None
    with suppress(PatternMismatchError):  # The optimizer removes a bias of zeros.
        projected, bias = match_producer(projected, "Add").inputs
    hidden, weight_value = match_producer(projected, "MatMul").inputs
    if hidden is None or match_shape(hidden, rank=3)[1] != match_shape(split, rank=4)[1]:
        raise PatternMismatchError
    weight = match_constant(weight_value, rank=2)
    zeros = np.zeros_like(weight[0])
    return Projection(hidden, weight, zeros if bias is None else match_constant(bias, rank=1))


def pack_projections(model: ir.Model) -> None:
    """In place: one MatMul for the projections of each input, with the scale in its weights.

    Splitting after the transpose leaves TensorRT one copy before each attention, instead of three.
    """
    editor = GraphEditor(model.graph, "packed")
    for attention in find_attentions(model.graph):
        scores, heads = attention.scores, list[ir.Value]()
        projections = attention.query, attention.key, attention.value
        for hidden, group in groupby(projections, lambda projection: projection.input):
            weights, biases = zip(*((p.weight, p.bias) for p in group), strict=True)
            count, head_size = len(weights), len(biases[0]) // attention.head_count
            shape = np.array([0, 0, count * attention.head_count, head_size])
            packed = editor.add_node(scores, "MatMul", [hidden, np.hstack(weights)])
            packed = editor.add_node(scores, "Add", [*packed, np.hstack(biases)])
            packed = editor.add_node(scores, "Reshape", [*packed, shape])
            packed = editor.add_node(scores, "Transpose", packed, perm=_SWAP_HEADS)
            if count > 1:
                packed = editor.add_node(
                    scores, "Split", packed, output_count=count, axis=1, num_outputs=count
                )
            heads += packed
        query, key, value = heads
        (key,) = editor.add_node(scores, "Transpose", [key], perm=_TRANSPOSE_KEYS)
        scores.replace_input_with(0, query)
        scores.replace_input_with(1, key)
        attention.context.replace_input_with(1, value)
    RemoveUnusedNodesPass()(model)
