"""The kernels' source code, run through the real CUDA bindings. test_mock_driver.py runs these."""

import pytest
import torch
from mock_cuda import get_variable

import mmedge
from tests.support import kernel_checks
from tests.support.mock_cuda.library_mocks import mock_torch_cuda


@pytest.mark.parametrize(("node_count", "width", "k"), kernel_checks.COMPRESSOR_CASES)
def test_the_compressor_equals_the_reference(node_count, width, k):
    initial_count = get_variable("launches").value
    kernel_checks.check_compressor(node_count, width, k, row_count=5 if node_count > 20 else 12)
    assert get_variable("launches").value == initial_count + (1 if node_count <= 32 else 2)


@pytest.mark.parametrize(("node_count", "width", "k"), kernel_checks.COMPRESSOR_CASES[1:])
def test_the_training_kernels_match_standard_operators(node_count, width, k, monkeypatch):
    initial_count = get_variable("launches").value
    kernel_checks.check_matching(
        mock_torch_cuda(monkeypatch), "cpu", node_count, width, k, row_count=4
    )
    assert get_variable("launches").value == initial_count + 2


def test_the_knn_graph_is_limited_to_the_shared_memory_size(monkeypatch):
    kernels = mock_torch_cuda(monkeypatch)
    kernel_checks.check_matching(kernels, "cpu", 468, 2, 16, row_count=2)
    with pytest.raises(mmedge.MmedgeError, match=r"469 nodes with k = 16 .* lower --k"):
        kernels.match_edges(torch.ones(1, 469, 16), torch.zeros(1, 469, 16))


@pytest.mark.parametrize(("width", "dtype", "is_post_norm"), kernel_checks.ADD_NORM_CASES)
def test_add_norm_equals_the_reference(width, dtype, is_post_norm):
    kernel_checks.check_add_norm(width, dtype, is_post_norm)
