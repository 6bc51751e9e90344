import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn import functional as F

import mmedge
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions
from mmedge.train.checkpoint import read_checkpoint_metadata
from mmedge.train.methods.confu.contrastive import info_nce
from tests.conformance.checks import CheckData, check_embeddings_agree
from tests.support.birds import (
    BIRD_NAMES,
    encode_audio,
    generate_birds,
    synthesize_tone,
    write_video,
)
from tests.support.engines import build_all_engines
from tests.support.predictions import get_embeddings


def test_the_loss_is_cross_entropy_in_both_directions_and_equal_targets_are_not_negatives():
    a, b = F.normalize(torch.randn(2, 6, 8), dim=-1)
    targets, scores = torch.arange(6), a @ b.T / 0.07
    expected = (F.cross_entropy(scores, targets) + F.cross_entropy(scores.T, targets)) / 2
    torch.testing.assert_close(info_nce(a, b, targets, targets), expected)
    duplicated = torch.eye(8)[targets // 2]
    assert info_nce(duplicated, duplicated, targets // 2, targets // 2) < 1e-4


def train_on_xor(path, bit_count, row_count, **options):
    """The model and its rows. No validation or test pair is a training pair."""
    rng, rows = np.random.default_rng(0), []
    splits = rng.choice(["train", "val", "test"], (2**bit_count,) * 2, p=[0.7, 0.15, 0.15])
    for a, b in rng.integers(2**bit_count, size=(row_count, 2)):
        vectors = np.array([[a], [b], [a ^ b]]) >> np.arange(bit_count) & 1
        rows.append(dict(zip("abc", vectors, strict=True), split=str(splits[a, b])))
    return mmedge.load(
        mmedge.train_model(rows, path, model="confu", split="split", **options)
    ), rows


@pytest.mark.parametrize(
    ("bit_count", "epochs", "phases"),
    [(8, 2, ["unregularized"]), (3, 2, ["unregularized", "stop-gradient"])],
)
def test_fusion_solves_xor_on_unseen_pairs(tmp_path, bit_count, epochs, phases):
    model, rows = train_on_xor(tmp_path / "m", bit_count, 2700, epochs=epochs, batch_size=32)
    retrieval = evaluate_model(model, rows, ReadOptions())["retrieval"]
    pairwise_directions = ["a->b", "a->c", "b->a", "b->c", "c->a", "c->b"]
    assert list(retrieval) == [*pairwise_directions, "a+b->c", "a+c->b", "b+c->a"]
    for name, metrics in retrieval.items():
        assert metrics["r1"] >= 0.99 if "+" in name else metrics["r1"] < 4 / 2**bit_count, name
    history = read_checkpoint_metadata(tmp_path / "m").history
    assert list(dict.fromkeys(epoch.phase for epoch in history)) == phases


def test_fusion_learns_the_sum_of_two_categories(tmp_path):
    pairs = np.random.default_rng(0).integers(7, size=(1500, 2))
    rows = [{"a": f"a{a}", "b": f"b{b}", "c": f"c{(a + b) % 7}"} for a, b in pairs]
    path = mmedge.train_model(rows, tmp_path / "m", model="confu", epochs=1, batch_size=32)
    assert mmedge.load(path).evaluate(rows)["retrieval"]["a+b->c"]["r1"] >= 0.99


def test_the_pairwise_baseline_stays_at_chance_on_xor_and_says_so(tmp_path, capfd):
    model, rows = train_on_xor(tmp_path / "m", 7, 1200, fusion_weight=0, epochs=1, batch_size=16)
    assert "no better than chance" in capfd.readouterr().err
    embeddings = get_embeddings(model.embed(rows[:9]))
    np.testing.assert_allclose(
        embeddings[:, 3], F.normalize(torch.tensor(embeddings[:, :2].sum(1))), atol=1e-6
    )
    with pytest.raises(mmedge.MmedgeError, match="trained without --label"):
        model.predict(rows)


def test_evaluate_has_retrieval_zero_shot_and_probes(cli, confu, birds):
    metrics = json.loads(cli("evaluate", confu, birds, "--json").stdout)
    retrieval = metrics["retrieval"]
    assert metrics["rows"] == 300 and len(retrieval) == 9 and metrics["accuracy"] > 0.98
    assert retrieval["photo+call->name"]["r1"] > 0.97
    assert 0.35 < retrieval["call->name"]["r1"] < 0.65
    assert metrics["zero_shot"]["photo+call"]["accuracy"] == retrieval["photo+call->name"]["r1"]
    probes = metrics["linear_probe"]
    assert probes["photo+call"]["mean"] > 0.97 and probes["photo"]["mean"] < 0.65
    assert list(metrics["few_shot"]["photo"]) == ["1", "2", "5", "10", "20"]
    assert "20-shot" in cli("evaluate", confu, birds).stdout


def test_predict_uses_the_modalities_that_a_row_has(confu):
    model, rows = mmedge.load(confu), generate_birds(120, 5)
    labels = np.array([row["kind"] for row in rows])
    for columns, expected in (
        (["photo", "call"], 1),
        (["name"], 1),
        (["photo"], 0.5),
        (["call"], 0.5),
    ):
        predictions = model.predict([{name: row[name] for name in columns} for row in rows])
        accuracy = np.mean(predictions["prediction"].to_numpy() == labels)
        assert accuracy == pytest.approx(expected, abs=0.13)
        assert predictions["confidence"].to_numpy().mean() == pytest.approx(expected, abs=0.13)
    with pytest.raises(mmedge.MmedgeError, match="has no column 'photo', 'call', 'name'"):
        model.predict([{"other": 1}])


def test_class_texts_classify_a_table_that_training_never_saw(confu, tmp_path):
    rows = [
        {"photo": row["photo"], "call": row["call"], "species": "wxyz"[row["kind"]]}
        for row in generate_birds(80, 6)
    ]
    lines = [f"{name};{text}\n" for name, text in zip("WXYZ", BIRD_NAMES, strict=True)]
    (tmp_path / "c.csv").write_text("species;description\n" + "".join(lines * 2))
    model = mmedge.load(confu)
    metrics = evaluate_model(
        model, rows, ReadOptions(), label_name="species", classes=tmp_path / "c.csv"
    )
    assert metrics["accuracy"] == metrics["zero_shot"]["photo+call"]["accuracy"] > 0.95
    assert metrics["few_shot"]["photo+call"]["5"]["mean"] > 0.95
    assert metrics["retrieval"]["photo->name"]["rows"] == 0
    rows[0] |= {"photo": None, "call": None}
    rows[1]["call"] = None
    predictions = model.predict(rows, classes=dict(zip("wxyz", BIRD_NAMES, strict=True)))
    assert predictions["error"].to_pylist()[:2] == ["the row has no 'photo' or 'call'", None]
    assert np.mean(np.array(predictions["prediction"]) == [row["species"] for row in rows]) > 0.93


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"ignore": ["name", "wings", "size", "kind"]},
            "exactly three modalities.* has 2: 'photo' .image., 'call'",
        ),
        ({"ignore": ["name", "kind"]}, "exactly three modalities.* has 4"),
        ({"fusion_weight": 1.5}, "--fusion-weight is 1.5"),
        ({"model": "magnum"}, "needs --label"),
    ],
)
def test_invalid_options_are_reported(birds, tmp_path, options, message):
    with pytest.raises(mmedge.MmedgeError, match=message):
        mmedge.train_model(birds, tmp_path / "m", **{"model": "confu"} | options)


