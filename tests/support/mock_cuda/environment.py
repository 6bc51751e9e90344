"""Runs a command on the mock driver and the mock TensorRT.

python -m tests.support.mock_cuda.environment make check-gpu PYTHON=python
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

MOCK_DIRECTORY = Path(__file__).parent
ROOT = MOCK_DIRECTORY.parents[2]


def build_mock_driver(directory):
    directory.mkdir(exist_ok=True)
    compiler = ["g++", "-std=c++20", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC"]
    sources = ["-Wl,-soname,libcuda.so.1", "-I", ROOT / "kernels", MOCK_DIRECTORY / "libcuda.cpp"]
    subprocess.run([*compiler, *sources, "-o", directory / "libcuda.so.1"], check=True)
    return directory


def get_mock_environment(driver_directory):
    """Environment variables for a subprocess, because the bindings load a driver only once."""
    return os.environ | {
        "LD_LIBRARY_PATH": str(driver_directory),
        "PYTHONPATH": str(MOCK_DIRECTORY / "site"),
        "MMEDGE_CACHE": str(driver_directory / "cache"),  # Keeps mock engines out of the real one.
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work_directory:
        environment = get_mock_environment(build_mock_driver(Path(work_directory)))
        sys.exit(subprocess.call(sys.argv[1:], env=environment))
