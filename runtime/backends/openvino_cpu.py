"""Runs encoders in OpenVINO, which uses BF16 and INT8 instructions on CPUs that have them."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from mmedge.runtime.arrays import Arrays
from mmedge.runtime.backends.graph_files import verify_graph_files
from mmedge.runtime.backends.host import HostBackend, StageFunction
from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.bundle.manifest import Precision
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.cpu_limits import get_cpu_count
from mmedge.runtime.system.extras import format_install_command
from mmedge.runtime.system.forking import retain_after_fork
from mmedge.runtime.system.threads import get_worker_count


def import_openvino() -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # Otherwise the import sends telemetry.
    try:
        import openvino
    except ImportError as error:
        raise MmedgeError(
            f"OpenVINO is not installed. Run: {format_install_command('openvino')}"
        ) from error
    return openvino


def _create_core() -> Any:
    """Each backend has its own, whose idle threads end with it. A forked child would reuse them."""
    core = import_openvino().Core()
    core.set_property({"ENABLE_MMAP": False})
    return core


@cache
def has_native_bf16() -> bool:
    return "BF16" in _create_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@contextmanager
def _wrap_load_errors(graph_path: Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MmedgeError(f"OpenVINO cannot load {graph_path}: {error}") from error


class _OpenVinoStage:
    """A graph that is compiled on first use, and runs up to `stream_count` requests at once."""

    def __init__(
        self, core: Any, graph_path: Path, model: Any, precision: Precision, stream_count: int
    ) -> None:
        self._core, self._graph_path, self._model = core, graph_path, model
        is_bf16 = precision != "fp32" and has_native_bf16()
        self._config = {
            # By default, OpenVINO would run an FP32 graph in 16 bits too.
            "INFERENCE_PRECISION_HINT": "bf16" if is_bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": get_cpu_count(),
            "ENABLE_CPU_PINNING": False,  # Decoding and tokenization share these cores.
        }
        self._compiled_model: Any = None
        self._idle_requests: list[Any] = []
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        retain_after_fork(self)

    def __call__(self, inputs: Arrays) -> Arrays:
        request = self._acquire_request()
        if self._process_id == os.getpid():
            request.start_async(inputs, share_inputs=True)
            request.wait()
        else:  # A forked child lacks the stream's thread, and this call does not use it.
            request.infer(inputs, share_inputs=True, share_outputs=True)
        outputs = {name: request.get_tensor(port).data.copy() for name, port in self._outputs}
        self._idle_requests.append(request)
        return outputs

    def _acquire_request(self) -> Any:
        with self._lock:
            if self._compiled_model is None:
                with _wrap_load_errors(self._graph_path):
                    self._compiled_model = self._core.compile_model(
                        self._model, "CPU", self._config
                    )
                self._model = None
                self._outputs = [(port.any_name, port) for port in self._compiled_model.outputs]
            if self._idle_requests:
                return self._idle_requests.pop()
            return self._compiled_model.create_infer_request()


def create_openvino_backend(
    graph_paths: Mapping[str, Path], encoder_precisions: Mapping[str, Precision]
) -> HostBackend:
    """Only encoders use OpenVINO. ONNX Runtime is faster on the other stages' small operators."""
    backend = create_cpu_backend(
        {name: path for name, path in graph_paths.items() if name not in encoder_precisions}
    )
    core, models = _create_core(), {}
    # Read eagerly: by a stage's first use, another bundle may have replaced the files.
    for name in encoder_precisions:
        with verify_graph_files(graph_paths[name]), _wrap_load_errors(graph_paths[name]):
            models[name] = core.read_model(graph_paths[name])
    latency_stages, throughput_stages = (
        {
            name: _OpenVinoStage(core, graph_paths[name], models[name], precision, stream_count)
            for name, precision in encoder_precisions.items()
        }
        for stream_count in (1, get_worker_count())
    )
    stages: dict[str, StageFunction] = {**backend.stages, **latency_stages}
    return replace(backend, name="openvino", stages=stages, parallel_stages=throughput_stages)
