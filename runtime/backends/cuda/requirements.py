"""Checks each GPU backend's driver and package requirements, and describes how to meet them."""

from contextlib import suppress
from importlib.metadata import distributions
from itertools import count
from pathlib import Path
from typing import Any

from mmedge.runtime.backends.onnx_runtime import CUDA_PROVIDER, import_onnxruntime
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.extras import format_fresh_install_command

_JETSON_RELEASE_FILE = Path("/etc/nv_tegra_release")
_PIP_EXTRAS = {12: "gpu-cu12", 13: "gpu"}  # By CUDA major version.


class DriverVersionError(MmedgeError):
    """A package was built for a newer CUDA than the driver supports."""


def check_gpu_backend(backend: str, device_index: int) -> None:
    """Raises MmedgeError with the fix. For `tensorrt` it does not import ONNX Runtime."""
    try:
        from mmedge.kernels.compilation import get_nvrtc_major
        from mmedge.kernels.driver import CudaError, Gpu
    except ImportError as error:
        raise MmedgeError(f"It needs a GPU and cuda-bindings. {_describe_fix()}") from error
    try:
        gpu = Gpu(device_index)
    except CudaError as error:
        raise MmedgeError(f"It needs a GPU, and {error}.") from error
    fix = _describe_fix(gpu.driver_cuda_major)
    try:
        cuda_majors = {"NVRTC": get_nvrtc_major()}
        if backend == "tensorrt":
            from mmedge.runtime.backends.cuda.tensorrt_library import import_tensorrt

            cuda_majors["TensorRT"] = _get_tensorrt_cuda_major(import_tensorrt(gpu.architecture))
        else:
            cuda_majors["onnxruntime-gpu"] = _get_onnxruntime_cuda_major()
    except (CudaError, MmedgeError) as error:
        raise MmedgeError(f"{str(error).removesuffix('.')}. {fix}") from error
    for library, cuda_major in cuda_majors.items():
        if cuda_major > gpu.driver_cuda_major:
            raise DriverVersionError(
                f"{library} is built for CUDA {cuda_major}, and this driver supports only "
                f"CUDA {gpu.driver_cuda_major}. {fix}"
            )


def describe_gpus() -> list[str]:
    """By device index: the GPU, and the versions of the software that computes on it."""
    libraries = sorted(
        f"{package.name} {package.version}"
        for package in distributions()
        if (package.name or "").startswith(("tensorrt", "onnxruntime"))
    )
    descriptions = []
    with suppress(ImportError, RuntimeError):  # CudaError ends the enumeration.
        from mmedge.kernels.driver import Gpu

        for gpu in map(Gpu, count()):
            versions = ", ".join([f"CUDA {gpu.driver_cuda_major}", *libraries])
            descriptions.append(f"{gpu.name} ({gpu.architecture}), {versions}")
    return descriptions


def _describe_fix(driver_cuda_major: int = max(_PIP_EXTRAS)) -> str:
    """Recommends a new environment: two ONNX Runtime or CUDA builds overwrite each other."""
    if _JETSON_RELEASE_FILE.exists():
        return (
            "A Jetson needs JetPack 7.2, and runs TensorRT. In a new virtual environment with "
            f"--system-site-packages, run: {format_fresh_install_command('jetson')}"
        )
    if extra := _PIP_EXTRAS.get(min(driver_cuda_major, max(_PIP_EXTRAS))):
        return f"In a new virtual environment, run: {format_fresh_install_command(extra)}"
    return "Upgrade the NVIDIA driver to 580 or later."


def _get_tensorrt_cuda_major(trt: Any) -> int:
    """Derived from the wheel's name. Returns 0 for JetPack's build, which matches the driver."""
    wheels = {major: f"{trt.__name__}_cu{major}_bindings" for major in _PIP_EXTRAS}
    installed_majors = (major for major, name in wheels.items() if any(distributions(name=name)))
    return max(installed_majors, default=0)


def _get_onnxruntime_cuda_major() -> int:
    try:
        onnxruntime = import_onnxruntime()
    except MmedgeError as error:
        raise MmedgeError("onnxruntime-gpu is not installed") from error
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise MmedgeError("This ONNX Runtime has no CUDA provider")
    return int(onnxruntime.cuda_version.partition(".")[0] or 0)
