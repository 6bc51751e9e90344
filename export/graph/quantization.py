"""INT8 graphs, as Q/DQ with scales that are fixed at export, and BF16 weights.

A few outlier channels of a transformer's activations have tens of times the range of the rest, and
one scale for all would leave the others a few quantization levels. So, as in SmoothQuant, each
channel is centered and rescaled before it is quantized, and the weights and the bias undo both.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mmedge.export.graph.editing import GraphEditor
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.bundle.manifest import Target


@dataclass(frozen=True)
class _Int8Scheme:
    weight_levels: int
    zero_point: Array
    activation_scale: Array
    scale_dtype: type[np.floating[Any]]
    min_opset: int


_SCHEMES: dict[Target, _Int8Scheme] = {
    # A CPU multiplies unsigned by signed bytes. Without VNNI it adds pairs of products in 16 bits,
    # which 8-bit weights would saturate.
    "cpu": _Int8Scheme(63, np.array(128, np.uint8), np.array(1, np.float32), np.float32, 18),
    # TensorRT supports no zero point. FP16 scales make a MatMul write FP16 and fuse with its GELU.
    # A small activation scale keeps the weights' scales out of FP16's subnormal range.
    "gpu": _Int8Scheme(127, np.array(0, np.int8), np.array(2**-7, np.float32), np.float16, 19),
}
_MAX_RELATIVE_ERROR = 0.08  # A MatMul with a larger relative error is not quantized.


@dataclass(frozen=True)
class ChannelStatistics:
    """Of one activation on the calibration inputs. Each field is [channels]."""

    minimum: Array
    maximum: Array
    mean: Array
    variance: Array


def _find_weight_matmuls(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    """The layers' MatMuls with constant weights, grouped by their input activation.

    Those after the last LayerNorm are excluded: they see few tokens, which decide the compressor's
    edge matching.
    """
    nodes = list(graph)
    norms = [i for i, node in enumerate(nodes) if node.op_type == "LayerNormalization"]
    matmuls = defaultdict(list)
    for node in nodes[norms[0] : norms[-1]] if norms else []:
        if node.op_type == "MatMul" and node.inputs[0] and _get_constant_operand(node).ndim == 2:
            matmuls[node.inputs[0]].append(node)
    return matmuls


def _get_constant_operand(node: ir.Node) -> Array:
    """The node's second input, or a 0-dimensional array if that is not a constant."""
    tensor = node.inputs[1].const_value if node.inputs[1] else None
    return np.empty(()) if tensor is None else tensor.numpy()


def collect_channel_statistics(
    model: ir.Model, inputs: Iterable[Arrays]
) -> list[ChannelStatistics]:
    """Calibration: run the FP32 graph, and summarize each activation that can be quantized."""
    instrumented = model.clone()
    instrumented.graph.outputs[:] = list(_find_weight_matmuls(instrumented.graph))
    if not instrumented.graph.outputs:
        return []
    partial_statistics = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "calibration.onnx")
        ir.save(instrumented, path, external_data=f"{path.name}.data")
        backend = create_cpu_backend({"calibration": path})
        for bucket in inputs:
            for name, array in backend.run("calibration", bucket).items():
                rows = array.reshape(-1, array.shape[-1])
                square_sums = np.einsum("ij,ij->j", rows, rows)
                partial_statistics[name].append(
                    (rows.min(0), rows.max(0), rows.sum(0), square_sums, len(rows))
                )
    statistics = []
    for summaries in partial_statistics.values():
        minimums, maximums, sums, square_sums, counts = map(np.array, zip(*summaries, strict=True))
        mean = sums.sum(0) / counts.sum()
        variance = np.maximum(square_sums.sum(0) / counts.sum() - mean**2, 0)
        statistics.append(ChannelStatistics(minimums.min(0), maximums.max(0), mean, variance))
    return statistics


def _choose_step_sizes(
    statistics: ChannelStatistics, weight: Array, levels: int
) -> tuple[Array, float]:
    """Each channel's step size, and the resulting error relative to the MatMul's output.

    At alpha 0 all channels share a step. At 1 each has its own, and the weights absorb the ranges.
    """
    half_range = (statistics.maximum - statistics.minimum) / 2
    half_range = np.maximum(half_range, 1e-2 * half_range.mean() + 1e-9)
    magnitude, squared_norms = np.abs(weight), np.square(weight).sum(1)
    output_variance = statistics.variance @ squared_norms + 1e-30
    candidates = []
    for alpha in np.linspace(0, 1, 11):
        steps = (half_range**alpha * (half_range ** (1 - alpha)).max() / 127).astype(np.float32)
        weight_steps = (magnitude * steps[:, None]).max(0) / levels
        activation_noise = steps**2 @ squared_norms
        weight_noise = (weight_steps**2).sum() * (statistics.variance / steps**2).sum()
        relative_error = float((activation_noise + weight_noise) / 12 / output_variance) ** 0.5
        candidates.append((steps, relative_error))
    return min(candidates, key=lambda candidate: candidate[1])


