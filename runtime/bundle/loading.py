"""Loads a bundle: verifies its checksums, selects a backend and runs the self-tests."""

import logging
from pathlib import Path

from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.backends.openvino_cpu import create_openvino_backend, has_native_bf16
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.backends.selection import select_backend
from mmedge.runtime.bundle.directory import MANIFEST_FILE, VerifiedPath, verify_checksums
from mmedge.runtime.bundle.manifest import Manifest, Target
from mmedge.runtime.bundle.record import (
    compute_record_checksum,
    create_corruption_error,
    read_record,
)
from mmedge.runtime.bundle.verification import run_self_test
from mmedge.runtime.model import Model
from mmedge.runtime.pipeline import Pipeline

log = logging.getLogger(__name__)


def read_manifest(directory: Path) -> Manifest:
    manifest = read_record(Manifest, directory / MANIFEST_FILE)
    for name, stage in manifest.stages.items():
        if not stage.list_files() <= manifest.checksums.keys():
            raise create_corruption_error(
                directory / MANIFEST_FILE, f"a file of {name} has no checksum"
            )
    verify_checksums(directory, manifest.checksums)
    return manifest


def get_graph_paths(directory: Path, manifest: Manifest, target: Target) -> dict[str, Path]:
    return {
        name: directory / stage.graphs[target].files[0] for name, stage in manifest.stages.items()
    }


def start_backend(
    directory: Path, manifest: Manifest, backend_name: str, device_index: int | None
) -> Backend:
    """On the GPU `device_index`, or on the CPU if that is None."""
    if device_index is not None:
        from mmedge.runtime.backends.cuda.stage_loading import (
            create_cuda_backend,  # Needs cuda-bindings.
        )

        return create_cuda_backend(directory, manifest, backend_name, device_index)
    return start_host_backend(directory, manifest, backend_name)


def start_host_backend(directory: Path, manifest: Manifest, backend_name: str) -> HostBackend:
    graphs = get_graph_paths(directory, manifest, "cpu")
    if backend_name != "openvino":
        return create_cpu_backend(graphs)
    encoder_precisions = {
        name: manifest.stages[name].graphs["cpu"].precision
        for name in manifest.spec.list_encoder_stages()
    }
    return create_openvino_backend(graphs, encoder_precisions)


def load_bundle(directory: Path, backend: str = "auto", device: str | None = None) -> Model:
    manifest = read_manifest(directory)
    directory = VerifiedPath(directory, checksums=manifest.checksums)
    checksum, preferred_backend = compute_record_checksum(manifest), manifest.preferred_cpu_backend
    backend_name, device_index = select_backend(
        backend, device, manifest.list_targets(), preferred_backend
    )
    target: Target = "cpu" if device_index is None else "gpu"
    manifest = manifest.select_graphs(backend_name)
    started_backend = start_backend(directory, manifest, backend_name, device_index)
    run_self_test(directory, manifest, started_backend, target)
    log.info(
        f"Running on {backend_name}, {started_backend.device}, {manifest.get_precision(target)}."
    )
    if preferred_backend == "openvino" and device_index is None:
        if backend_name != "openvino":
            log.warning("This plan was chosen for OpenVINO, and is slower without it.")
        has_bf16 = any(
            stage.graphs["cpu"].precision == "bf16" for stage in manifest.stages.values()
        )
        if has_bf16 and not (backend_name == "openvino" and has_native_bf16()):
            log.warning("Its BF16 stages are computed in FP32 here.")
    return Model(directory, Pipeline(manifest.spec, directory, started_backend), checksum)
