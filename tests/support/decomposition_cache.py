"""Memoizes the slowest steps of PyTorch's ONNX exporter across tests.

Decomposition is half of an export's time, and depends on the traced graph but not on the weights.
The tests export the same few architectures many times, and often with the same weights.
"""

import copy
import hashlib
import logging
from contextlib import contextmanager
from functools import cache

import onnx_ir as ir
import pytest
from torch._export import utils
from torch.export import ExportedProgram

from mmedge.export.graph import tracing


def _describe_graph(program):
    """The source includes the shapes."""
    return program.graph_module.print_readable(print_output=False), str(program.graph_signature)


def _hash_tensors(program):
    digest = hashlib.sha256()
    for tensor in (*program.state_dict.values(), *program.constants.values()):
        digest.update(tensor.detach().numpy().tobytes())
    return digest.digest()


@contextmanager
def cache_decompositions():
    run_decompositions, programs = ExportedProgram.run_decompositions, {}
    convert_to_onnx, models = tracing.convert_to_onnx, {}

    def run_or_reuse(program, decomp_table):
        key = _describe_graph(program), frozenset(decomp_table)
        if key not in programs:
            programs[key] = run_decompositions(program, decomp_table)
        decomposed = copy.copy(programs[key])
        decomposed._state_dict = program.state_dict
        decomposed._constants = decomposed.constants | program.constants
        return decomposed

    def convert_or_reuse(stage, program, opset, translations):
        names = *stage.inputs, *stage.outputs
        key = _describe_graph(program), _hash_tensors(program), names, opset
        if key not in models:
            models[key] = convert_to_onnx(stage, program, opset, translations)
            # The graph shares the module's tensors, which a test may later modify.
            for value in models[key].graph.initializers.values():
                value.const_value = ir.tensor(value.const_value.numpy().copy(), name=value.name)
        return models[key].clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExportedProgram, "run_decompositions", run_or_reuse)
        patch.setattr(tracing, "convert_to_onnx", convert_or_reuse)
        # pytest adds a handler to each logger that does not propagate, which enables this log.
        patch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
        # It lists the built-in operators again for every export.
        patch.setattr(utils, "_materialize_cpp_cia_ops", cache(utils._materialize_cpp_cia_ops))
        yield
