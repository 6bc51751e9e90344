"""A checkpoint's self-test. It detects what no checksum covers, such as a module's edited code."""

from collections.abc import Mapping
from pathlib import Path

from mmedge.runtime.arrays import load_arrays
from mmedge.runtime.bundle.verification import TOLERANCE, compute_row_errors, save_self_test
from mmedge.runtime.errors import MmedgeError
from mmedge.train.encoders.pretrained import find_pretrained_encoders
from mmedge.train.stage import CPU, Stage
from mmedge.train.torch_backend.backend import run_stage
from mmedge.train.verification.stage_inputs import StageInputGenerator


def write_self_tests(generator: StageInputGenerator) -> dict[str, str]:
    """Return the name of each file, by stage. Moves those stages to the CPU."""
    file_names = {name: f"{name}.checkpoint-test.npz" for name in generator.list_stage_names()}
    for name, file_name in file_names.items():
        stage, inputs = generator.network.stages[name], generator.generate_inputs(name, 1)
        outputs = run_stage(stage.to(CPU).eval(), inputs)
        save_self_test(generator.checkpoint_directory / file_name, inputs, outputs)
    return file_names


def run_self_tests(
    checkpoint_directory: Path, file_names: Mapping[str, str], stages: Mapping[str, Stage]
) -> None:
    for name, file_name in file_names.items():
        stage, arrays = stages[name], load_arrays(checkpoint_directory / file_name)
        actual = run_stage(stage, {tensor: arrays[tensor] for tensor in stage.inputs})
        error = compute_row_errors(actual, {tensor: arrays[tensor] for tensor in actual}).max()
        if error > TOLERANCE["fp32"]:
            fix = "Pass modules with the same code and arguments as in training."
            if any(find_pretrained_encoders(stage)):
                fix = "Restore the encoder's files and the version of transformers, or train again."
            raise MmedgeError(
                f"The outputs of {name} have changed since training, by a relative error of "
                f"{error:.2g}. {fix}"
            )
