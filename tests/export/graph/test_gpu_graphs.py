import copy
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import mmedge
from mmedge.export.bundle import stage_writer
from mmedge.export.bundle.examples import StageCall
from mmedge.export.bundle.stage_writer import ExportableStage
from mmedge.export.graph.tracing import StageTrace
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.train.checkpoint import open_checkpoint
from mmedge.train.encoders.families.bert import BertFamily
from mmedge.train.encoders.prompted import build_padding_mask
from mmedge.train.encoders.sequences import halve_lengths
from mmedge.train.methods.magnum.nodes import NodeStage
from mmedge.train.stage import Stage, to_tensors
from mmedge.train.tracing.exporter import FUSED_OPSET
from tests.support.stage_graphs import run_emulated, run_graph


def count_operators(graph):
    return Counter(node.op_type for node in graph)


def test_the_default_text_encoder_builds_to_few_kernels_with_every_attention_fused(
    checkpoint, tmp_path
):
    pytest.importorskip("tensorrt_rtx")
    from benchmarks.gpu.tensorrt_kernels import build_plans

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12}  # MiniLM-L6's.
    model = transformers.BertModel(
        transformers.BertConfig(**sizes, intermediate_size=1536, vocab_size=200)
    )
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.01 * torch.randn_like(parameter)  # A bias of zeros would cost no kernel.
    loaded_checkpoint = open_checkpoint(checkpoint)
    text_encoder = BertFamily().build_encoder(None, model, None, prompt_count=8)
    stage = NodeStage(text_encoder, loaded_checkpoint.stages["text_encoder"].inputs, 256)
    stage.supports_fp16 = True
    loaded_checkpoint.stages["text_encoder"] = stage.requires_grad_(False).eval()
    plans = dict(build_plans(loaded_checkpoint, "text_encoder", tmp_path))
    assert plans["fp16"].fused_attention_count == plans["int8"].fused_attention_count == 6
    assert len(plans["fp16"].kernel_names) <= 60 and len(plans["int8"].kernel_names) <= 72


@pytest.mark.parametrize("name", ["text_encoder", "image0_encoder"])
def test_onnx_runtimes_graph_is_fused_and_shares_the_weights_file(name, bundle):
    entry = read_manifest(bundle).stages[name]
    assert entry.onnxruntime_gpu_graph.files[1:] == entry.graphs["gpu"].files[1:]
    fused, plain = (
        ir.load(bundle / graph.files[0]).graph
        for graph in (entry.onnxruntime_gpu_graph, entry.graphs["gpu"])
    )
    operators = count_operators(fused)
    expected = {"Attention": 1, "MultiHeadAttention": 1, "BiasGelu": 2, "Softmax": 0, "Erf": 0}
    assert {operator: operators[operator] for operator in expected} == expected
    assert operators["SkipLayerNormalization"] == 4
    fused_offsets, plain_offsets = (
        {getattr(value.const_value, "offset", None) for value in graph.initializers.values()}
        for graph in (fused, plain)
    )
    assert len(fused_offsets - plain_offsets) == 2  # The last layer's separate K and V weights.


@pytest.mark.parametrize("change_bias", [lambda bias: bias + 1, lambda bias: bias[:-1]])
def test_a_stage_that_fails_only_when_fused_loses_that_graph(
    change_bias, text_checkpoint, text_rows, tmp_path, monkeypatch
):
    def fuse_with_wrong_bias(model):
        initializers = model.graph.initializers
        bias = next(value for name, value in initializers.items() if name.endswith("project.bias"))
        bias.const_value = ir.tensor(change_bias(bias.const_value.numpy()))

    monkeypatch.setattr(stage_writer, "fuse_for_onnxruntime", fuse_with_wrong_bias)
    bundle = mmedge.export_bundle(
        text_checkpoint, tmp_path / "b", data=text_rows, target="gpu", device="cpu"
    )
    entry = read_manifest(bundle).stages["text_encoder"]
    assert (entry.graphs["gpu"].precision, entry.onnxruntime_gpu_graph) == ("fp16", None)
    assert not list(bundle.glob("*.onnxruntime.onnx"))


