"""Each family trains, and its trained encoder exports. The conformance tests cover the others."""

import pytest

import mmedge
from mmedge.train.checkpoint import open_checkpoint
from mmedge.train.encoders.families import FAMILIES
from mmedge.train.stage import Network
from mmedge.train.verification import exportability
from mmedge.train.verification.stage_inputs import StageInputGenerator
from tests.support.predictions import compute_match_rate
from tests.support.stage_graphs import check_engine_builds, check_stage_graphs


@pytest.fixture
def table(rows):
    return [{name: row[name] for name in ("note", "photo", "route")} for row in rows[:80]]


@pytest.fixture
def train_checkpoint(table, encoder, tmp_path):
    def train(family, kind="text", **options):
        column, other_column = ("note", "photo") if kind == "text" else ("photo", "note")
        options |= {kind: column, f"{kind}_encoder": encoder(family), "ignore": other_column}
        output = tmp_path / "checkpoint"
        return mmedge.train_model(table, output, label="route", epochs=1, device="cpu", **options)

    return train


@pytest.mark.parametrize(
    ("family", "kind", "is_native"),
    [
        ("electra-shallow", "text", True),
        ("modernbert-shallow", "text", True),
        ("mpnet", "text", False),
        ("deberta-v2", "text", False),
        ("siglip-pair", "image", False),
    ],
)
def test_a_trained_encoder_exports_for_cpu_and_gpu(
    family, kind, is_native, train_checkpoint, table, tmp_path
):
    path = train_checkpoint(family, kind, preset="edge" if is_native else "paper")
    checkpoint = open_checkpoint(path)
    spec = checkpoint.metadata.spec
    network = Network(spec.branches, checkpoint.stages, [])
    (name,) = (generator := StageInputGenerator(network, spec.columns, path)).list_stage_names()
    example, *test_inputs = (generator.generate_inputs(name, row_count) for row_count in (2, 1, 7))
    stage = checkpoint.stages[name]
    assert stage.has_opaque_module != is_native
    gpu_graph = check_stage_graphs(stage, example, test_inputs, tmp_path)
    if is_native:
        expected = mmedge.load(path, device="cpu").predict(table)
        in_fp16 = mmedge.load(path, device="cpu", precision="fp16").predict(table)
        assert compute_match_rate(in_fp16, expected, tolerance=1e-2) >= 0.95
        check_engine_builds(gpu_graph, stage, example, tmp_path)


@pytest.mark.parametrize("family", ["electra", "modernbert"])
def test_a_checkpoint_from_before_its_native_family_keeps_its_predictions(
    family, train_checkpoint, table, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES, family)
        patch.setattr(exportability, "_TESTED_MODEL_TYPES", {family})
        checkpoint = train_checkpoint(family)
        expected = mmedge.load(checkpoint, device="cpu").predict(table)
    assert mmedge.load(checkpoint, device="cpu").predict(table).equals(expected)
