"""Each stage's inputs and outputs, as the checkpoint computes them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from mmedge.runtime.arrays import Arrays
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.bundle.manifest import Precision
from mmedge.runtime.bundle.verification import TOLERANCE, compute_row_errors
from mmedge.runtime.model import Model
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.request import OutputRequest
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.stage import CPU, Stage, to_tensors

_MAX_SENSITIVITY = 0.5  # In tolerances.
_ROUNDING_NOISE = {"fp32": 1e-5, "fp16": 3e-4}  # Relative, and slightly above the rounding error.


@dataclass(frozen=True)
class StageCall:
    inputs: Arrays
    outputs: Arrays


def record_stage_calls(model: Model, batches: Iterable[RowBatch]) -> dict[str, list[StageCall]]:
    """Run the batches through every stage, in the largest buckets, and keep each stage's calls."""
    calls = defaultdict(list)
    backend, spec = model.pipeline.backend, model.spec
    assert isinstance(backend, HostBackend)

    def run_and_record(name: str, inputs: Arrays) -> Arrays:
        calls[name].append(StageCall(inputs, backend.stages[name](inputs)))
        return calls[name][-1].outputs

    stages = {name: partial(run_and_record, name) for name in backend.stages}
    recording_backend = replace(backend, stages=stages, bucket_limit=SINGLE_BUCKET)
    pipeline = Pipeline(spec, model.directory, recording_backend, model.pipeline.preprocessors)
    request = OutputRequest(bool(spec.passes), spec.embeddings, runs_every_pass=True)
    for batch in batches:
        pipeline.run(batch, None, request)
    return calls


def generate_batch(model: Model, row_count: int, seed: int) -> RowBatch:
    table = TableReader(model.pipeline.generate_rows(np.random.default_rng(seed), row_count))
    return next(iter_parsed_batches(table, model.spec.columns, row_count))[1]


def select_stable_calls(model: Model, stages: Mapping[str, Stage]) -> dict[str, StageCall]:
    """One call per stage on two generated rows, chosen to be the least sensitive to rounding.

    Some inputs cause a near-tie in the matching, and ViT-B amplifies FP16 rounding error more than
    tenfold on some images. As a self-test, those would fail a correct backend.
    """
    best_calls: dict[str, StageCall] = {}
    sensitivities = dict.fromkeys(stages, math.inf)
    for seed in range(32):
        for name, (call, *_) in record_stage_calls(model, [generate_batch(model, 2, seed)]).items():
            is_unstable = sensitivities.get(name, 0) > _MAX_SENSITIVITY
            if is_unstable and all(len(array) == 2 for array in call.inputs.values()):
                sensitivity = _measure_sensitivity(stages[name], call)
                if sensitivity <= sensitivities[name]:
                    best_calls[name], sensitivities[name] = call, sensitivity
        if max(sensitivities.values()) <= _MAX_SENSITIVITY:
            break
    return best_calls


def _measure_sensitivity(stage: Stage, call: StageCall) -> float:
    """The output error, in tolerances, when inputs and linear layers get rounding noise."""
    precision: Precision = "fp16" if stage.supports_fp16 else "fp32"
    generator = torch.Generator().manual_seed(0)

    def add_noise(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor * (
            1 + _ROUNDING_NOISE[precision] * torch.randn(tensor.shape, generator=generator)
        )

    inputs = to_tensors(call.inputs, CPU)
    with ExitStack() as hooks, torch.no_grad():
        for layer in (module for module in stage.modules() if isinstance(module, nn.Linear)):
            hooks.enter_context(
                layer.register_forward_hook(lambda _, __, output: add_noise(output))
            )
        trials = [stage.run({name: add_noise(t) for name, t in inputs.items()}) for _ in range(6)]
    errors = [
        compute_row_errors({n: t.numpy() for n, t in outputs.items()}, call.outputs)
        for outputs in trials
    ]
    return float(np.max(errors)) / TOLERANCE[precision]
