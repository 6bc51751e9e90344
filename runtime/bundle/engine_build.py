"""Builds a bundle's engines for this machine's GPU, and verifies them on real rows."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mmedge.runtime.backends.cache import get_cache_path, read_cache_entry, write_cache_entry
from mmedge.runtime.backends.cuda.requirements import describe_gpus
from mmedge.runtime.backends.devices import parse_device_index
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.bundle.loading import get_graph_paths, load_bundle
from mmedge.runtime.bundle.manifest import Manifest, VerificationResult
from mmedge.runtime.bundle.verification import compare_results, compute_verification_result
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.tables.row_batch import RowBatch

log = logging.getLogger(__name__)


def build_engines(
    bundle_directory: Path,
    manifest: Manifest,
    backend: str,
    device: str | None,
    batches: Sequence[RowBatch] = (),
    expected: InferenceResult | None = None,
) -> None:
    """`expected` is the checkpoint's result on `batches`. Without it, the CPU is the reference."""
    model = load_bundle(bundle_directory, backend, device or "cuda")
    log.info(f"Every stage is built and passed its self-test on {model.backend}.")
    if not batches:
        return
    reference = "the checkpoint"
    if expected is None:
        # Under a budget, the CPU's graphs may have another precision, and other rounding errors.
        target = manifest.list_targets()[0] if manifest.is_exact else "gpu"
        graphs = get_graph_paths(bundle_directory, manifest, target)
        cpu_pipeline = Pipeline(manifest.spec, bundle_directory, create_cpu_backend(graphs))
        expected = compute_verification_result(cpu_pipeline, batches)
        reference = f"the {target} graphs on the CPU"
    actual = compute_verification_result(model.pipeline, batches)
    ran_on = f"{model.backend} on {model.device}"
    manifest = manifest.select_graphs(model.backend)
    verification = compare_results(manifest, "gpu", actual, expected, ran_on, reference)
    if not verification.has_passed:
        raise MmedgeError(f"Verification failed: {verification}. Export with --precision fp32.")
    log.info(f"Verified: {verification}.")
    gpu = describe_gpus()[parse_device_index(model.device) or 0]
    write_cache_entry(
        _get_verification_path(manifest, gpu), verification.model_dump_json().encode()
    )


def read_local_verifications(manifest: Manifest) -> list[VerificationResult]:
    """The last verification on each GPU that this machine has now, with its current libraries."""
    paths = (_get_verification_path(manifest, gpu) for gpu in dict.fromkeys(describe_gpus()))
    records = filter(None, map(read_cache_entry, paths))
    return [VerificationResult.model_validate_json(record) for record in records]


def _get_verification_path(manifest: Manifest, gpu: str) -> Path:
    return get_cache_path(".verified", manifest.checksums, gpu)
