import numpy as np
import pytest
import torch

from mmedge.runtime.preprocessing.categories import CategoryVocabulary
from mmedge.runtime.preprocessing.tabular import QuantileScale, TabularRecipe
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.train.methods.magnum.model import Magnum, create_branch
from mmedge.train.methods.magnum.settings import resolve_settings
from tests.support.stage_graphs import check_engine_builds, check_stage_graphs


def build_stage(number_count, **overrides):
    scale = QuantileScale(column="n", is_date=False, values=[0, 1], ranks=[0, 1])
    vocabulary = CategoryVocabulary(column="c", values=["a", "b"])
    recipe = TabularRecipe(scales=[scale] * number_count, vocabularies=[vocabulary] * 2)
    settings = resolve_settings("edge", overrides)
    branch, task = (
        create_branch("t", "t", recipe),
        ClassificationTask(column="y", classes=["a", "b"], weights=[1, 1]),
    )
    return Magnum([branch], task, settings, {}).stages["t_encoder"].eval()


def generate_inputs(row_count, number_count):
    numbers = np.zeros((row_count, number_count, 8), np.float32)
    numbers[..., 0], numbers[..., 1] = np.random.default_rng(0).random(numbers.shape[:2]), 1
    return {"numbers": numbers, "categories": np.full((row_count, 2), 2, np.int32)}


@pytest.mark.parametrize(
    ("number_count", "overrides", "expected"),
    [(30, {}, 32), (31, {}, 32), (998, {}, 32), (98, {"max_column_nodes": None}, 100)],
)
def test_every_column_reaches_one_of_a_bounded_number_of_nodes(number_count, overrides, expected):
    stage = build_stage(number_count, **overrides)
    numbers, categories = map(torch.tensor, generate_inputs(4, number_count).values())
    nodes, _, _ = stage(numbers.requires_grad_(), categories)
    assert nodes.shape[1] == expected
    nodes.square().sum().backward()
    assert numbers.grad[..., 0].all()
    assert stage.encoder.embeddings.grad.any(1).sum() == 2


def test_merged_nodes_start_centered_and_export(tmp_path):
    stage, example, inputs = build_stage(998), generate_inputs(2, 998), generate_inputs(64, 998)
    hidden = stage.encoder(*map(torch.tensor, inputs.values())).detach()
    assert hidden.mean(0).abs().mean() < 0.3 * hidden.std(0).mean()
    gpu_graph = check_stage_graphs(stage, example, [inputs], tmp_path)
    check_engine_builds(gpu_graph, stage, example, tmp_path)
