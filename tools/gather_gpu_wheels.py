"""Downloads the wheels that `make check-gpu` lacks on a GPU machine without a network.

Without --installed, that machine is assumed to have only a CUDA build of PyTorch.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
OUTPUT_DIRECTORY = ROOT / "build" / "gpu-wheels"
GLIBC_MINOR = 39  # Ubuntu 24.04's.
# On PyPI these are source packages, whose build fetches the wheel from NVIDIA.
TENSORRT_STUB = re.compile(r"tensorrt-cu\d+(-libs)?==")


def parse_pins(text):
    """By name, the version without its local part, such as +cu130."""
    pins = re.findall(r"^([\w.-]+)==([^\s+;]+)", text, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in pins}


def format_pins(pins):
    return [f"{name}=={version}" for name, version in pins.items()]


def resolve_pins(arguments, options, preferred):
    """uv keeps the versions in its output file wherever they satisfy the requirements."""
    with tempfile.TemporaryDirectory() as work_directory:
        output = Path(work_directory, "requirements.txt")
        output.write_text("\n".join(format_pins(preferred)))
        command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", *arguments]
        command += ["-o", output, "--python-version", options.python_version]
        command += ["--python-platform", f"{options.machine}-manylinux_2_{GLIBC_MINOR}"]
        subprocess.run(command, input="torch", text=True, check=True)
        return parse_pins(output.read_text())


def run_pip(*arguments):
    command = [sys.executable, "-m", "uv", "tool", "run", "--quiet", "pip", *arguments]
    return subprocess.run([*command, "--quiet", "--no-deps"], check=False).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--installed", type=Path, help="that machine's `pip freeze`")
    parser.add_argument("--extra", default="gpu", choices=["gpu", "gpu-cu12", "jetson"])
    parser.add_argument("--python-version", default="3.12")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    options = parser.parse_args()
    if options.installed:
        installed = parse_pins(options.installed.read_text())
    else:
        installed = resolve_pins(["-"], options, {})
    # Its PyTorch may come from another index, with other dependencies than PyPI's.
    arguments = [ROOT / "pyproject.toml", *(["--excludes", "-"] if "torch" in installed else [])]
    arguments += [f"--extra={extra}" for extra in (options.extra, "train", "test")]
    required = resolve_pins(arguments, options, installed)
    missing = format_pins(dict(required.items() - installed.items()))
    stubs = [pin for pin in missing if TENSORRT_STUB.match(pin)]
    tags = [*(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1)), "manylinux2014"]
    target = [f"--platform={tag}_{options.machine}" for tag in tags]
    target += ["--only-binary=:all:", "--python-version", options.python_version]
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    wheels = [pin for pin in missing if pin not in stubs]
    if wheels and run_pip("download", "-d", OUTPUT_DIRECTORY, *target, *wheels):
        sys.exit("pip could not download the wheels.")
    if stubs and run_pip("wheel", "-w", OUTPUT_DIRECTORY, *stubs):
        for path in OUTPUT_DIRECTORY.glob("tensorrt*"):
            path.unlink()
        print("TensorRT could not be fetched from NVIDIA, so the check will skip that backend.")
    sizes = [path.stat().st_size for path in OUTPUT_DIRECTORY.glob("*.whl")]
    print(f"Wrote {len(sizes)} wheels ({sum(sizes) / 1e6:,.0f} MB) to {OUTPUT_DIRECTORY}.")


if __name__ == "__main__":
    main()
