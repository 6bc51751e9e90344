"""Verifies a bundle's graphs against the checkpoint on real rows: each stage, then end to end."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mmedge.export.bundle.examples import generate_batch, record_stage_calls
from mmedge.export.graph.fp16_conversion import write_fp16_emulation
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.bundle.loading import get_graph_paths, start_host_backend
from mmedge.runtime.bundle.manifest import Manifest, Target, VerificationResult
from mmedge.runtime.bundle.verification import (
    TOLERANCE,
    SelfTestError,
    compare_results,
    compute_row_errors,
    compute_verification_result,
    run_self_test,
)
from mmedge.runtime.model import Model
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.tables.row_batch import RowBatch, select_rows

log = logging.getLogger(__name__)


@dataclass
class VerificationError(Exception):
    stages: Sequence[str]  # The stages that may cause the mismatch.
    reason: str


class ReferenceOutputs:
    """The PyTorch modules' outputs, computed once for all targets."""

    def __init__(self, model: Model, batches: Sequence[RowBatch]) -> None:
        self.model, self.batches = model, batches
        # Batch sizes and lengths that differ from the traced ones, including a single row.
        small_batches = [
            select_rows(batch, range(min(batch.row_count, 7))) for batch in batches[:4]
        ]
        generated_batches = [generate_batch(model, 1, 100), generate_batch(model, 3, 101)]
        self.calls = record_stage_calls(model, [*small_batches, *generated_batches])

    @cached_property
    def result(self) -> InferenceResult:
        row_count = sum(batch.row_count for batch in self.batches)
        log.info(f"Running the checkpoint on {row_count:,} real rows.")
        return compute_verification_result(self.model.pipeline, self.batches)


@contextmanager
def open_host_backend(
    directory: Path, manifest: Manifest, target: Target, backend: str
) -> Iterator[HostBackend]:
    """Runs on this CPU: the `cpu` graphs on `backend`, or the `gpu` graphs with FP16 emulated."""
    if target == "cpu":
        yield start_host_backend(directory, manifest, backend)
        return
    graphs = get_graph_paths(directory, manifest, target)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        for name in _list_non_fp32_stages(manifest, target):
            write_fp16_emulation(graphs[name], Path(temporary_directory, graphs[name].name))
            graphs[name] = Path(temporary_directory, graphs[name].name)
        yield create_cpu_backend(graphs)


def describe_execution(manifest: Manifest, target: Target, backend: Backend) -> str:
    description = f"{backend.name} on {backend.device}"
    if target == "gpu" and backend.device == "cpu" and _list_non_fp32_stages(manifest, target):
        description += ", with FP16 rounding emulated"
    if manifest.has_onnxruntime_graphs_selected:
        return f"fused for onnxruntime, {description}"
    return description


def _list_non_fp32_stages(manifest: Manifest, target: Target) -> list[str]:
    return [
        name for name, stage in manifest.stages.items() if stage.graphs[target].precision != "fp32"
    ]


def verify_stages(
    directory: Path,
    manifest: Manifest,
    target: Target,
    backend: HostBackend,
    reference: ReferenceOutputs,
) -> None:
    for name, calls in reference.calls.items():
        errors = np.concatenate(
            [compute_row_errors(backend.run(name, call.inputs), call.outputs) for call in calls]
        )
        precision = manifest.stages[name].graphs[target].precision
        tolerance = TOLERANCE[precision]
        # One row may hold a near-tie, which the end-to-end check then counts. Generated rows can
        # exceed the INT8 calibration range, so there only the median error indicates a fault.
        max_outlier_count = len(errors) // 2 if precision in ("int8", "bf16") else 1
        if (errors > tolerance).sum() > max_outlier_count or not np.isfinite(errors).all():
            reason = (
                f"{name} is off by {errors.max():.2g} on the {target}; the limit is {tolerance:g}"
            )
            raise VerificationError([name], reason)
    try:
        run_self_test(directory, manifest, backend, target)
    except SelfTestError as error:
        raise VerificationError([error.stage], f"{error.stage} fails its self-test") from error


def verify_pipeline(
    directory: Path,
    manifest: Manifest,
    target: Target,
    backend: HostBackend,
    reference: ReferenceOutputs,
) -> list[VerificationResult]:
    expected, description = reference.result, describe_execution(manifest, target, backend)
    actual = compute_verification_result(
        Pipeline(manifest.spec, directory, backend), reference.batches
    )
    verification = compare_results(
        manifest, target, actual, expected, description, "the checkpoint"
    )
    if not verification.has_passed:
        raise VerificationError(_list_non_fp32_stages(manifest, target), str(verification))
    return [verification]
