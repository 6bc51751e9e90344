"""Building blocks for matching and rewriting patterns in an ONNX graph."""

from collections.abc import Sequence
from itertools import count

import numpy as np
import onnx_ir as ir

from mmedge.runtime.arrays import Array

type Attribute = int | float | Sequence[int]


class PatternMismatchError(Exception):
    """The graph does not have the structure that a rewrite expects, so the rewrite is skipped."""


def match_producer(value: ir.Value | None, op_type: str, **attributes: Attribute) -> ir.Node:
    return _match_node(value.producer() if value else None, op_type, attributes)


def match_consumer(value: ir.Value, op_type: str, **attributes: Attribute) -> ir.Node:
    """The only node that reads `value`."""
    consumers = value.consumers()
    is_only_use = len(consumers) == 1 and not value.is_graph_output()
    return _match_node(consumers[0] if is_only_use else None, op_type, attributes)


def _match_node(node: ir.Node | None, op_type: str, attributes: dict[str, Attribute]) -> ir.Node:
    if node is None or node.op_type != op_type:
        raise PatternMismatchError
    for name, expected in attributes.items():
        if name not in node.attributes or not np.array_equal(node.attributes[name].value, expected):
            raise PatternMismatchError
    return node


def match_constant(value: ir.Value | None, rank: int) -> Array:
    if value is None or value.const_value is None or len(value.const_value.shape) != rank:
        raise PatternMismatchError
    return value.const_value.numpy()


def match_shape(value: ir.Value | None, rank: int) -> ir.Shape:
    if value is None or value.shape is None or len(value.shape) != rank:
        raise PatternMismatchError
    return value.shape


class GraphEditor:
    """Inserts nodes and constants. `prefix` must be unique among the editors of one graph."""

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.graph = graph
        self._names = (f"{prefix}_{index}" for index in count())

    def add_constant(self, array: Array) -> ir.Value:
        array = array.astype(np.float32 if array.dtype == np.float64 else array.dtype, order="C")
        tensor = ir.tensor(array)
        value = ir.val(next(self._names), tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add_node(
        self,
        before: ir.Node,
        operator: str,
        inputs: Sequence[ir.Value | Array | None],
        dtype: ir.DataType | None = ir.DataType.FLOAT,
        output_count: int = 1,
        **attributes: Attribute,
    ) -> Sequence[ir.Value]:
        """Returns the node's outputs, which all have `dtype`. `operator` is `[domain::]name`."""
        domain, _, op_type = operator.rpartition("::")
        values = [self.add_constant(x) if isinstance(x, np.ndarray) else x for x in inputs]
        outputs = [ir.val(next(self._names), dtype) for _ in range(output_count)]
        node = ir.node(
            op_type, values, attributes, domain=domain, outputs=outputs, name=next(self._names)
        )
        self.graph.insert_before(before, node)
        if domain:
            self.graph.opset_imports[domain] = 1
        return outputs
