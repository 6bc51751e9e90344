"""A checkpoint: JSON, safetensors and arrays. Frozen encoders are pinned, not copied."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, save

from mmedge.runtime.bundle.directory import CHECKPOINT_FILE, VerifiedPath, verify_checksums
from mmedge.runtime.bundle.record import (
    Record,
    compute_record_checksum,
    create_corruption_error,
    read_record,
    write_record,
)
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import Model
from mmedge.runtime.system.atomic_files import compute_checksums
from mmedge.runtime.tables.table_reader import ReadOptions
from mmedge.train.encoders.custom_modules import CustomModules
from mmedge.train.encoders.loading import SourcePin, load_pretrained
from mmedge.train.encoders.lora import fold_adapters
from mmedge.train.methods.registry import AnySettings, get_method
from mmedge.train.stage import Network, Stage
from mmedge.train.torch_backend.backend import create_torch_model
from mmedge.train.trainer.loop import EpochRecord, get_trained_weights
from mmedge.train.verification.self_test import run_self_tests, write_self_tests
from mmedge.train.verification.stage_inputs import StageInputGenerator

WEIGHTS_FILE = "weights.safetensors"
GROUPS_FILE = "groups.npy"  # Each row's group, in the row order of the data splits.


class CheckpointMetadata(Record):
    format_version: int = 2
    spec: ModelSpec
    settings: AnySettings
    encoders: dict[str, SourcePin]  # By branch.
    table: Path | None  # Export reads its verification rows here. None for an in-memory table.
    reading: ReadOptions
    history: list[EpochRecord]
    self_tests: dict[str, str] = {}  # noqa: RUF012 (file names, by stage)
    checksums: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    metadata: CheckpointMetadata
    stages: dict[str, Stage]

    def create_model(self, device: torch.device, precision: str = "fp32") -> Model:
        """Moves `stages` to `device` and converts them to `precision`, in place."""
        checksum = compute_record_checksum(self.metadata)
        return create_torch_model(
            self.directory, self.metadata.spec, self.stages, device, precision, checksum
        )


def save_checkpoint(directory: Path, metadata: CheckpointMetadata, network: Network) -> None:
    """`directory` must already hold the preprocessing files and the data splits."""
    (directory / WEIGHTS_FILE).write_bytes(save(get_trained_weights(network)))
    self_tests = write_self_tests(StageInputGenerator(network, metadata.spec.columns, directory))
    checksums = compute_checksums(directory)
    spec = metadata.spec.model_copy(update={"identity": checksums[WEIGHTS_FILE]})
    metadata = metadata.model_copy(
        update={"spec": spec, "self_tests": self_tests, "checksums": checksums}
    )
    write_record(metadata, directory / CHECKPOINT_FILE)


def read_checkpoint_metadata(directory: Path) -> CheckpointMetadata:
    metadata = read_record(CheckpointMetadata, directory / CHECKPOINT_FILE)
    verify_checksums(directory, metadata.checksums)
    return metadata


def open_checkpoint(directory: Path, custom_modules: CustomModules | None = None) -> Checkpoint:
    """The stages are in evaluation mode, with the LoRA adapters merged into the weights."""
    metadata = read_checkpoint_metadata(directory)
    directory = VerifiedPath(directory, checksums=metadata.checksums)
    spec, settings = metadata.spec, metadata.settings
    modules = (custom_modules or CustomModules()).copy_by_branch(spec.branches, settings)
    encoders = {
        branch.name: load_pretrained(metadata.encoders[branch.name], branch.recipe.kind)
        for branch in spec.branches
        if branch.name in metadata.encoders
    }
    method = get_method(spec.method)
    network = method.build_network(spec.branches, spec.label, settings, encoders | modules)
    weights = load((directory / WEIGHTS_FILE).read_bytes())
    expected_shapes = {name: tensor.shape for name, tensor in get_trained_weights(network).items()}
    if expected_shapes != {name: tensor.shape for name, tensor in weights.items()}:
        if modules:
            raise MmedgeError(
                f"The weights in {directory} do not fit your modules. Pass modules with the same "
                "architecture as in training."
            )
        raise create_corruption_error(
            directory / WEIGHTS_FILE, f"its tensors do not match {CHECKPOINT_FILE}"
        )
    network.load_state_dict(weights, strict=False)
    fold_adapters(network)
    stages = {
        name: network.stages[name].requires_grad_(False).eval() for name in spec.list_stage_names()
    }
    run_self_tests(directory, metadata.self_tests, stages)
    return Checkpoint(directory, metadata, stages)
