import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.mock_cuda.environment import ROOT


@pytest.mark.index
def test_no_stage_copies_from_the_host_or_synchronizes(bundle, gfun_bundle, confu_bundle, tmp_path):
    """On the real CUDA provider, every stage is capturable and fusion reduces the launch count."""
    command = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--target", tmp_path]
    subprocess.run([*command, f"onnxruntime-gpu=={version('onnxruntime')}"], check=True)
    module = "benchmarks.gpu.onnxruntime_launches"
    output = subprocess.check_output(
        [sys.executable, "-m", module, bundle, gfun_bundle, confu_bundle],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    counts = {row["graph"]: row for row in map(json.loads, output.splitlines())}
    assert len(counts) > 25
    assert not [row for row in counts.values() if row["host_copies"] or row["waits"]]
    for name in ("text_encoder", "image0_encoder"):
        standard, fused = (
            counts[f"{bundle.name}/{name}.{suffix}"]["launches"]
            for suffix in ("gpu.onnx", "gpu.onnxruntime.onnx")
        )
        assert 20 < fused < 0.75 * standard
