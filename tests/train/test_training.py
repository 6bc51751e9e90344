import numpy as np
import pytest

import mmedge
from mmedge.train.checkpoint import read_checkpoint_metadata
from mmedge.train.trainer import loop
from mmedge.train.trainer.supervised import SupervisedTask
from tests.support.predictions import get_probabilities


def generate_numeric_rows(row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"x": x, "z": z, "same": 1.5, "c": "ab"[i % 2], "y": int(x > 0.5)}
        for i, (x, z) in enumerate(rng.normal(size=(row_count, 2)).tolist())
    ]


def read_weights(checkpoint_directory):
    return (checkpoint_directory / "weights.safetensors").read_bytes()


def test_a_seed_reproduces_and_a_resumed_run_equals_an_uninterrupted_one(
    parcels, encoder, tmp_path, monkeypatch
):
    def train(name, **options):
        options = {"label": "route", "ignore": "photo", "epochs": 3, "device": "cpu"} | options
        return mmedge.train_model(parcels, tmp_path / name, text_encoder=encoder("bert"), **options)

    expected = read_weights(train("a"))
    assert read_weights(train("b", seed=1)) != expected
    allowed_steps, original = iter(range(13)), SupervisedTask.compute_loss

    def compute_loss_or_interrupt(self, batch):
        if next(allowed_steps, None) is None:
            raise KeyboardInterrupt
        return original(self, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_SAVE_SECONDS", 0)
        patch.setattr(SupervisedTask, "compute_loss", compute_loss_or_interrupt)
        train("c")
    assert not (tmp_path / "c").exists()
    (resume_directory,) = tmp_path.glob("c.*.resume")
    with pytest.raises(mmedge.MmedgeError, match="other rows or settings"):
        train("c", resume=True, k=4)
    allowed_steps = iter(range(3 * 9 - 13))  # Only the remaining steps.
    with monkeypatch.context() as patch:
        patch.setattr(SupervisedTask, "compute_loss", compute_loss_or_interrupt)
        assert read_weights(train("c", resume=True)) == expected
    assert next(allowed_steps, None) is None and not resume_directory.exists()
    assert read_weights(train("c", resume=True)) == expected
    with pytest.raises(mmedge.MmedgeError, match="nothing to resume"):
        train("c", resume=True, group="posted")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


def test_numbers_alone_learn_a_threshold_despite_missing_and_infinite_values(tmp_path):
    table = generate_numeric_rows()
    table[0]["z"], table[1]["z"], table[2]["z"] = float("nan"), float("inf"), None
    model = mmedge.load(mmedge.train_model(table, tmp_path / "m", label="y"))
    new_rows = generate_numeric_rows(seed=1)
    new_rows[0]["z"], new_rows[1]["c"] = -float("inf"), "never seen"
    predictions = model.predict(new_rows)
    assert np.isfinite(get_probabilities(predictions)).all()
    assert np.mean(predictions["prediction"].to_numpy() == [row["y"] for row in new_rows]) > 0.95
    with pytest.raises(mmedge.MmedgeError, match="Pass --data"):
        mmedge.export_bundle(tmp_path / "m", tmp_path / "b")


def test_training_stops_early_when_nothing_improves(tmp_path, caplog):
    table = [row | {"y": i // 2 % 2} for i, row in enumerate(generate_numeric_rows())]
    checkpoint = mmedge.train_model(table, tmp_path / "m", label="y", epochs=200)
    history = read_checkpoint_metadata(checkpoint).history
    assert len(history) == loop.find_best_epoch(history) + 1 + 9  # 60 steps, at 7 per epoch.
    assert "hardly better than a constant prediction" in caplog.text


def test_a_later_epoch_is_preferred_only_within_the_noise_margin():
    scores = 0.5, 0.6, 0.595, 0.4
    history = [
        loop.EpochRecord(train_loss=1, val_loss=1, val_score=score, seconds=1) for score in scores
    ]
    assert (loop.find_best_epoch(history), loop.find_best_epoch(history, score_tolerance=0.01)) == (
        1,
        2,
    )
