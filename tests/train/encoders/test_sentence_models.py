"""Directories of `sentence-transformers`, against `transformers` and each mode's formula."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from mmedge import MmedgeError
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.train.encoders.factory import FeatureExtractor
from mmedge.train.encoders.families.base import PreprocessingOptions
from mmedge.train.encoders.loading import SourcePin, load_pretrained
from mmedge.train.stage import CPU, Stage, compute_branch_vectors
from tests.support.stage_graphs import check_engine_builds, check_stage_graphs
from tests.support.tiny_encoders import update_json

TEXTS = ["Hurry PLEASE", "dog", "ring twice " * 9 + "urgent"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DENSE_WEIGHT = torch.randn(12, 6 * 32, generator=torch.Generator().manual_seed(0)) / 20


@pytest.fixture
def write_model(encoder, tmp_path):
    """Return a function that writes a cased model with a prompt and a limit of 12 tokens."""

    def write(pooling, has_layers=False, subdirectory=""):
        directory = tmp_path / "encoder"
        transformer = shutil.copytree(encoder("bert"), directory / subdirectory)
        update_json(transformer / "tokenizer.json", normalizer=None)
        update_json(
            transformer / "sentence_bert_config.json", max_seq_length=12, do_lower_case=True
        )
        prompts = {"prompts": {"query": "Take it "}, "default_prompt_name": "query"}
        update_json(directory / "config_sentence_transformers.json", **prompts)
        update_json(directory / "Pooling/config.json", **pooling)
        update_json(directory / "Dense/config.json", activation_function="torch.nn.Tanh")
        save_file({"linear.weight": DENSE_WEIGHT}, directory / "Dense/model.safetensors")
        paths = {"Transformer": subdirectory, "Pooling": "Pooling"}
        paths |= {"Dense": "Dense", "Normalize": "Normalize"} if has_layers else {}
        modules = [{"type": f"models.{name}", "path": path} for name, path in paths.items()]
        (directory / "modules.json").write_text(json.dumps(modules))
        return load_pretrained(SourcePin(source=str(directory)), "text")

    return write


@pytest.fixture
def compute_features(tmp_path):
    def compute(pretrained):
        options = PreprocessingOptions(["text"], tmp_path, sample=RowBatch(1, {"text": ["dog"]}))
        recipe = pretrained.build_preprocessor(options)
        batch = RowBatch(len(TEXTS), {"text": TEXTS})
        prepared = recipe.load_preprocessor(tmp_path).prepare_inputs(batch, SINGLE_BUCKET)
        branch = Branch(name="text", modality="text", recipe=recipe, stages=[])
        stage = FeatureExtractor(branch, {"text": load_pretrained(pretrained.pin, "text")})
        features = compute_branch_vectors([stage], prepared.buckets, CPU)[prepared.index - 1]
        assert features.shape[1] == stage.width
        return features

    return compute


@pytest.fixture(scope="module")
def token_embeddings(encoder):
    """For each text. The tiny encoder's own tokenizer lowercases."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder("bert"))
    model = transformers.AutoModel.from_pretrained(encoder("bert"))
    options = {"truncation": True, "max_length": 12, "return_tensors": "pt"}
    return [model(**tokenizer(f"Take it {text}", **options))[0][0].detach() for text in TEXTS]


def pool_in_every_mode(tokens, start):
    x, weights = tokens[start:], torch.arange(start + 1.0, len(tokens) + 1)
    by_mode = [x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, weights @ x / weights.sum()]
    return torch.cat([*by_mode, x[-1]])


@pytest.mark.parametrize("subdirectory", ["", "0_Transformer"])
def test_casing_prompt_length_and_a_pooling_flag_apply(
    subdirectory, write_model, compute_features, token_embeddings
):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    actual = compute_features(write_model(flags, subdirectory=subdirectory))
    torch.testing.assert_close(actual, torch.stack([tokens[0] for tokens in token_embeddings]))


@pytest.mark.parametrize(("includes_prompt", "start"), [(True, 0), (False, 3)])
def test_every_pooling_mode(
    includes_prompt, start, write_model, compute_features, token_embeddings
):
    actual = compute_features(
        write_model({"pooling_mode": MODES, "include_prompt": includes_prompt})
    )
    expected = torch.stack([pool_in_every_mode(tokens, start) for tokens in token_embeddings])
    torch.testing.assert_close(actual, expected)


def test_output_layers_apply_and_later_edits_change_no_feature(
    write_model, compute_features, token_embeddings, tmp_path
):
    pretrained = write_model({"pooling_mode": MODES}, has_layers=True)
    update_json(tmp_path / "encoder/Pooling/config.json", pooling_mode=MODES[::-1])
    pooled = torch.stack([pool_in_every_mode(tokens, 0) for tokens in token_embeddings])
    expected = torch.nn.functional.normalize((pooled @ DENSE_WEIGHT.T).tanh())
    torch.testing.assert_close(compute_features(pretrained), expected)
    save_file({"linear.weight": -DENSE_WEIGHT}, tmp_path / "encoder/Dense/model.safetensors")
    with pytest.raises(MmedgeError, match="changed since training"):
        load_pretrained(pretrained.pin, "text")


class PoolingStage(Stage):
    outputs, supports_fp16 = ("features",), True

    def __init__(self, pooler):
        super().__init__()
        self.inputs, self.pooler = {"hidden": ("batch", "length"), "lengths": ("batch",)}, pooler

    def forward(self, hidden, lengths):
        return (self.pooler(hidden, lengths),)


def test_the_pooler_exports(write_model, tmp_path):
    def generate_inputs(*lengths):
        hidden = np.random.default_rng(0).standard_normal((len(lengths), max(lengths), 32), "f4")
        return {"hidden": hidden, "lengths": np.array(lengths, np.int32)}

    pretrained = write_model({"pooling_mode": MODES, "include_prompt": False}, has_layers=True)
    stage, example = PoolingStage(pretrained.pooler).eval(), generate_inputs(5, 7)
    gpu_graph = check_stage_graphs(stage, example, [generate_inputs(4, 512, 9)], tmp_path)
    check_engine_builds(gpu_graph, stage, example, tmp_path)
