"""Checks of a checkpoint on the CUDA executor, for a GPU or the mock driver."""

import numpy as np
import pytest
import torch

import mmedge
from mmedge.runtime.backends.cuda.executor import CudaExecutor
from mmedge.runtime.backends.selection import get_backend_error
from tests.support.predictions import compute_match_rate, get_embeddings

# (probability tolerance, fraction of rows that may exceed it because of near-ties)
TOLERANCES = {"fp32": (1e-3, 0.005), "fp16": (0.02, 0.1), "bf16": (0.1, 0.2)}


def skip_if_unavailable(backend):
    if backend == "torch" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    if backend != "torch" and (error := get_backend_error(backend, "gpu")):
        pytest.skip(str(error))


def check_checkpoint(checkpoint_directory, precision, row_count):
    """Returns the model and its rows, which run twice with the same shapes in different orders."""
    cpu_model = mmedge.load(checkpoint_directory, device="cpu")
    model = mmedge.load(checkpoint_directory, device="cuda", precision=precision)
    assert isinstance(model.pipeline.backend, CudaExecutor) and model.backend == "torch"
    rows = cpu_model.pipeline.generate_rows(np.random.default_rng(0), row_count)
    for i, column in enumerate(model.spec.columns):
        rows[i % row_count][column.name] = None
    tolerance, outlier_fraction = TOLERANCES[precision]
    for ordered_rows in (rows[::-1], rows):
        actual, expected = model.predict(ordered_rows), cpu_model.predict(ordered_rows)
        assert compute_match_rate(actual, expected, tolerance) >= 1 - outlier_fraction
    if not model.spec.branches[0].is_view:
        actual, expected = get_embeddings(model.embed(rows)), get_embeddings(cpu_model.embed(rows))
        is_close = np.isclose(actual, expected, atol=5 * tolerance, equal_nan=True).all(axis=-1)
        assert is_close.mean() >= 1 - outlier_fraction
    return model, rows
