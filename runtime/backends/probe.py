"""Runs a backend on a small graph, in a subprocess, since a broken installation may abort.

python -m mmedge.runtime.backends.probe BACKEND TARGET
"""

import signal
import subprocess
import sys
from pathlib import Path
from typing import cast

import numpy as np

from mmedge.runtime.backends.onnx_runtime import create_cpu_backend
from mmedge.runtime.backends.openvino_cpu import create_openvino_backend
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.backends.selection import get_backend_error
from mmedge.runtime.bundle.manifest import GraphEntry, StageEntry, Target, TensorEntry
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.system.atomic_files import compute_checksum

# y = softmax(x @ [[1, 2], [3, 5]]), with shape [batch, 2].
_GRAPH_PATH = Path(__file__).with_name("probe.onnx")
_TIMEOUT_SECONDS = 300


def probe_in_subprocess(module: str, *arguments: str) -> str | None:
    """Runs a module that exits with a message on failure. Returns that message, or None."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"It did not start within {_TIMEOUT_SECONDS} seconds."
    last_line = process.stderr.strip().rpartition("\n")[2]
    if process.returncode < 0:
        return f"It crashed with {signal.Signals(-process.returncode).name}. {last_line}".strip()
    if process.returncode:
        return last_line or f"It exited with status {process.returncode}."
    return None


def _check_backend(name: str, target: Target) -> None:
    if error := get_backend_error(name, target):
        raise error
    backend: Backend
    if target == "gpu":
        backend = _create_gpu_backend(name)
    elif name == "openvino":
        backend = create_openvino_backend({"probe": _GRAPH_PATH}, {"probe": "fp32"})
    else:
        backend = create_cpu_backend({"probe": _GRAPH_PATH})
    with backend.open_session() as session:
        actual = session.fetch(session.run("probe", {"x": np.eye(2, dtype=np.float32)})["y"])
    expected = 1 / (1 + np.exp([[1, -1], [2, -2]]))
    if not np.allclose(actual, expected, atol=1e-4):
        raise MmedgeError(f"It computed {actual.tolist()}. Expected {expected.round(4).tolist()}.")


def _create_gpu_backend(name: str) -> Backend:
    from mmedge.kernels.driver import Gpu
    from mmedge.runtime.backends.cuda.executor import CudaExecutor, wrap_startup_errors
    from mmedge.runtime.backends.cuda.kernel_stage import load_kernel_module
    from mmedge.runtime.backends.cuda.stage_loading import load_stage

    x, y = (TensorEntry(name=port, dtype="float32", shape=["batch", 2]) for port in "xy")
    graph = GraphEntry(files=[_GRAPH_PATH.name], precision="fp32")
    checksums = {_GRAPH_PATH.name: compute_checksum(_GRAPH_PATH)}
    entry = StageEntry(
        inputs=[x], outputs=[y], limits={"batch": 2}, graphs={"gpu": graph}, self_test=""
    )
    with wrap_startup_errors(name, 0), (gpu := Gpu(0)).push_context():
        load_kernel_module(0, "compressor")
        executor = CudaExecutor(name, gpu, [])
        branch_stream = executor.streams["probe"]
        executor.stages["probe"] = load_stage(
            _GRAPH_PATH.parent, entry, None, checksums, name, branch_stream
        )
    return executor


if __name__ == "__main__":
    try:
        _check_backend(sys.argv[1], cast(Target, sys.argv[2]))
    except MmedgeError as error:
        sys.exit(" ".join(str(error).split()))
