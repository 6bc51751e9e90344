"""Exporting a candidate branch to graphs, loading them on a backend, and measuring their cost."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from mmedge.export.budget.branch_outputs import (
    BranchOutputs,
    compute_branch_outputs,
    prepare_buckets,
)
from mmedge.export.budget.row_sample import RowSample
from mmedge.export.bundle.examples import select_stable_calls
from mmedge.export.bundle.stage_writer import BundleSpec, ExportableStage, write_stage
from mmedge.export.bundle.verification import open_host_backend
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.backends.bucket_limits import HOST_BUCKET_LIMIT
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.backends.openvino_cpu import has_native_bf16
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.bundle.loading import start_backend
from mmedge.runtime.bundle.manifest import Manifest, Precision, Target
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.bundle.verification import run_self_test
from mmedge.runtime.system.atomic_files import compute_checksums
from mmedge.train.checkpoint import Checkpoint
from mmedge.train.stage import CPU, Stage, create_branch_embeddings, to_tensors
from mmedge.train.torch_backend.backend import create_torch_model

_INT8_CALIBRATION_ROWS = 64
_TOLERANCE_SCALE = 0.8  # The remaining self-test tolerance covers rounding on other machines.
_FLOP_COUNT_ROWS = 16
_MAX_TIMING_RUNS, _MAX_TIMING_SECONDS = 3, 2
# Relative cost of a matmul on tensor cores, from NVIDIA's peak rates. FP32 does not use them.
_COST_PER_FLOP: dict[Precision, float] = {"int8": 0.5, "fp16": 1.0, "fp32": 8.0}


@dataclass(frozen=True)
class TargetMachine:
    """The hardware and backend that a plan is optimized for."""

    target: Target
    backend: str
    gpu_index: int | None = None  # Set if the target is a local GPU.

    @property
    def uses_flop_counts(self) -> bool:
        """Whether costs are FLOP counts, because the target GPU is not available for timing."""
        return self.target == "gpu" and self.gpu_index is None

    def list_precisions(self) -> list[Precision]:
        """Cheapest first. ONNX Runtime's CUDA provider has no INT8 matmul for these graphs."""
        if self.target == "gpu":
            return ["fp16"] if self.backend == "onnxruntime" else ["int8", "fp16"]
        return ["int8", "bf16" if self.backend == "openvino" and has_native_bf16() else "fp32"]

    def __str__(self) -> str:
        if self.uses_flop_counts:
            return "estimated by counting arithmetic operations, as there is no GPU to time"
        device = "cpu" if self.gpu_index is None else f"cuda:{self.gpu_index}"
        return f"timed on {self.backend}, {device}"


REFERENCE_MACHINE = TargetMachine("cpu", "onnxruntime")


class CandidateBuilder:
    def __init__(self, checkpoint: Checkpoint, temporary_directory: Path) -> None:
        self.checkpoint, self._temporary_directory = checkpoint, temporary_directory
        self.spec, self.checkpoint_directory = checkpoint.metadata.spec, checkpoint.directory

    def build_exportables(self, branch: Branch, stages: Sequence[Stage]) -> list[ExportableStage]:
        stages_by_name = dict(zip(branch.stages, stages, strict=True))
        branch_spec = self.spec.model_copy(
            update={
                "branches": [branch],
                "passes": [],
                "embeddings": create_branch_embeddings([branch]),
            }
        )
        model = create_torch_model(self.checkpoint_directory, branch_spec, stages_by_name)
        examples = select_stable_calls(model, stages_by_name)
        return [
            ExportableStage(name, stage, examples[name]) for name, stage in stages_by_name.items()
        ]

    def set_calibration_inputs(
        self, branch: Branch, encoder: ExportableStage, rows: RowSample
    ) -> None:
        sample = rows.take_distinct_inputs(branch, _INT8_CALIBRATION_ROWS)
        encoder.calibration_inputs = prepare_buckets(
            branch, self.checkpoint_directory, sample, HOST_BUCKET_LIMIT
        )

    @contextmanager
    def load_branch(
        self,
        branch: Branch,
        stages: Sequence[ExportableStage],
        precision: Precision,
        machine: TargetMachine,
        skip_self_test: bool = False,
    ) -> Iterator["LoadedBranch"]:
        """Raises MmedgeError if the graphs cannot be exported or run, or fail their self-test."""
        spec = self.spec.model_copy(update={"branches": [branch]})
        stages_by_name = dict(zip(branch.stages, stages, strict=True))
        precisions = {machine.target: {branch.stages[0]: precision}}
        unfused_stages = frozenset(stages_by_name if machine.backend == "tensorrt" else ())
        bundle_spec = BundleSpec(spec, stages_by_name, precisions, machine.backend, unfused_stages)
        directory = Path(tempfile.mkdtemp(dir=self._temporary_directory))
        try:
            entries = {name: write_stage(directory, bundle_spec, name) for name in stages_by_name}
            checksums = {} if machine.gpu_index is None else compute_checksums(directory)
            manifest = Manifest(spec=spec, stages=entries, verification=[], checksums=checksums)
            with open_host_backend(directory, manifest, machine.target, machine.backend) as backend:
                if not skip_self_test:
                    run_self_test(directory, manifest, backend, machine.target, _TOLERANCE_SCALE)
                yield LoadedBranch(
                    self.checkpoint_directory, directory, manifest, machine, backend, stages[0]
                )
        finally:
            shutil.rmtree(directory)


