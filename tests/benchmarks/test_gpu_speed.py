import json
import multiprocessing
import sys

import pytest
import torch

from benchmarks.baselines.runtimes.geometric import EdgePooling
from benchmarks.gpu import speed
from benchmarks.support import timing


def merge_edges_by_index(pool, x, edge_index, batch, edge_score, merge=EdgePooling._merge_edges):
    """About half of the rows have tied edges, which PyTorch Geometric orders by rounding noise."""
    return merge(pool, x, edge_index, batch, edge_score - 5e-7 * torch.arange(len(edge_score)))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_the_benchmark_runs_on_a_cpu_and_all_implementations_agree(tmp_path, monkeypatch):
    """Without compiling or exporting, which take minutes."""
    options = ["--device", "cpu", "--small", "--skip", "onnxruntime", "-o", tmp_path / "b.json"]
    monkeypatch.setattr(sys, "argv", ["speed", *map(str, options)])
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    monkeypatch.setattr(timing, "ROUND_COUNT", 1)
    monkeypatch.setattr(EdgePooling, "_merge_edges", merge_edges_by_index)
    fork_context = multiprocessing.get_context("fork")  # A spawned worker would import PyTorch.
    monkeypatch.setattr(speed, "get_context", lambda method: fork_context)
    with pytest.raises(SystemExit) as exit_info:
        speed.main()
    assert not exit_info.value.code
    parts = json.loads((tmp_path / "b.json").read_text())["parts"]
    for method in ("magnum", "gfun", "confu"):
        arrays, files = (
            parts[f"{method}, batch 8"][f"from {source}"]
            for source in ("host arrays", "JPEG files")
        )
        assert len(arrays["sides"]) == len(files["sides"]) == 5
        gaps = [side.get("median_error_vs_paper_stack") for side in arrays["sides"].values()]
        # All but the budgeted plan.
        assert sum(gap is not None and gap < 2e-3 for gap in gaps) == 4
    pass_fractions = parts["gfun, batch 8"]["rows_that_reach_each_pass_of_the_plan"]
    assert [round(24 * fraction) for fraction in pass_fractions] == [24, 3, 1]