class CustomAttention(Stage):
    """Attention as a custom module or a `transformers` model might implement it."""

    outputs, supports_fp16 = ("y",), True

    def __init__(self, mask_kind, head_size, has_bias):
        super().__init__()
        torch.manual_seed(0)
        self.inputs, self.mask_kind = {"x": ("batch", "length"), "lengths": ("batch",)}, mask_kind
        self.projections = nn.ModuleList(nn.Linear(16, 2 * head_size, has_bias) for _ in "qkv")
        self.output = nn.Linear(2 * head_size, 16)
        self.requires_grad_(False).eval()

    def forward(self, x, lengths):
        heads = [linear(x).unflatten(-1, (2, -1)).transpose(1, 2) for linear in self.projections]
        mask = build_padding_mask(x, lengths, None)
        options = {
            "padding": {"attn_mask": mask, "scale": 0.7},
            "boolean": {"attn_mask": mask == 0},
            "additive": {"attn_mask": mask + x[:, None, None, :, 0]},
            "causal": {"is_causal": True},
        }[self.mask_kind]
        attended = F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)
        return (self.output(attended) * lengths[:, None, None],)


@pytest.mark.parametrize(
    ("mask_kind", "head_size", "has_bias", "is_fused"),
    [
        ("padding", 8, False, True),
        ("padding", 6, True, False),
        ("boolean", 8, True, False),
        ("additive", 8, True, False),
        ("causal", 8, True, False),
    ],
)
def test_rewritten_attention_equals_pytorchs(mask_kind, head_size, has_bias, is_fused, tmp_path):
    def make_inputs(lengths):
        x = np.random.default_rng(0).normal(size=(len(lengths), max(lengths), 16))
        return {"x": x.astype(np.float32), "lengths": np.array(lengths, np.int32)}

    stage, inputs = CustomAttention(mask_kind, head_size, has_bias), make_inputs([9, 1, 4])
    exportable = ExportableStage("s", copy.deepcopy(stage), StageCall(make_inputs([3, 5]), {}))
    expected = stage.run(to_tensors(inputs, "cpu"))["y"].numpy()
    fused = exportable.build_onnxruntime_gpu_graph()
    assert count_operators(fused.graph)["Attention"] == is_fused
    for model in (exportable.build_graph("gpu", "fp16", "tensorrt"), fused):
        np.testing.assert_allclose(run_emulated(model, inputs, tmp_path)["y"], expected, atol=0.02)


def test_lengths_beyond_fp16s_exact_integers_are_halved_exactly(tmp_path):
    class Halve(Stage):
        inputs, outputs = {"lengths": ("batch",)}, ("y",)

        def forward(self, lengths):
            return (halve_lengths(lengths),)

    inputs = {"lengths": np.arange(1, 3017, dtype=np.int32)}
    model = ExportableStage("s", Halve().eval(), StageCall(inputs, {})).build_graph(
        "gpu", "fp16", "tensorrt"
    )
    assert count_operators(model.graph) == {"Add": 1, "Div": 1}
    assert np.array_equal(run_emulated(model, inputs, tmp_path)["y"], (inputs["lengths"] + 1) // 2)


def test_rotary_tables_that_a_batch_shares_are_expanded_for_onnx_runtime(tmp_path):
    class Rotate(Stage):
        inputs, outputs = {"x": ("batch", "length")}, ("y",)

        def forward(self, x):
            positions = torch.arange(x.shape[1])[None, :, None].float()
            angles = positions @ torch.tensor([[[1.0, 0.1, 0.01, 0.001]]])
            angles, q = torch.cat([angles, angles], -1), x.transpose(1, 2)
            rotated = torch.cat([-q[..., 4:], q[..., :4]], -1)
            return (q * angles.cos().unsqueeze(1) + rotated * angles.sin().unsqueeze(1),)

    rng = np.random.default_rng(0)
    example, inputs = ({"x": rng.standard_normal((*s, 2, 8), "f4")} for s in ((2, 5), (3, 7)))
    model = StageTrace("s", Rotate().eval(), example).build_model(FUSED_OPSET)
    assert count_operators(model.graph)["RotaryEmbedding"] == 1
    expected = Rotate()(torch.tensor(inputs["x"]))[0]
    np.testing.assert_allclose(run_graph(model, inputs, tmp_path)["y"], expected, atol=1e-5)
