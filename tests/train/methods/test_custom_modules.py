"""Encoders and fusions that the user supplies as PyTorch modules."""

import pytest
from torch import nn

import mmedge
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions
from tests.conformance.checks import CheckData, check_embeddings_agree, check_predictions_agree
from tests.support.birds import generate_birds
from tests.support.engines import build_stage_engine


class MeanEncoder(nn.Module):
    """Padding would change its output."""

    output_dim = 16

    def __init__(self, channels):
        super().__init__()
        self.frozen, self.linear = nn.Linear(channels, 8).requires_grad_(False), nn.Linear(8, 16)

    def forward(self, x):
        return self.linear(self.frozen(x).tanh().mean(1))


class PixelEncoder(nn.Sequential):
    output_dim = 6

    def __init__(self):
        super().__init__(nn.Conv2d(3, 6, 8), nn.Flatten())


def build_custom_modules():
    encoders = {"wings": MeanEncoder(2), "Photo": PixelEncoder()}
    return {"encoders": encoders, "fusions": {("wings", "photo"): nn.Linear(22, 128)}}


@pytest.fixture(scope="module")
def birds():
    return generate_birds(240, 0)


def test_confu_trains_loads_and_exports_custom_modules(birds, tmp_path):
    columns = {"image": "photo", "signal": "wings", "category": "name", "split": "part"}
    options = {"model": "confu", "epochs": 1, "batch_size": 16, "image_size": 8} | columns
    checkpoint = mmedge.train_model(birds, tmp_path / "m", **options, **build_custom_modules())
    model = mmedge.load(checkpoint, **build_custom_modules())
    assert evaluate_model(model, birds, ReadOptions())["retrieval"]["photo+wings->name"]["r1"] > 0.9
    bundle = mmedge.export_bundle(
        checkpoint, tmp_path / "b", data=birds[:50], device="cpu", **build_custom_modules()
    )
    data = CheckData(generate_birds(40, 1))
    check_embeddings_agree(mmedge.load(bundle, device="cpu"), model, data)
    check_embeddings_agree(model, model, data)  # The checkpoint pads no input of a custom module.
    with pytest.raises(mmedge.MmedgeError, match="trained with custom encoders"):
        mmedge.load(checkpoint)
    mismatched_encoders = {"wings": MeanEncoder(3), "photo": PixelEncoder()}
    with pytest.raises(mmedge.MmedgeError, match="do not fit your modules"):
        mmedge.load(checkpoint, **build_custom_modules() | {"encoders": mismatched_encoders})


def test_magnum_takes_audio_signals_vectors_and_a_custom_encoder(birds, tmp_path):
    custom_modules = {"encoders": {"photo": PixelEncoder()}}
    checkpoint = mmedge.train_model(
        birds, tmp_path / "m", label="kind", split="part", epochs=2, image_size=8, **custom_modules
    )
    model = mmedge.load(checkpoint, **custom_modules)
    assert [branch.modality for branch in model.spec.branches] == [
        "image",
        "audio",
        "signal: wings",
        "signal: size",
    ]
    assert evaluate_model(model, birds, ReadOptions())["accuracy"] > 0.95
    bundle = mmedge.export_bundle(
        checkpoint, tmp_path / "b", data=birds[:200], device="cpu", **custom_modules
    )
    exported_model, rows = mmedge.load(bundle, device="cpu"), generate_birds(200, 1)
    check_predictions_agree(exported_model, model, CheckData(rows, min_match_rate=0.995))
    rows[0]["size"], rows[1]["wings"] = [1, 2], [[1, 2, 3]]
    size_error, wings_error = exported_model.predict(rows[:2])["error"].to_pylist()
    assert "shape is [2]; expected [3]" in size_error and "expected [any, 2]" in wings_error
    stage_names = read_manifest(bundle).stages
    assert len(stage_names) == 10
    # The conformance tests build the audio encoder, a compressor of 9 nodes, and the heads.
    for name in ("image0_encoder", "signal0_encoder", "signal1_encoder", "signal1_compressor"):
        assert len(build_stage_engine(pytest.importorskip("tensorrt_rtx"), bundle, name)) > 1000
