"""Checks mmedge on this machine's GPU, and writes one report to attach to a bug: `make check-gpu`.

It needs no network and no weights. A step that fails or times out does not stop the later ones.
"""

import argparse
import ctypes
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
PACKAGE_PREFIXES = ("cuda", "numpy", "nvidia", "onnx", "tensorrt", "torch", "transformers")
TESTS_TIME_SHARE = 0.6  # The benchmark gets the rest, and whatever the tests do not use.
LOG_CHARACTERS = 20_000


def describe_gpu():
    """Through the driver alone, so that a machine without a GPU fails before any install."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        sys.exit("make check-gpu needs an NVIDIA GPU, and no driver (libcuda.so.1) was found.")
    if status := driver.cuInit(0):
        sys.exit(f"make check-gpu needs an NVIDIA GPU, and cuInit failed with status {status}.")
    name, version = ctypes.create_string_buffer(256), ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), 0)
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)
    return {"name": name.value.decode(), "driver_cuda_version": f"{major}.{minor}"}


def describe_software():
    commit = None
    with suppress(OSError):
        command = ["git", "describe", "--always", "--dirty"]
        commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    packages = {
        package.name.lower(): package.version for package in reversed(list(distributions()))
    }
    return {
        "commit": commit,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpu_count": os.cpu_count(),
        "packages": {n: v for n, v in sorted(packages.items()) if n.startswith(PACKAGE_PREFIXES)},
    }


def run_step(arguments, timeout, stdout=None, **variables):
    """Run Python with these arguments. Returns the step's entry in the report."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"} | variables
    start_time, status = time.monotonic(), "timed out"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=environment,
            stdout=stdout or log,
            stderr=log,
            process_group=0,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout)
        finally:
            stop_process_group(process)
        log.seek(0)
        return {
            "passed": status == 0,
            "status": status,
            "seconds": round(time.monotonic() - start_time, 1),
            "log": log.read()[-LOG_CHARACTERS:],
        }


def stop_process_group(process):
    """SIGINT comes first, so that pytest writes the results that it has."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(5)


def check_backends(report, work_directory, timeout, options):
    results_path = work_directory / "info.json"
    with results_path.open("w") as stdout:
        step = run_step(["-m", "mmedge", "info", "--json"], timeout, stdout)
    report["backends"] = json.loads(results_path.read_text())["backends"] if step["passed"] else []
    if not any(row["for"] == "gpu" and row["state"] == "works" for row in report["backends"]):
        step["passed"] = False  # Every test of a bundle would be skipped.
    for row in report["backends"]:
        print(f"  {row['backend']} for {row['for']}: {row['state']}")
    return step


def run_tests(report, work_directory, timeout, options):
    """The main job comes first. Workers also keep one test's crash from ending the others."""
    results_path, worker_count = work_directory / "tests.xml", min(8, os.cpu_count())
    arguments = ["-m", "pytest", "-q", "-m", "gpu", "-k", options.keyword, "-n", worker_count]
    arguments += ["--maxschedchunk", 1, "-p", "no:cacheprovider", "--junitxml", results_path]
    arguments += ["-o", "junit_family=xunit1"]
    arguments += ["tests/gpu/test_main_job.py", "tests/gpu/test_gpu.py"]
    step = run_step(arguments, TESTS_TIME_SHARE * timeout, OMP_NUM_THREADS="1", MMEDGE_THREADS="2")
    cases = ElementTree.parse(results_path).iter("testcase") if results_path.exists() else []
    report["tests"] = [describe_test(case) for case in cases if case.get("name")]
    outcomes = [test["outcome"] for test in report["tests"]]
    print(
        "  "
        + ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes)))
    )
    for test in report["tests"]:
        if test["outcome"] in ("failure", "error"):
            print(f"  {test['name']}: {test['message'][:200]}")
    return step


def describe_test(case):
    test = {"name": case.get("name"), "outcome": "passed", "seconds": float(case.get("time"))}
    for child in case:
        if child.tag in ("failure", "error", "skipped"):
            test |= {"outcome": child.tag, "message": child.get("message"), "detail": child.text}
    return test | {entry.get("name"): entry.get("value") for entry in case.iter("property")}


def run_benchmark(report, work_directory, timeout, options):
    results_path = work_directory / "benchmark.json"
    arguments = ["-m", "benchmarks.gpu.speed", "--only", "magnum", "--only", "compressor"]
    arguments += ["--minutes", (timeout - 5) / 60, "-o", results_path, *options.benchmark_options]
    step = run_step(arguments, timeout)
    report["benchmark"] = json.loads(results_path.read_text()) if results_path.exists() else None
    print(*(f"  {line}" for line in step["log"].splitlines()[-5:]), sep="\n")
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to bench-gpu.")
    parser.add_argument("--minutes", type=float, default=7.8, help="the time limit of all steps")
    parser.add_argument("-k", "--keyword", default="", help="run only the tests that match")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "build" / "check-gpu.json")
    parser.add_argument("--detect", action="store_true", help="only check that there is a GPU")
    options, options.benchmark_options = parser.parse_known_args()
    deadline, gpu = time.monotonic() + 60 * options.minutes, describe_gpu()
    if options.detect:
        return
    report = {"gpu": gpu, **describe_software(), "steps": {}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    steps = {"backends": check_backends, "tests": run_tests, "benchmark": run_benchmark}
    with tempfile.TemporaryDirectory() as work_directory:
        for name, run in steps.items():
            print(f"Running {name} on {gpu['name']}.", flush=True)
            report["steps"][name] = run(
                report, Path(work_directory), deadline - time.monotonic(), options
            )
            text = json.dumps(report, indent=1).replace(str(Path.home()), "~")
            options.output.write_text(text)
    failed = [name for name, step in report["steps"].items() if not step["passed"]]
    print(f"Failed: {', '.join(failed)}." if failed else "Passed.", f"Wrote {options.output}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
