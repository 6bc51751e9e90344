"""Rewrites an encoder with ONNX Runtime's own operators, which its CUDA provider runs fused.

TensorRT fuses standard operators by itself. ONNX Runtime would launch a kernel for each one.
"""

from contextlib import suppress

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter.ort_fusions.bias_gelu import fuse_bias_gelu
from onnxscript.rewriter.ort_fusions.erfgelu import fuse_erfgelu
from onnxscript.rewriter.ort_fusions.gelu import fuse_gelu
from onnxscript.rewriter.ort_fusions.skip_normalization import fuse_skip_layer_normalization

from mmedge.export.graph.editing import (
    GraphEditor,
    PatternMismatchError,
    match_constant,
    match_producer,
    match_shape,
)
from mmedge.export.graph.fp16_conversion import find_fp32_nodes
from mmedge.export.graph.plain_attention import AttentionMatch, find_attentions
from mmedge.runtime.arrays import Array
from mmedge.train.encoders.prompted import MASK_VALUE

_HEAD_SIZE_MULTIPLE = 8  # The flash and memory-efficient kernels support no other head size.
_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64


def fuse_for_onnxruntime(model: ir.Model) -> None:
    """In place, on an FP32 graph of standard operators."""
    editor, length_masks = GraphEditor(model.graph, "fused"), dict[object, ir.Value]()
    fp32_nodes = find_fp32_nodes(model.graph)  # The FP32 kernel misreads the length mask.
    for attention in find_attentions(model.graph):
        if attention.context not in fp32_nodes:
            with suppress(PatternMismatchError):
                _fuse_attention(editor, attention, length_masks)
    RemoveUnusedNodesPass()(model)
    for fuse in (fuse_erfgelu, fuse_gelu, fuse_bias_gelu, fuse_skip_layer_normalization):
        fuse(model)
    for node in (node for node in model.graph if node.op_type == "SkipLayerNormalization"):
        for output in (output for output in node.outputs[1:] if not output.uses()):
            output.name, output.type = "", None  # An unnamed output is not computed.
    RemoveUnusedNodesPass()(model)


def _fuse_attention(
    editor: GraphEditor, attention: AttentionMatch, length_masks: dict[object, ir.Value]
) -> None:
    """Layers with the same mask and sequence lengths share one entry of `length_masks`."""
    before, projections = attention.context, (attention.query, attention.key, attention.value)
    if len(attention.query.bias) // attention.head_count % _HEAD_SIZE_MULTIPLE:
        raise PatternMismatchError
    mask_key = attention.mask, *(str(match_shape(p.input, rank=3)[1]) for p in projections)
    if attention.mask and mask_key not in length_masks:
        length_masks[mask_key] = _add_length_mask(editor, attention)
    bias = np.hstack([projection.bias for projection in projections])
    inputs: list[ir.Value | Array]
    if len({projection.input for projection in projections}) == 1:
        weight = np.hstack([projection.weight for projection in projections])
        operator, inputs = "Attention", [attention.query.input, weight]
    else:
        operator = "MultiHeadAttention"
        inputs = [editor.add_node(before, "MatMul", [p.input, p.weight])[0] for p in projections]
    (output,) = editor.add_node(
        before,
        f"com.microsoft::{operator}",
        [*inputs, bias, length_masks.get(mask_key)],
        num_heads=attention.head_count,
        scale=1.0,
    )
    output.shape = attention.output.shape
    attention.output.replace_all_uses_with(output)


def _add_length_mask(editor: GraphEditor, attention: AttentionMatch) -> ir.Value:
    """int32 [3 * B + 2]: each row's key count, then the offsets of the queries and of the keys.

    It is the only form of padding mask that has a fused kernel on every GPU without cuDNN.
    """
    before, lengths = attention.context, _match_key_lengths(attention.mask)

    def add_node(operator: str, *inputs: ir.Value | int | list[int], **attributes: int) -> ir.Value:
        operands = [x if isinstance(x, ir.Value) else np.array(x) for x in inputs]
        dtype = ir.DataType(attributes.get("to", _INT64))
        return editor.add_node(before, operator, operands, dtype, 1, **attributes)[0]

    def add_offsets(hidden: ir.Value) -> ir.Value:
        shape = add_node("Shape", hidden)
        row_count, length = add_node("Gather", shape, 0), add_node("Gather", shape, 1)
        return add_node("Range", 0, add_node("Mul", add_node("Add", row_count, 1), length), length)

    offsets = [add_offsets(projection.input) for projection in (attention.query, attention.key)]
    lengths = add_node("Reshape", add_node("Cast", lengths, to=_INT64), [-1])
    return add_node("Cast", add_node("Concat", lengths, *offsets, axis=0), to=_INT32)


def _match_key_lengths(mask: ir.Value | None) -> ir.Value:
    """The [B, 1] lengths in `build_padding_mask`'s `where(arange(T) < lengths, 0, MASK_VALUE)`."""
    flat_mask = match_producer(mask, "Unsqueeze").inputs[0]
    is_token, token_bias, padding_bias = match_producer(flat_mask, "Where").inputs
    positions, lengths = match_producer(is_token, "Less").inputs
    start, _, step = match_producer(positions, "Range").inputs
    constants = [match_constant(x, rank=0) for x in (token_bias, padding_bias, start, step)]
    is_key_mask = match_shape(mask, rank=4)[1:3] == (1, 1) and match_shape(lengths, rank=2)[1] == 1
    if lengths is None or not is_key_mask or constants != [0, MASK_VALUE, 0, 1]:
        raise PatternMismatchError
    return lengths
