"""Selects a backend from the requested options and from what works on this machine."""

import logging
from collections.abc import Sequence

from mmedge.runtime.backends.cuda.requirements import DriverVersionError, check_gpu_backend
from mmedge.runtime.backends.devices import parse_device_index
from mmedge.runtime.backends.onnx_runtime import import_onnxruntime
from mmedge.runtime.backends.openvino_cpu import import_openvino
from mmedge.runtime.bundle.manifest import Target
from mmedge.runtime.errors import MmedgeError

log = logging.getLogger(__name__)

# In order of preference. In FP32, OpenVINO's speedup does not justify its load time.
BACKEND_TARGETS: list[tuple[str, Target]] = [
    ("tensorrt", "gpu"),
    ("onnxruntime", "gpu"),
    ("onnxruntime", "cpu"),
    ("openvino", "cpu"),
]


def get_backend_error(backend: str, target: Target, device_index: int = 0) -> MmedgeError | None:
    """Returns the error that keeps `backend` from starting here, or None. It runs no model."""
    try:
        if target == "gpu":
            check_gpu_backend(backend, device_index)
        else:
            import_onnxruntime()
            if backend == "openvino":
                import_openvino()
    except MmedgeError as error:
        return error
    return None


def select_backend(
    backend: str,
    device: str | None,
    targets: Sequence[Target],
    preferred_cpu_backend: str | None = None,
) -> tuple[str, int | None]:
    """Returns the first working backend that matches, and its GPU index (None for the CPU).

    `preferred_cpu_backend` is tried before the other CPU backend.
    """
    if backend not in ("auto", *dict(BACKEND_TARGETS)):
        raise MmedgeError(
            f"A bundle cannot run on {backend!r}. Expected auto, tensorrt, onnxruntime or openvino."
        )
    device_index = parse_device_index(device or "cuda")
    candidates = [
        (name, target)
        for name, target in BACKEND_TARGETS
        if backend in ("auto", name) and (not device or (target == "cpu") == (device_index is None))
    ]
    if not candidates:
        supported_device = "a GPU" if device_index is None else "the CPU"
        raise MmedgeError(f"{backend} runs only on {supported_device}. Remove --device {device}.")
    candidates.sort(key=lambda choice: choice[1] == "cpu" and choice[0] != preferred_cpu_backend)
    reasons = []
    for name, target in candidates:
        error: MmedgeError | None = MmedgeError(
            f"The bundle has no {target} graphs. Export with --target {target}."
        )
        if target in targets:
            error = get_backend_error(name, target, device_index or 0)
        if error is None:
            return name, device_index if target == "gpu" else None
        reasons.append(f"Cannot run {name} on the {target.upper()}. {error}")
        if isinstance(error, DriverVersionError) and (name, target) != candidates[-1]:
            log.warning(reasons[-1])
    raise MmedgeError("\n".join([*reasons, "`mmedge info` lists what works on this machine."]))
