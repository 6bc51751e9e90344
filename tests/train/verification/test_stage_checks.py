"""What cannot be exported is refused before training, and what has changed since is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import mmedge
from mmedge.train.verification import exportability
from tests.support.tiny_encoders import update_json

VECTOR_ROWS = [{"x": [i / 40, i % 3, -1], "y": i % 2} for i in range(40)]


class VectorEncoder(nn.Linear):
    output_dim = 4

    def __init__(self, activation):
        super().__init__(3, 4)
        self.activation = activation

    def forward(self, x):
        return self.activation(super().forward(x))


@pytest.fixture
def train(tmp_path):
    return lambda table, **options: mmedge.train_model(
        table, tmp_path / "checkpoint", epochs=1, device="cpu", **options
    )


@pytest.fixture
def train_on_column(train, rows):
    def train_on(kind, directory):
        column = "note" if kind == "text" else "photo"
        table = [{name: row[name] for name in (column, "route")} for row in rows[:60]]
        return train(table, label="route", **{kind: column, f"{kind}_encoder": directory})

    return train_on


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot export the stage signal0_encoder"),
        (lambda x: x * (1 + torch.compiler.is_exporting()), "ONNX graph and PyTorch differ"),
        (nn.functional.dropout, "Two runs in evaluation mode differ"),
        (lambda x: x.missing_attribute, "raises AttributeError"),
    ],
)
def test_a_custom_module_that_would_not_export_is_refused(
    activation, expected, train, tmp_path, capsys
):
    with pytest.raises(mmedge.MmedgeError, match=expected):
        train(VECTOR_ROWS, label="y", encoders={"x": VectorEncoder(activation)})
    assert not list(tmp_path.iterdir()) and "def forward" not in capsys.readouterr().err


@pytest.mark.parametrize("family", ["fnet", "convbert"])
def test_an_encoder_whose_outputs_depend_on_padding_is_refused(family, train_on_column, encoder):
    with pytest.raises(mmedge.MmedgeError, match=rf"{family} encoder is not supported.*padding"):
        train_on_column("text", encoder(family))


def test_albert_takes_prompts_of_its_embedding_width(train_on_column, encoder, monkeypatch):
    monkeypatch.setattr(exportability, "_TESTED_MODEL_TYPES", {"albert"})
    assert mmedge.load(train_on_column("text", encoder("albert")), device="cpu").spec.branches


def test_a_custom_module_with_other_code_is_refused(train, monkeypatch):
    monkeypatch.setattr(exportability, "_check_graph", lambda *args: None)
    checkpoint = train(VECTOR_ROWS, label="y", encoders={"x": VectorEncoder(torch.tanh)})
    mmedge.load(checkpoint, encoders={"x": VectorEncoder(torch.tanh)})
    with pytest.raises(mmedge.MmedgeError, match="signal0_encoder have changed since training"):
        mmedge.load(checkpoint, encoders={"x": VectorEncoder(torch.relu)})


@pytest.mark.parametrize(
    ("family", "kind", "file_name", "fields"),
    [
        ("vit", "image", "preprocessor_config.json", {"image_mean": [0.5, 0.5, 0.501]}),
        ("siglip-pair", "image", "processor_config.json", {"image_processor": {}}),
        ("bert", "text", "config.json", {"num_attention_heads": 4}),
    ],
)
def test_an_edited_configuration_is_refused_by_name(
    family, kind, file_name, fields, train_on_column, encoder, tmp_path
):
    directory = shutil.copytree(encoder(family), tmp_path / "encoder")
    checkpoint = train_on_column(kind, directory)
    update_json(directory / "config.json")  # Only its formatting changes.
    mmedge.load(checkpoint, device="cpu")
    update_json(directory / file_name, **fields)
    with pytest.raises(mmedge.MmedgeError, match=f"/{file_name} has changed since training"):
        mmedge.load(checkpoint, device="cpu")


def test_swapped_weights_fail_the_self_test(train_on_column, encoder, tmp_path):
    directory = shutil.copytree(encoder("bert"), tmp_path / "encoder")
    checkpoint, path = train_on_column("text", directory), directory / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    key, value = (f"encoder.layer.0.attention.self.{name}.weight" for name in ("key", "value"))
    save_file(weights | {key: weights[value], value: weights[key]}, path)
    with pytest.raises(mmedge.MmedgeError, match="Restore the encoder's files"):
        mmedge.load(checkpoint, device="cpu")
