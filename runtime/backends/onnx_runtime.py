"""Creates ONNX Runtime sessions, and the CPU backend that runs stages in them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmedge.runtime.arrays import Arrays
from mmedge.runtime.backends.graph_files import list_weight_paths
from mmedge.runtime.backends.host import HostBackend, StageFunction
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.cpu_limits import get_cpu_count
from mmedge.runtime.system.extras import format_install_command
from mmedge.runtime.system.forking import retain_after_fork

CUDA_PROVIDER = "CUDAExecutionProvider"
_MIN_MULTITHREADED_BYTES = 8 << 20  # A smaller stage finishes before a second thread wakes up.


def import_onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, when the library loads.
    try:
        import onnxruntime
    except ImportError as error:
        if error.name != "onnxruntime":
            raise MmedgeError(f"ONNX Runtime is installed but failed to load: {error}") from error
        raise MmedgeError(
            f"ONNX Runtime is not installed. Run: {format_install_command('cpu')}"
        ) from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_session(
    graph_path: Path,
    thread_count: int,
    provider: str,
    provider_options: Mapping[str, str],
    disabled_optimizers: Sequence[str] = (),
) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # It caches a memory plan for every input shape.
    # Otherwise an idle session's threads spin, on the cores that the next stage needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # It copies these buffers. Given a path, it would memory-map the weights.
    graph = graph_path.read_bytes()
    weights = {path.name: path.read_bytes() for path in list_weight_paths(graph_path, graph)}
    options.add_external_initializers_from_files_in_memory(
        list(weights), list(weights.values()), list(map(len, weights.values()))
    )
    try:
        session = onnxruntime.InferenceSession(
            graph,
            options,
            [(provider, dict(provider_options))],
            disabled_optimizers=disabled_optimizers,
            enable_fallback=False,  # By default, it retries on the CPU after a provider's error.
        )
    except Exception as error:  # Its exceptions share no base class.
        raise MmedgeError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {graph_path}: {error}"
        ) from error
    retain_after_fork(session)
    if provider not in session.get_providers():  # It falls back to the CPU without an error.
        raise MmedgeError(
            f"ONNX Runtime could not start its {provider}. Install the CUDA and cuDNN libraries "
            "that onnxruntime-gpu needs, or use --device cpu."
        )
    return session


def _create_cpu_stage(graph_path: Path) -> StageFunction:
    files = graph_path.parent.glob(f"{graph_path.name}*")
    is_large = sum(file.stat().st_size for file in files) > _MIN_MULTITHREADED_BYTES
    session = create_session(
        graph_path, get_cpu_count() if is_large else 1, "CPUExecutionProvider", {}
    )
    output_names = [output.name for output in session.get_outputs()]

    def run_stage(inputs: Arrays) -> Arrays:
        return dict(zip(output_names, session.run(output_names, inputs), strict=True))

    return run_stage


def create_cpu_backend(graph_paths: Mapping[str, Path]) -> HostBackend:
    stages = {name: _create_cpu_stage(path) for name, path in graph_paths.items()}
    return HostBackend("onnxruntime", "cpu", stages)