def test_whisper_and_video_fine_tune_and_export(encoder, tmp_path):
    rows = generate_birds(120, 0)
    for i, row in enumerate(rows):
        frame = np.full((16, 16, 3), 30 + 150 * (row["kind"] // 2) + i // 2, np.uint8)
        clip = write_video(tmp_path / f"{i}.mp4", [frame] * 9) if i % 2 else None
        # An encoder with random weights distinguishes amplitude, but not pitch.
        call = encode_audio(synthesize_tone(500, seed=i) / 100 ** (row["kind"] % 2))
        row |= {
            "film": clip.read_bytes() if clip else row["photo"],
            "call": call if i % 7 else None,
        }
    encoders = {"audio_encoder": encoder("whisper"), "image_encoder": encoder("vit")}
    options = {"model": "confu", "preset": "paper", "epochs": 2, "batch_size": 8, "split": "part"}
    checkpoint = mmedge.train_model(
        rows, tmp_path / "m", audio="call", video="film", category="name", **options, **encoders
    )
    model = mmedge.load(checkpoint)
    assert evaluate_model(model, rows, ReadOptions())["retrieval"]["call+film->name"]["r1"] > 0.8
    bundle = mmedge.export_bundle(checkpoint, tmp_path / "b", data=rows, device="cpu")
    check_embeddings_agree(mmedge.load(bundle, device="cpu"), model, CheckData(rows))
    assert build_all_engines(bundle) == 12


def test_a_table_that_lacks_a_modality_still_finds_its_test_rows(confu, birds):
    metrics = evaluate_model(
        mmedge.load(confu), pq.read_table(birds).drop_columns("name"), ReadOptions()
    )
    assert metrics["rows"] == metrics["retrieval"]["photo->call"]["rows"] == 300


def test_export_verified_the_embeddings(confu_bundle):
    assert all(check.cosine >= 0.9999 for check in read_manifest(confu_bundle).verification)
