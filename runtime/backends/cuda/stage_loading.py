"""Loads a bundle's stages into an executor, as custom kernels or from their ONNX graphs."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mmedge.kernels.driver import Gpu
from mmedge.runtime.arrays import load_arrays
from mmedge.runtime.backends.cuda.branch_stream import BranchStream, DeviceStage
from mmedge.runtime.backends.cuda.executor import CudaExecutor, wrap_startup_errors
from mmedge.runtime.backends.cuda.kernel_stage import create_kernel_stage
from mmedge.runtime.backends.cuda.onnxruntime_stage import OnnxRuntimeStage
from mmedge.runtime.backends.cuda.tensorrt_profiles import list_profiles
from mmedge.runtime.backends.cuda.tensorrt_stage import TensorRTStage
from mmedge.runtime.bundle.manifest import Manifest, StageEntry
from mmedge.runtime.bundle.spec import Recipe


def create_cuda_backend(
    bundle_directory: Path, manifest: Manifest, backend_name: str, device_index: int
) -> CudaExecutor:
    with wrap_startup_errors(backend_name, device_index), (gpu := Gpu(device_index)).push_context():
        executor = CudaExecutor(backend_name, gpu, manifest.spec.branches)
        for name, entry in manifest.stages.items():
            recipe, branch_stream = manifest.spec.get_input_recipe(name), executor.streams[name]
            executor.stages[name] = load_stage(
                bundle_directory, entry, recipe, manifest.checksums, backend_name, branch_stream
            )
    if manifest.get_precision("gpu") == "int8":  # As on a CPU, padding must be batch-invariant.
        executor.bucket_limit = replace(executor.bucket_limit, pad_multiple=32)
    return executor


def load_stage(
    bundle_directory: Path,
    entry: StageEntry,
    recipe: Recipe | None,
    checksums: Mapping[str, str],
    backend_name: str,
    branch_stream: BranchStream,
) -> DeviceStage:
    files = entry.graphs["gpu"].files
    if entry.kernel:
        parameters = load_arrays(bundle_directory / entry.kernel.parameters)
        return create_kernel_stage(branch_stream, entry.kernel.name, parameters)
    if backend_name == "tensorrt":
        profiles, graph_key = list_profiles(entry, recipe), [checksums[file] for file in files]
        return TensorRTStage(
            branch_stream.gpu, bundle_directory / files[0], entry, profiles, graph_key
        )
    return OnnxRuntimeStage(bundle_directory / files[0], entry, branch_stream)
