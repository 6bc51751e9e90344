"""The torch backend: a model's stages as modules, on a CPU or through the CUDA executor."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from mmedge.runtime.arrays import Arrays
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import Model
from mmedge.runtime.pipeline import Pipeline
from mmedge.train.encoders.half_precision import convert_encoders_to_half
from mmedge.train.stage import CPU, Stage, get_bucket_limit, to_tensors
from mmedge.train.torch_backend.devices import get_kernels, get_training_dtype
from mmedge.train.torch_backend.full_precision import use_full_precision

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

if hasattr(os, "register_at_fork"):  # OpenMP would wait for the parent's threads forever.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))


def create_torch_model(
    model_directory: Path,
    spec: ModelSpec,
    stages: Mapping[str, Stage],
    device: torch.device = CPU,
    precision: str = "fp32",
    checksum: str = "",
) -> Model:
    """Move the stages to `device`, and convert their encoders to `precision`, in place."""
    if precision not in _DTYPES:
        raise MmedgeError(f"Unknown precision {precision!r}. Expected fp32, fp16 or bf16.")
    if (
        precision == "bf16"
        and device.type == "cuda"
        and get_training_dtype(device) != torch.bfloat16
    ):
        raise MmedgeError(f"{device} does not support BF16. Use --precision fp16.")
    if precision != "fp32" and not any(stage.supports_fp16 for stage in stages.values()):
        raise MmedgeError(
            f"The model has no pretrained encoder to run in {precision}. Leave out --precision."
        )
    try:
        for stage in stages.values():
            if stage.supports_fp16 and precision != "fp32":
                convert_encoders_to_half(stage, _DTYPES[precision])
            stage.to(device).eval()
    except torch.OutOfMemoryError as error:
        raise MmedgeError(
            f"The weights do not fit in the free memory of {device}. Try --precision fp16."
        ) from error
    pipeline = Pipeline(spec, model_directory, _create_backend(spec, stages, device))
    return Model(model_directory, pipeline, checksum)


def run_stage(stage: Stage, arrays: Arrays, device: torch.device = CPU) -> Arrays:
    with torch.no_grad(), use_full_precision(device.type):
        outputs = stage.run(to_tensors(arrays, device))
    return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}


def _create_backend(spec: ModelSpec, stages: Mapping[str, Stage], device: torch.device) -> Backend:
    if kernels := get_kernels(device):
        from mmedge.train.torch_backend.cuda_stages import create_torch_executor

        return create_torch_executor(spec.branches, stages, kernels.gpu)
    functions = {name: partial(run_stage, stage, device=device) for name, stage in stages.items()}
    return HostBackend("torch", str(device), functions, get_bucket_limit(device))
