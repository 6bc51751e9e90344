"""The GPU extras, resolved against the package index, and the lock file."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
X86, ARM = "x86_64-manylinux_2_39", "aarch64-manylinux_2_39"
# Since CUDA 13 these have no suffix, and their version gives the CUDA major.
UNSUFFIXED = {"cuda-bindings", "cuda-toolkit", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"}


@pytest.mark.index
@pytest.mark.parametrize("python", ["3.12", "3.14"])
@pytest.mark.parametrize(
    ("extras", "platform", "expected"),
    [
        ("gpu", X86, 13),
        ("gpu train serve", X86, 13),
        ("gpu-cu12 serve", X86, 12),
        ("jetson", ARM, 13),
        ("jetson train serve", ARM, 13),
    ],
)
def test_an_extra_resolves_to_one_cuda_major(extras, platform, expected, python):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", ROOT / "pyproject.toml"]
    command += ["--python-version", python, "--python-platform", platform]
    command += [f"--extra={extra}" for extra in extras.split()]
    pins = dict(re.findall(r"^(\S+)==(\S+)", subprocess.check_output(command, text=True), re.M))
    majors = {int(major) for name in pins for major in re.findall(r"-cu(\d\d)\b", name)}
    majors |= {int(pins[name].partition(".")[0]) for name in UNSUFFIXED & pins.keys()}
    assert majors == {expected}
    assert len(pins.keys() & {"onnxruntime", "onnxruntime-gpu"}) == 1 and "cuda-python" not in pins


def test_the_lock_file_names_no_index_and_pins_every_package():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    requirements = [line for line in lines if not line.startswith("#")]
    assert requirements and all(re.fullmatch(r"[\w.-]+==[^/]+", line) for line in requirements)
