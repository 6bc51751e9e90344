import pytest
import torch

from benchmarks.baselines.runtimes.geometric import EdgePooling, GATv2Conv
from mmedge.train.methods.magnum.compressor import (
    Compressor,
    compute_edge_scores,
    find_neighbors,
    match_edges,
)

WIDTH = 16


def run_geometric(x, k, pool, attention, virtual_node):
    """One graph through PyTorch Geometric, with whether two of its edge scores tie."""
    node_count = len(x)
    distances = torch.cdist(x, x).detach().fill_diagonal_(torch.inf)
    sources = distances.topk(k, largest=False).indices
    edges = torch.stack([sources.flatten(), torch.arange(node_count).repeat_interleave(k)])
    has_tie = len({frozenset(row) for row in sources.tolist()}) < node_count
    merged = pool(x, edges, torch.zeros(node_count, dtype=torch.long))[0]
    all_nodes = torch.cat([merged, virtual_node[None]])
    complete_edges = (~torch.eye(len(all_nodes), dtype=torch.bool)).nonzero().T
    return attention(all_nodes, complete_edges)[-1], has_tie


@pytest.mark.parametrize(("node_count", "k"), [(4, 3), (9, 3), (9, 5), (20, 4)])
def test_it_equals_pytorch_geometric_on_untied_graphs_with_gradients(node_count, k):
    torch.manual_seed(0)
    pool = EdgePooling(WIDTH).double()
    attention = GATv2Conv(WIDTH, WIDTH, add_self_loops=False).double()
    attention.bias.data.normal_()
    virtual_node = torch.randn(WIDTH, dtype=torch.double, requires_grad=True)
    compared_count = 0
    for _ in range(200):
        x = torch.randn(node_count, WIDTH, dtype=torch.double, requires_grad=True)
        expected, has_tie = run_geometric(x, k, pool, attention, virtual_node)
        if has_tie:
            continue
        parameters = {
            "query": attention.lin_r(virtual_node) + attention.lin_l.bias,
            "attention": attention.att.flatten(),
            "bias": attention.bias + attention.lin_l.bias,
        }
        inputs = (
            x[None],
            (x @ pool.lin.weight[0, :WIDTH])[None],
            (x @ attention.lin_l.weight.T)[None],
        )
        (actual,) = torch.func.functional_call(Compressor(WIDTH, k), parameters, inputs)
        torch.testing.assert_close(actual[0], expected)
        leaves = [x, virtual_node, pool.lin.weight, *attention.parameters()]
        direction = torch.randn_like(expected)
        actual_gradients, expected_gradients = (
            torch.autograd.grad(y, leaves, direction) for y in (actual[0], expected)
        )
        torch.testing.assert_close(actual_gradients, expected_gradients)
        compared_count += 1
        if compared_count == 15:
            break
    assert compared_count >= 10


def test_ties_go_to_the_lowest_index():
    sources = find_neighbors(torch.zeros(1, 5, 3), k=2)
    assert sources.tolist() == [[[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]]
    matching = match_edges(compute_edge_scores(torch.zeros(1, 5), sources), sources)
    assert matching.tolist() == [[[1, 0], [0, 0], [0, 0], [0, 0], [0, 0]]]


def test_two_nodes_merge_and_one_passes_through():
    compressor = Compressor(3, k=3)
    values = torch.tensor([[[1.0, 2, 3], [3, 2, 1]]])
    assert compressor(values, torch.zeros(1, 2), values)[0].tolist() == [[6, 6, 6]]
    assert compressor(values[:, :1], torch.zeros(1, 1), values[:, :1])[0].tolist() == [[1, 2, 3]]


def test_a_graph_gives_the_same_output_alone_batched_and_with_noise():
    torch.manual_seed(0)
    compressor = Compressor(256, k=3)
    inputs = torch.randn(200, 9, 256), torch.randn(200, 9), torch.randn(200, 9, 256)
    (batched,) = compressor(*inputs)
    unbatched = torch.cat([compressor(*(t[i : i + 1] for t in inputs))[0] for i in range(200)])
    (perturbed,) = compressor(*(t + 1e-6 * torch.randn_like(t) for t in inputs))
    torch.testing.assert_close(unbatched, batched, atol=1e-4, rtol=0)
    torch.testing.assert_close(perturbed, batched, atol=1e-4, rtol=0)
