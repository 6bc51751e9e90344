"""Saves graphs with their weights in a separate file, since one ONNX file cannot exceed 2 GB."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from pathlib import Path

import onnx_ir as ir

_MIN_EXTERNAL_BYTES = 256  # Shape inference must be able to read small constants.


def save_graphs(directory: Path, models: Mapping[str, ir.Model], weights_name: str) -> list[str]:
    """Write each model under its file name, storing equal tensors once. Modifies the models.

    Returns `[weights_name]`, or an empty list if no tensor is large enough to need that file.
    """
    values_by_content = defaultdict[object, list[ir.Value]](list)
    tensors: dict[object, ir.TensorProtocol] = {}
    for value in chain.from_iterable(m.graph.initializers.values() for m in models.values()):
        if (tensor := value.const_value) is not None and tensor.nbytes > _MIN_EXTERNAL_BYTES:
            key = tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()
            values_by_content[key].append(value)
            tensors[key] = tensor
    if tensors:
        external_tensors = ir.external_data.convert_tensors_to_external(
            list(tensors.values()), directory, weights_name
        )
        for values, external_tensor in zip(
            values_by_content.values(), external_tensors, strict=True
        ):
            for value in values:
                value.const_value = external_tensor
    for name, model in models.items():
        ir.save(model, directory / name)
    return [weights_name] if tensors else []