def quantize_to_int8(
    model: ir.Model, activation_statistics: Iterable[ChannelStatistics], target: Target
) -> set[ir.Node]:
    """In place. Returns the nodes that must stay in FP32 when the rest is converted to FP16."""
    editor, scheme, fp32_nodes = GraphEditor(model.graph, "int8"), _SCHEMES[target], set[ir.Node]()
    qparams = scheme.activation_scale, scheme.zero_point
    matmuls = _find_weight_matmuls(model.graph)
    for (value, nodes), statistics in zip(matmuls.items(), activation_statistics, strict=True):
        weights = [_get_constant_operand(node) for node in nodes]
        steps, error = _choose_step_sizes(statistics, np.hstack(weights), scheme.weight_levels)
        if error > _MAX_RELATIVE_ERROR:
            continue
        center, before = (statistics.maximum + statistics.minimum) / 2, nodes[0]
        channel_scales = scheme.activation_scale / steps
        (scaled,) = editor.add_node(before, "Mul", [value, channel_scales])
        (centered,) = editor.add_node(before, "Add", [scaled, -center * channel_scales])
        (quantized,) = editor.add_node(before, "QuantizeLinear", [centered, *qparams], dtype=None)
        (dequantized,) = editor.add_node(before, "DequantizeLinear", [quantized, *qparams])
        fp32_nodes.update(filter(None, (scaled.producer(), centered.producer())))
        for node, weight in zip(nodes, weights, strict=True):
            int8_weight, scales = _quantize_weight(weight / channel_scales[:, None], scheme)
            operands = [int8_weight, scales, np.zeros_like(scales, np.int8)]
            (dequantized_weight,) = editor.add_node(node, "DequantizeLinear", operands, axis=1)
            node.replace_input_with(0, dequantized)
            node.replace_input_with(1, dequantized_weight)
            # Bias correction: this also removes the mean error of the quantized weights.
            quantized_mean = (statistics.mean - center) * channel_scales @ int8_weight * scales
            _add_to_bias(editor, node, statistics.mean @ weight - quantized_mean)
    model.opset_imports[""] = max(model.opset_imports[""], scheme.min_opset)
    RemoveUnusedNodesPass()(model)
    return fp32_nodes


def _quantize_weight(weight: Array, scheme: _Int8Scheme) -> tuple[Array, Array]:
    """The INT8 weight, and an FP32 scale for each output channel.

    Scales are rounded up to values that `scheme.scale_dtype` represents, so no weight is clipped.
    """
    dtype = scheme.scale_dtype
    scales = np.maximum(np.abs(weight).max(0) / scheme.weight_levels, 1e-14)
    scales = np.nextafter(scales.astype(dtype), dtype(np.inf)).astype(np.float32)
    return np.rint(weight / scales).astype(np.int8), scales


def _add_to_bias(editor: GraphEditor, matmul: ir.Node, shift: Array) -> None:
    output = matmul.outputs[0]
    uses = list(output.uses())
    bias_add = uses[0].node
    bias = _get_constant_operand(bias_add) if bias_add.op_type == "Add" else None
    if len(uses) == 1 and bias is not None and bias.shape == shift.shape:
        bias_add.replace_input_with(1, editor.add_constant(bias + shift))
    else:
        first_consumer = next(node for node in editor.graph if node in output.consumers())
        (shifted,) = editor.add_node(first_consumer, "Add", [output, shift])
        for consumer, i in uses:
            consumer.replace_input_with(i, shifted)


def store_weights_in_bf16(model: ir.Model) -> None:
    """In place. A backend without BF16 arithmetic casts the weights back to FP32."""
    editor = GraphEditor(model.graph, "bf16")
    for node in (node for nodes in _find_weight_matmuls(model.graph).values() for node in nodes):
        weight = _get_constant_operand(node).astype(ir.DataType.BFLOAT16.numpy())
        (upcast,) = editor.add_node(node, "Cast", [weight], to=int(ir.DataType.FLOAT))
        node.replace_input_with(1, upcast)
    RemoveUnusedNodesPass()(model)
