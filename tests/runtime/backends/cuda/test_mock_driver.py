import json
import shutil
import subprocess
import sys

import pytest

from tests.support.mock_cuda.environment import ROOT, build_mock_driver, get_mock_environment

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)


@pytest.fixture
def run_on_mock(build_once):
    environment = get_mock_environment(build_once("mock-driver", build_mock_driver))

    def run(*arguments, **variables):
        return subprocess.run(
            [sys.executable, *arguments],
            env=environment | {name: str(value) for name, value in variables.items()},
            cwd=ROOT,
            capture_output=True,
            text=True,
        )

    return run


def test_the_gpu_code_on_the_mock_driver(run_on_mock, bundle, parcels, checkpoint, gfun, confu):
    options = ["-qWerror::pytest.PytestUnraisableExceptionWarning", "-p", "no:cacheprovider"]
    paths = {"BUNDLE": bundle, "TABLE": parcels, "MAGNUM": checkpoint, "GFUN": gfun, "CONFU": confu}
    run = run_on_mock("-m", "pytest", *options, *sorted(ROOT.glob("tests/**/*_cases.py")), **paths)
    assert run.returncode == 0, run.stdout + run.stderr


def test_check_gpu_reports_each_step_and_continues_after_a_failure(run_on_mock, tmp_path):
    """The benchmark needs PyTorch's own GPU, which the mock is not."""
    report_path, selected = tmp_path / "report.json", "residual_kernel or (main_job and tabular)"
    # One pytest worker, because each imports PyTorch.
    run = run_on_mock("tools/check_gpu.py", "-o", report_path, "-k", selected, PYTHON_CPU_COUNT=1)
    report = json.loads(report_path.read_text())
    assert run.returncode == 1 and "Failed: benchmark" in run.stdout
    assert {name: step["passed"] for name, step in report["steps"].items()} == {
        "backends": True,
        "tests": True,
        "benchmark": False,
    }
    assert report["gpu"]["name"] == "CPU mock" and "torch" in report["packages"]
    states = {(row["backend"], row["for"]): row["state"] for row in report["backends"]}
    assert states["tensorrt", "gpu"] == "works"
    assert 'pip install "mmedge[gpu]' in states["onnxruntime", "gpu"]
    outcomes = {test["name"]: test["outcome"] for test in report["tests"]}
    assert outcomes["test_main_job_agrees_with_the_cpu[tensorrt-tabular]"] == "passed"
    assert outcomes["test_main_job_agrees_with_the_cpu[onnxruntime-tabular]"] == "skipped"
