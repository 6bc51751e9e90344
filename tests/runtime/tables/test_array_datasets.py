import os
import pickle

import numpy as np
import pytest

import mmedge
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader


def make_multibench_splits():
    rng, splits = np.random.default_rng(0), {}
    for split, row_count in (("train", 120), ("valid", 30), ("test", 40)):
        labels = rng.choice([-1.4, 2.2], (row_count, 1, 1))
        widths = {"vision": 5, "audio": 3, "text": 7}
        splits[split] = {
            name: (rng.normal(size=(row_count, 12, width)) + labels).astype("f4")
            for name, width in widths.items()
        }
        splits[split] |= {
            "labels": labels,
            "id": np.array([[split, i, 2] for i in range(row_count)], "S9"),
        }
    splits["train"]["audio"][0, 0, 0] = -np.inf
    splits["train"]["vision"] = np.asfortranarray(splits["train"]["vision"].astype(">f8"))
    splits["test"]["id"] = np.array([f"clip{i}" for i in range(40)], object)
    splits["valid"]["id"] = list(np.arange(30))
    return splits


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickle_arrays_round_trip(tmp_path, protocol):
    splits = make_multibench_splits()
    (tmp_path / "mosi.pkl").write_bytes(pickle.dumps(splits, protocol))
    columns = TableReader(tmp_path / "mosi.pkl").read_all().columns
    for name in ("vision", "audio", "text"):
        np.testing.assert_array_equal(
            columns[name], np.concatenate([arrays[name] for arrays in splits.values()])
        )
    assert [columns["id"][i] for i in (1, 121, -1)] == ["train 1 2", "1", "clip39"]
    assert columns["positive"] == [int(label > 0) for label in columns["labels"]]


def test_reading_a_pickle_executes_no_code(tmp_path):
    class MkdirOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    unsafe_content = {"train": {"id": np.array([MkdirOnLoad()], object)}}
    for content, message in (
        (unsafe_content, "would run code"),
        ({"train": 1}, "not in MultiBench's layout"),
    ):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(mmedge.MmedgeError, match=message):
            TableReader(tmp_path / "a.pkl").read_all()
    assert not (tmp_path / "ran").exists()


def test_multibench_trains_with_its_predefined_split(tmp_path):
    (path := tmp_path / "mosi.pkl").write_bytes(pickle.dumps(make_multibench_splits()))
    checkpoint = mmedge.train_model(path, tmp_path / "m", model="confu", epochs=1, batch_size=16)
    metrics = evaluate_model(mmedge.load(checkpoint), path, ReadOptions(), label_name="positive")
    assert metrics["rows"] == 40 and "vision+audio->text" in metrics["retrieval"]
    assert metrics["linear_probe"]["vision+audio"]["mean"] > 0.95


def test_av_mnist_trains_with_its_predefined_split(tmp_path, encoder):
    rng = np.random.default_rng(0)
    for split, row_count in (("train", 90), ("test", 20)):
        labels = rng.integers(3, size=row_count)
        arrays = {"image": rng.integers(80, size=(row_count, 784)) + 80.0 * labels[:, None]}
        arrays["audio"] = rng.random((row_count, 112, 112), "f4") + labels[:, None, None]
        for name, array in arrays.items():
            (tmp_path / "d" / name).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / "d" / name / f"{split}_data.npy", array)
        np.save(tmp_path / "d" / f"{split}_labels.npy", labels)
    options = {"model": "confu", "label": "label", "epochs": 1, "batch_size": 8}
    checkpoint = mmedge.train_model(
        tmp_path / "d", tmp_path / "m", image_encoder=encoder("vit"), **options
    )
    metrics = evaluate_model(mmedge.load(checkpoint), tmp_path / "d", ReadOptions())
    assert metrics["rows"] == 20 and metrics["retrieval"]["image+audio->text"]["r1"] == 1
    assert metrics["zero_shot"]["image+audio"]["accuracy"] == 1
    (tmp_path / "d" / "audio" / "test_data.npy").unlink()
    with pytest.raises(mmedge.MmedgeError, match="not in AV-MNIST's layout"):
        TableReader(tmp_path / "d").read_all()
