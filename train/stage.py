"""A stage as a module: a pure function from named tensors to named tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mmedge.runtime.arrays import Arrays
from mmedge.runtime.backends.bucket_limits import GPU_BUCKET_LIMIT, HOST_BUCKET_LIMIT
from mmedge.runtime.bundle.spec import Branch, Embedding
from mmedge.runtime.preprocessing.buckets import BucketLimit, PreparedBranch

CPU = torch.device("cpu")
HEAD = "head"


@dataclass(frozen=True)
class DistillationPolicy:
    """How a head's branches are distilled on the training rows."""

    # The probability that a branch other than the student is treated as missing in a row, so that
    # rows with missing inputs stay accurate.
    branch_dropout: float = 0.1
    allows_refit: bool = True  # Whether the head may be refitted to pruned or omitted branches.


class Stage(nn.Module):
    inputs: Mapping[str, tuple[str, ...]]  # In order, each with the names of its dynamic axes.
    outputs: tuple[str, ...]
    supports_fp16 = False  # Whether FP16 is both faster and numerically safe.
    distillation_policy = DistillationPolicy()  # Used only if the stage is a head.

    def get_cuda_kernel(self) -> tuple[str, Arrays] | None:
        """Return the CUDA kernel that replaces this stage on a GPU, and its parameters."""
        return None

    @property
    def has_opaque_module(self) -> bool:
        """Whether it runs the code of the user or of `transformers`, in an `is_opaque` module."""
        return any(getattr(module, "is_opaque", False) for module in self.modules())

    @property
    def is_capturable(self) -> bool:
        """Whether a CUDA graph can capture it. An opaque module may synchronize."""
        return not self.has_opaque_module

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.outputs, self(*(inputs[name] for name in self.inputs)), strict=True))


class Network(nn.Module):
    """A method's stages: those that its branches and embeddings name, and any head."""

    shared_space = False  # Whether all the embeddings can be compared with each other.

    def __init__(
        self, branches: Sequence[Branch], stages: dict[str, Stage], embeddings: Sequence[Embedding]
    ) -> None:
        super().__init__()
        self.branches, self.stages, self.embeddings = branches, stages, embeddings
        for name, stage in stages.items():
            self.add_module(name, stage)


def create_branch_embeddings(branches: Sequence[Branch]) -> list[Embedding]:
    """Expose each branch's vectors as an embedding."""
    return [
        Embedding(name=branch.modality, branches=[branch.name], width=branch.width)
        for branch in branches
    ]


def run_branch_stages(
    stages: Sequence[Stage], buckets: Sequence[Arrays], device: torch.device
) -> list[Tensor]:
    """Return each stage's first output, with gradients. Buckets are concatenated after stage 0."""
    bucket_outputs = [stages[0](*to_tensors(bucket, device).values()) for bucket in buckets]
    outputs = [[torch.cat(chunks) for chunks in zip(*bucket_outputs, strict=True)]]
    for stage in stages[1:]:
        outputs.append(stage(*outputs[-1]))
    return [stage_outputs[0] for stage_outputs in outputs]


def compute_branch_vectors(
    stages: Sequence[Stage], buckets: Sequence[Arrays], device: torch.device
) -> Tensor:
    return run_branch_stages(stages, buckets, device)[-1]


def compute_head_input(
    stages: Sequence[Stage], prepared: PreparedBranch, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return a head's two inputs for one branch."""
    vectors = torch.zeros(0, width, device=device)
    if prepared.buckets:
        vectors = compute_branch_vectors(stages, prepared.buckets, device).float()
    return vectors, torch.tensor(prepared.index, device=device)


def get_head_input_axes(branch_names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    inputs: dict[str, tuple[str, ...]] = {}
    for name in branch_names:
        inputs |= {f"{name}_vectors": (f"{name}_cells",), f"{name}_index": ("rows",)}
    return inputs


def get_bucket_limit(device: torch.device) -> BucketLimit:
    return HOST_BUCKET_LIMIT if device.type == "cpu" else GPU_BUCKET_LIMIT


def to_tensors(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def to_log_probabilities(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-30).log()