@dataclass(frozen=True)
class LoadedBranch:
    """One branch's loaded graphs. Outputs are always computed on the host CPU."""

    checkpoint_directory: Path
    graph_directory: Path
    manifest: Manifest
    machine: TargetMachine
    backend: HostBackend
    encoder: ExportableStage

    def encode_rows(self, branch: Branch, rows: RowSample) -> BranchOutputs:
        return compute_branch_outputs(branch, self.checkpoint_directory, self.backend, rows)

    def encode_with_hints(self, branch: Branch, rows: RowSample) -> tuple[BranchOutputs, Array]:
        """Also return the distillation hints: the first stage's first output, for each vector."""
        stage_name, hints = branch.stages[0], []
        output_name = self.manifest.stages[stage_name].outputs[0].name

        def run_and_record(inputs: Arrays) -> Arrays:
            outputs = self.backend.stages[stage_name](inputs)
            hints.append(outputs[output_name].astype(np.float16))
            return outputs

        stages = {**self.backend.stages, stage_name: run_and_record}
        backend = replace(self.backend, stages=stages, parallel_stages={})
        outputs = compute_branch_outputs(branch, self.checkpoint_directory, backend, rows)
        return outputs, np.concatenate(hints) if hints else np.empty(0)

    def measure_cost(self, branch: Branch, rows: RowSample) -> tuple[BranchOutputs, float]:
        """Return the outputs and the cost per row on `machine`.

        `branch` may have a different recipe from the branch that was exported.
        """
        machine = self.machine
        if machine.target == "cpu":
            for (
                run_stage
            ) in self.backend.parallel_stages.values():  # Each compiles on its first call.
                run_stage(self.encoder.example.inputs)
            outputs = self._time_fastest_run(branch, self.backend, rows)
            return outputs, outputs.seconds_per_row
        outputs = self.encode_rows(branch, rows)
        if machine.gpu_index is None:
            sample = rows.take_distinct_inputs(branch, _FLOP_COUNT_ROWS)
            cost_per_input = self._estimate_flop_cost(branch, sample)
            return outputs, cost_per_input * float((outputs.index > 0).mean())
        directory, manifest = self.graph_directory, self.manifest.select_graphs(machine.backend)
        gpu_backend = start_backend(directory, manifest, machine.backend, machine.gpu_index)
        run_self_test(directory, manifest, gpu_backend, "gpu")
        # Warm up: the first run of each shape captures its CUDA graph.
        compute_branch_outputs(branch, self.checkpoint_directory, gpu_backend, rows)
        return outputs, self._time_fastest_run(branch, gpu_backend, rows).seconds_per_row

    def _time_fastest_run(self, branch: Branch, backend: Backend, rows: RowSample) -> BranchOutputs:
        """Repeat a short run, whose time warm-up or another process could otherwise dominate."""
        runs: list[BranchOutputs] = []
        end_time = time.monotonic() + _MAX_TIMING_SECONDS
        while not runs or (len(runs) < _MAX_TIMING_RUNS and time.monotonic() < end_time):
            runs.append(compute_branch_outputs(branch, self.checkpoint_directory, backend, rows))
        return min(runs, key=lambda run: run.seconds_per_row)

    def _estimate_flop_cost(self, branch: Branch, rows: RowSample) -> float:
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            for bucket in prepare_buckets(
                branch, self.checkpoint_directory, rows, HOST_BUCKET_LIMIT
            ):
                self.encoder.stage.run(to_tensors(bucket, CPU))
        flops_per_row: float = counter.get_total_flops() / max(len(rows), 1)
        return flops_per_row * _COST_PER_FLOP[self.manifest.get_precision("gpu")]
