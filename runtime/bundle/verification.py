"""Comparing two runs of a model: one stage on stored inputs, or the pipeline on real rows."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array, Arrays, load_arrays
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.bundle.manifest import Manifest, Precision, Target, VerificationResult
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.request import InferenceResult, OutputRequest
from mmedge.runtime.tables.row_batch import RowBatch

TOLERANCE: dict[Precision, float] = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 0.1, "int8": 0.5}
DEFAULT_VERIFY_ROWS = 1000


class SelfTestError(MmedgeError):
    def __init__(self, stage: str, message: str) -> None:
        super().__init__(message)
        self.stage = stage


def compute_row_errors(actual: Arrays, expected: Arrays) -> Array:
    """Return each row's largest relative RMS error over a stage's outputs. NaN counts as inf."""
    errors = []
    for name, reference in expected.items():
        rows = reference.reshape(len(reference), -1)
        difference = actual[name].reshape(rows.shape) - rows
        rms_error = np.sqrt(np.square(difference, dtype=np.float64).mean(1))
        errors.append(rms_error / np.maximum(np.sqrt(np.square(rows).mean(1)), 0.1))
    max_errors: Array = np.nan_to_num(np.max(errors, axis=0), nan=np.inf)
    return max_errors


def save_self_test(path: Path, inputs: Arrays, outputs: Arrays) -> None:
    np.savez_compressed(path, **inputs, **outputs)  # type: ignore[arg-type]


def run_self_test(
    bundle_directory: Path,
    manifest: Manifest,
    backend: Backend,
    target: Target,
    tolerance_scale: float = 1.0,
) -> None:
    """Raise SelfTestError if a stage's outputs on `backend` differ from the checkpoint's."""
    for stage_name, stage in manifest.stages.items():
        arrays = load_arrays(bundle_directory / stage.self_test)
        inputs = {port.name: arrays[port.name] for port in stage.inputs}
        expected = {port.name: arrays[port.name] for port in stage.outputs}
        with backend.open_session() as session:
            outputs = session.run(stage_name, inputs)
            actual = {name: session.fetch(output) for name, output in outputs.items()}
        error = compute_row_errors(actual, expected).max()
        tolerance = tolerance_scale * TOLERANCE[stage.graphs[target].precision]
        if error > tolerance:
            raise SelfTestError(
                stage_name,
                f"{bundle_directory} failed its self-test on {backend.name} ({backend.device}): "
                f"{stage_name} has a relative error of {error:.2g}, and the tolerance is "
                f"{tolerance:g}. Try another --backend or --device, or export with "
                "--precision fp32.",
            )


def compute_verification_result(pipeline: Pipeline, batches: Iterable[RowBatch]) -> InferenceResult:
    """Compute the outputs that verification compares, omitting unreadable rows."""
    request = OutputRequest(bool(pipeline.spec.passes), pipeline.spec.shared_embeddings)
    result = InferenceResult.concat([pipeline.run(batch, None, request) for batch in batches])
    embeddings = {
        name: np.delete(vectors, result.unreadable_rows, 0)
        for name, vectors in result.embeddings.items()
    }
    return InferenceResult(
        np.delete(result.outputs, result.unreadable_rows, 0), {}, embeddings=embeddings
    )


def compare_results(
    manifest: Manifest,
    target: Target,
    actual: InferenceResult,
    expected: InferenceResult,
    ran_on: str,
    reference: str,
) -> VerificationResult:
    """`ran_on` and `reference` describe what computed `actual` and `expected`."""
    if not (row_count := len(expected.outputs)):
        raise MmedgeError("No row could be read for verification. Check --data and --media-root.")
    metrics: dict[str, Any] = {}
    if expected.embeddings:
        metrics["cosine"] = min(
            _compute_cosine_similarities(actual.embeddings[name], vectors).min(initial=1)
            for name, vectors in expected.embeddings.items()
        )
        metrics["least_cosine"] = 0.9999 if manifest.is_exact else 0.99
    if manifest.spec.label and (manifest.is_exact or not expected.embeddings):
        metrics |= _compare_outputs(manifest, actual.outputs, expected.outputs)
    return VerificationResult(
        target=target,
        precision=manifest.get_precision(target),
        ran_on=ran_on,
        reference=reference,
        rows=row_count,
        **metrics,
    )


def _compute_cosine_similarities(actual: Array, expected: Array) -> Array:
    is_present = ~np.isnan(expected[:, 0])
    x, y = actual[is_present].astype(np.float64), expected[is_present]
    norms = np.linalg.norm(x, axis=1) * np.linalg.norm(y, axis=1)
    similarities: Array = np.nan_to_num((x * y).sum(axis=1) / np.maximum(norms, 1e-30))
    return similarities


def _compare_outputs(manifest: Manifest, actual: Array, expected: Array) -> dict[str, Any]:
    errors = np.nan_to_num(np.abs(actual - expected).max(axis=1), nan=1.0)
    task, is_finite = manifest.spec.require_label(), np.isfinite(actual + expected).all(axis=1)
    metrics = {
        "close": (errors <= 1e-3).mean(),
        "same_label": (task.compute_agreement(actual, expected) * is_finite).mean(),
        "largest_gap": errors.max(),
    }
    if manifest.budget and not manifest.is_exact:
        metrics |= {
            "lost": task.compute_expected_drop(actual, expected) if is_finite.all() else 100,
            "allowed": manifest.budget.max_drop / 2,
        }
    return metrics
