"""Refuses, before the first training step, a stage that could not be exported afterwards."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.bundle.verification import TOLERANCE, compute_row_errors
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.train.encoders.transformers_encoder import TransformersEncoder
from mmedge.train.stage import Stage
from mmedge.train.torch_backend.backend import run_stage
from mmedge.train.verification.stage_inputs import StageInputGenerator

log = logging.getLogger(__name__)

# The tests export these, like every native family, so training does not trace them.
_TESTED_MODEL_TYPES = {"mpnet", "deberta-v2", "siglip_vision_model"}


def check_exportability(generator: StageInputGenerator) -> None:
    """Leaves the checked stages in evaluation mode. They must be on the CPU."""
    recipes = {branch.stages[0]: branch.recipe for branch in generator.network.branches}
    for name in generator.list_stage_names():
        stage = generator.network.stages[name].eval()
        if not stage.has_opaque_module:
            continue
        encoder = next((m for m in stage.modules() if isinstance(m, TransformersEncoder)), None)
        description = f"{encoder.model_type} encoder" if encoder else f"custom module of {name}"
        example, inputs = (generator.generate_inputs(name, row_count) for row_count in (2, 3))
        try:
            expected = _run_twice(stage, inputs)
            if encoder and isinstance(recipe := recipes[name], TextRecipe):
                _check_padding_invariance(stage, inputs["tokens"], recipe.max_tokens)
            if encoder is None or encoder.model_type not in _TESTED_MODEL_TYPES:
                log.info(f"Checking that the {description} can be exported.")
                _check_graph(name, stage, example, inputs, expected)
        except MmedgeError as error:
            raise MmedgeError(f"The {description} is not supported. {error}") from error


def _run_stage(stage: Stage, inputs: Arrays) -> Arrays:
    try:
        return run_stage(stage, inputs)
    except (MmedgeError, MemoryError):
        raise
    except Exception as error:  # The module's code may raise anything.
        raise MmedgeError(f"It raises {type(error).__name__}: {error}") from error


def _run_twice(stage: Stage, inputs: Arrays) -> Arrays:
    first, second = _run_stage(stage, inputs), _run_stage(stage, inputs)
    if not all(np.isfinite(array).all() for array in first.values()):
        raise MmedgeError("Its outputs contain NaN or infinity.")
    _require_agreement(second, first, "Two runs in evaluation mode differ")
    return first


def _check_padding_invariance(stage: Stage, tokens: Array, max_tokens: int) -> None:
    """A convolution or a Fourier transform over the tokens ignores the attention mask."""
    lengths = np.array([3], np.int32)  # Short, so that the first token is near the padding.
    padded, unpadded = (
        _run_stage(stage, {"tokens": np.resize(tokens, (1, length)), "lengths": lengths})
        for length in (max_tokens, lengths[0])
    )
    _require_agreement(
        padded, unpadded, "A row's outputs depend on its batch: padding changes them"
    )


def _check_graph(
    name: str, stage: Stage, example: Arrays, inputs: Arrays, expected: Arrays
) -> None:
    """Trace on `example`, and run the graph on `inputs`, which have another shape."""
    import onnx_ir as ir  # The exporter's imports take seconds, and most runs do not need them.

    from mmedge.train.tracing import exporter

    with exporter.configure_exporter(name), torch.no_grad():
        program = exporter.trace_stage(stage, example)
        model = exporter.convert_to_onnx(stage, program, exporter.PLAIN_OPSET)
        exporter.normalize_graph(model.graph, stage)
    with tempfile.TemporaryDirectory() as directory:
        ir.save(model, path := Path(directory, f"{name}.onnx"), external_data=f"{name}.onnx.data")
        actual = create_cpu_backend({name: path}).run(name, inputs)
    _require_agreement(actual, expected, "Its ONNX graph and PyTorch differ")


def _require_agreement(actual: Arrays, expected: Arrays, message: str) -> None:
    error = compute_row_errors(actual, expected).max()
    if error > TOLERANCE["fp32"]:
        raise MmedgeError(f"{message} by a relative error of {error:.2g}.")
