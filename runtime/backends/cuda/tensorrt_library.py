"""Imports the TensorRT package that supports a GPU, and raises the failures of its calls."""

import logging
from functools import cache
from importlib import import_module
from typing import Any

from mmedge.kernels.driver import CudaOutOfMemory, is_out_of_memory_message
from mmedge.runtime.errors import MmedgeError

log = logging.getLogger(__name__)

_MIN_VERSION = (10, 16)  # JetPack 7.2's.


def import_tensorrt(architecture: str) -> Any:
    """Returns the module that supports an `architecture` such as `sm_87`."""
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            trt = import_module(name)
        except ImportError as error:
            if error.name == name:
                continue
            raise MmedgeError(f"{name} is installed but failed to load: {error}") from error
        if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _MIN_VERSION:
            raise MmedgeError(f"TensorRT is {trt.__version__}. Expected 10.16 or later.")
        if name == "tensorrt_rtx" and get_rtx_target(trt, architecture) is None:
            raise MmedgeError(
                f"Only TensorRT-RTX is installed, which does not support {architecture}."
            )
        return trt
    raise MmedgeError("TensorRT is not installed.")


def get_rtx_target(trt: Any, architecture: str) -> Any:
    """Returns None for an unknown GPU, and for Turing, where TensorRT-RTX has no FP32 matmul."""
    name = architecture.replace("sm_", "SM")
    return None if name == "SM75" else getattr(trt.ComputeCapability, name, None)


@cache
def get_logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it receives, for the lifetime of the process."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            log.debug(message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors = [*self.errors[-4:], message]

    return Logger()


def check_result(trt: Any, result: Any, operation: str) -> Any:
    logger = get_logger(trt)
    errors, logger.errors = " ".join(logger.errors), []  # A successful call may log errors too.
    if result is None or result is False:
        if is_out_of_memory_message(errors):
            raise CudaOutOfMemory(f"TensorRT could not allocate the memory to {operation}")
        raise MmedgeError(f"TensorRT {trt.__version__} could not {operation}. {errors}")
    return result
