import io
import json
import random
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import mmedge
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.outputs import to_embedding_matrix
from mmedge.runtime.tables.table_reader import ReadOptions
from mmedge.train.checkpoint import read_checkpoint_metadata
from mmedge.train.methods.gfun import folds, stacking, training
from mmedge.train.trainer import feature_cache, loop
from tests.conformance.checks import CheckData, check_predictions_agree
from tests.support.blocked_imports import TRAINING_LIBRARIES, run_offline_without
from tests.support.engines import build_all_engines
from tests.support.glami import CLASS_WORDS, read_shop, write_word_vectors
from tests.support.predictions import get_probabilities

TERM_VIEWS = ["tfidf", "word-class"]


def test_glamis_layout_trains_unchanged_and_the_ensemble_beats_each_view(cli, gfun, shop_test):
    assert [
        (column.name, column.kind) for column in read_checkpoint_metadata(gfun).spec.columns
    ] == [
        ("image_id", "image"),
        ("geo", "language"),
        ("name", "text"),
        ("description", "text"),
    ]
    metrics = json.loads(cli("evaluate", gfun, shop_test, "--json").stdout)
    views, languages = metrics["views"], metrics["languages"]
    assert list(views) == ["text", "image", "tfidf", "word-class", "aligned"]
    assert metrics["micro"] == metrics["accuracy"] > 0.86
    assert 0.7 < max(view["accuracy"] for view in views.values()) < metrics["micro"] - 0.05
    accuracies = [language["accuracy"] for language in languages.values()]
    assert metrics["macro"] == pytest.approx(np.mean(accuracies))
    # The training table has no Hungarian, but the aligned word vectors cover it.
    assert views["tfidf"]["rows"] == 300 - languages["hu"]["rows"]
    assert "hu" not in views["tfidf"]["languages"]
    assert views["aligned"]["languages"]["hu"]["accuracy"] > 0.65
    assert languages["hu"]["accuracy"] > 0.8
    stdout = cli("evaluate", gfun, shop_test).stdout
    assert "macro top5" in stdout and "word-class" in stdout


def test_the_remaining_views_predict_when_an_input_is_missing(gfun, shop_test):
    model, rows = mmedge.load(gfun), read_shop(shop_test)

    def evaluate_with(cells):
        changed_rows = [row | cells for row in rows]
        return evaluate_model(model, changed_rows, ReadOptions(shop_test.parent), "all")

    for cells in ({"image_id": ""}, {"name": "", "description": ""}, {"geo": "fi"}, {"geo": None}):
        metrics = evaluate_with(cells)
        assert metrics["errors"] == 0 and metrics["accuracy"] > 0.68, cells
        assert metrics["calibration_error"] < 0.12
    assert metrics["macro"] is None and metrics["views"]["tfidf"]["rows"] == 0
    without_input = model.predict([dict.fromkeys(rows[0])])
    # The calibration's shift is fitted on about 57 validation rows per class.
    np.testing.assert_allclose(get_probabilities(without_input), 0.25, atol=0.1)


def test_a_language_code_and_an_image_id_are_normalized(gfun, shop_test):
    model, rows = mmedge.load(gfun), read_shop(shop_test)
    retyped_rows = [
        row | {"geo": f" {row['geo'].upper()}", "image_id": float(row["image_id"])} for row in rows
    ]
    assert model.predict(retyped_rows, media_root=shop_test.parent) == model.predict(shop_test)
    with pytest.raises(mmedge.MmedgeError, match="has no column 'geo'"):
        model.predict([{name: cell for name, cell in rows[0].items() if name != "geo"}])


def test_inference_reproduces_the_posteriors_that_the_meta_classifier_was_fitted_on(
    shop, train_shop, tmp_path, monkeypatch
):
    recorded = {}

    def record_and_fit(model, posteriors, context, *args):
        row_indices = context.folds.held_out_rows
        is_validation = context.folds.fold_ids[row_indices] == folds.FINAL_FOLD
        recorded.update(rows=row_indices[is_validation], posteriors=posteriors[is_validation])
        return stacking.fit_meta_classifier(model, posteriors, context, *args)

    monkeypatch.setattr(training, "fit_meta_classifier", record_and_fit)
    files = {"CZ": write_word_vectors(tmp_path / "cz.vec", "cz")}
    model = mmedge.load(train_shop(tmp_path / "m", word_vectors=files, epochs=1))
    all_rows = read_shop(shop)
    rows = [all_rows[i] for i in recorded["rows"]]
    embeddings = model.embed(rows, media_root=shop.parent)
    for i, name in enumerate(branch.modality for branch in model.spec.branches):
        actual = to_embedding_matrix(embeddings[f"embedding_{name}"].combine_chunks(), 4)
        tolerance = 0.08 if name in ("text", "image") else 2e-3  # Training may encode in BF16.
        np.testing.assert_allclose(
            actual, recorded["posteriors"][:, i], atol=tolerance, err_msg=name
        )


@pytest.mark.parametrize("policy", ["mean", "concat"])
def test_a_view_that_overfits_does_not_hurt_the_ensemble(
    shop, shop_test, train_shop, tmp_path, policy
):
    """Descriptions are noise, which TF-IDF fits perfectly."""
    rng, options = np.random.default_rng(0), ReadOptions(shop.parent)
    words = ["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (900, 3))]
    rows, test_rows = (
        [row | {"description": " ".join(rng.choice(words, 12))} for row in read_shop(table)]
        for table in (shop, shop_test)
    )
    checkpoint = train_shop(
        tmp_path / "m", rows, view=["image", *TERM_VIEWS], ignore="name", policy=policy
    )
    model = mmedge.load(checkpoint)
    assert evaluate_model(model, rows, options, "train")["views"]["tfidf"]["accuracy"] > 0.9
    metrics = evaluate_model(model, test_rows, options)
    assert metrics["accuracy"] > metrics["views"]["image"]["accuracy"] - 0.03
    assert metrics["calibration_error"] < 0.08


def test_text_alone_with_a_class_that_a_language_lacks_or_has_once(shop, tmp_path, encoder):
    rows = [
        {name: row[name] for name in ("name", "category")} | {"lang_id": row["geo"]}
        for row in read_shop(shop)
    ]
    rows = [
        row
        for row in rows
        if (row["lang_id"], row["category"]) not in (("gr", "15"), ("gr", "907"))
    ]
    rows += [{"name": "μπότες", "category": "15", "lang_id": "gr"}]
    rows += [{"name": "alone", "category": "1", "lang_id": "cz"}]
    rows += [{"name": f"x{i}", "category": "15", "lang_id": f"l{i}"} for i in range(8)]
    rows += [{"name": "?", "category": name, "lang_id": "marks"} for name in ("15", "907")]
    options = {"model": "gfun", "label": "category", "language": "lang_id", "epochs": 2}
    model = mmedge.load(
        mmedge.train_model(rows, tmp_path / "m", text_encoder=encoder("bert"), **options)
    )
    metrics = evaluate_model(model, rows, ReadOptions())
    assert list(metrics["views"]) == ["text", *TERM_VIEWS]
    assert min(metrics["languages"][name]["accuracy"] for name in ("cz", "gr")) > 0.7
    assert np.isfinite(get_probabilities(model.predict(rows))).all()


def test_classes_that_are_each_one_group_still_train(tmp_path):
    rows = [
        {"t": f"{word} " * 20, "lang": "en", "y": word, "part": "train" if i < 8 else "val"}
        for word in ("red", "green", "blue")
        for i in range(10)
    ]
    options = {"model": "gfun", "label": "y", "language": "lang", "split": "part", "text": "t"}
    model = mmedge.load(mmedge.train_model(rows, tmp_path / "m", view=TERM_VIEWS, **options))
    assert model.predict(rows)["prediction"].to_pylist() == [row["y"] for row in rows]


def test_a_large_table_holds_out_a_sample(shop_test, train_shop, tmp_path, monkeypatch):
    monkeypatch.setattr(folds, "_MAX_HELD_OUT_ROWS", 150)
    metrics = evaluate_model(mmedge.load(train_shop(tmp_path / "m")), shop_test, ReadOptions())
    assert min(metrics["languages"][name]["accuracy"] for name in ("cz", "gr")) > 0.85


def test_each_image_is_encoded_once_and_an_interrupted_run_resumes(
    shop, train_shop, tmp_path, monkeypatch
):
    rows = [row | {"geo": geo} for row in read_shop(shop)[:200] for geo in ("cz", "gr", "hu")]
    counts, original = Counter(), feature_cache.compute_branch_vectors

    def count_encoded_images(stages, buckets, device):
        if counts["remaining_calls"] == 1:
            raise KeyboardInterrupt
        counts.update(images=sum(len(bucket["pixels"]) for bucket in buckets), remaining_calls=-1)
        return original(stages, buckets, device)

    monkeypatch.setattr(feature_cache, "compute_branch_vectors", count_encoded_images)
    monkeypatch.setattr(feature_cache, "_BATCH_SIZE", 32)
    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
    options = {"table": rows, "view": ["image", "tfidf"], "epochs": 1}
    uninterrupted = train_shop(tmp_path / "a", **options)
    assert 160 < (image_count := counts["images"]) < 180  # The test split is not encoded.
    counts = Counter(remaining_calls=4)
    with pytest.raises(KeyboardInterrupt):
        train_shop(tmp_path / "b", **options)
    counts["remaining_calls"] = 0
    resumed = train_shop(tmp_path / "b", resume=True, **options)
    assert counts["images"] == image_count
    actual, expected = (path / "weights.safetensors" for path in (resumed, uninterrupted))
    assert actual.read_bytes() == expected.read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_embedded_images_are_not_held_in_memory(train_shop, tmp_path):
    def measure_peak_memory(row_count):
        rng, images = np.random.default_rng(0), []
        for _ in range(row_count):
            file = io.BytesIO()
            Image.fromarray(rng.integers(256, size=(100, 100, 3), dtype=np.uint8)).save(file, "BMP")
            images.append({"bytes": file.getvalue(), "path": None})
        columns = {
            "photo": images,
            "geo": ["cz"] * row_count,
            "category": random.Random(0).choices("ab", k=row_count),
        }
        pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=100)
        tracemalloc.start()
        train_shop(tmp_path / f"m{row_count}", tmp_path / "t.parquet", image_path=(), epochs=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    baseline = measure_peak_memory(600)
    assert measure_peak_memory(2600) - baseline < 0.1 * 2000 * 30_000


def test_the_paper_presets_architectures_fine_tune_and_export(
    shop_test, train_shop, encoder, tmp_path
):
    encoders = {"text_encoder": encoder("deberta-v3"), "image_encoder": encoder("clip-pair")}
    checkpoint = train_shop(
        tmp_path / "m", preset="paper", view=["text", "image"], learning_rate=3e-3, **encoders
    )
    description, model = read_checkpoint_metadata(checkpoint), mmedge.load(checkpoint)
    assert description.settings.fine_tune and description.settings.max_tokens == 32
    metrics = evaluate_model(model, shop_test, ReadOptions())
    assert metrics["views"]["image"]["accuracy"] > 0.7 and metrics["accuracy"] > 0.8
    # With random weights, the text view reaches this only through fine-tuning.
    assert metrics["views"]["text"]["languages"]["cz"]["accuracy"] > 0.6
    bundle = mmedge.export_bundle(checkpoint, tmp_path / "b", device="cpu", verify_rows=200)
    data = CheckData(read_shop(shop_test), media_root=shop_test.parent)
    check_predictions_agree(mmedge.load(bundle, device="cpu"), model, data)
    build_all_engines(bundle)


def test_the_bundle_evaluates_without_training_libraries(gfun, gfun_bundle, shop_test):
    arguments = "evaluate", gfun_bundle, shop_test, "--json", "--device", "cpu"
    process = run_offline_without((*TRAINING_LIBRARIES, "sklearn", "scipy"), *arguments)
    expected = evaluate_model(mmedge.load(gfun), shop_test, ReadOptions())
    assert json.loads(process.stdout)["views"] == expected["views"]


def test_the_bundle_contains_no_word_or_path_of_the_table(gfun_bundle, shop):
    content = b"".join(file.read_bytes() for file in gfun_bundle.iterdir())
    for private_text in (CLASS_WORDS["cz"][2], CLASS_WORDS["gr"][0], str(shop.parent)):
        assert private_text.encode() not in content


def test_profile_lists_each_view(cli, gfun_bundle):
    stdout = cli("profile", gfun_bundle, "--seconds", 0.02, "--device", "cpu").stdout
    assert "word-class" in stdout and "aligned" in stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": None}, "needs --language COL"),
        ({"language": "lang"}, "has no column 'lang'"),
        ({"language": "category"}, "two roles"),
        ({"model": "magnum"}, "--language is not for --model magnum"),
        ({"k": 4}, "--k belongs to another --model"),
        ({"category": "label_source"}, "reads no category column"),
        ({"view": "sound"}, "--view is 'sound'"),
        ({"view": "aligned"}, "reads --word-vectors"),
        ({"view": ["image", "tfidf"], "image_path": ()}, "image needs an image column"),
        ({"word_vectors": {"cz": "gone.vec"}}, "do not exist"),
        ({"image_path": "images/id.jpg"}, "one column's name in braces"),
        ({"image_path": "{image_id}.jpg"}, "does not exist"),
    ],
)
def test_invalid_options_are_reported(train_shop, tmp_path, options, message):
    with pytest.raises(mmedge.MmedgeError, match=message):
        train_shop(tmp_path / "m", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cz": ""}, "holds no word vectors"),
        ({"cz": "boty 1 2\nsukně 1 x"}, "the line of 'sukně'"),
        ({"cz": "boty 1 2", "gr": "ζώνη 1 2 3"}, "aligned to one space"),
        ({"cs": "boty 1 2"}, "No training row has text in cs"),
    ],
)
def test_invalid_word_vectors_are_reported_before_training(train_shop, tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(mmedge.MmedgeError, match=message):
        train_shop(tmp_path / "m", word_vectors={name: tmp_path / name for name in files})
    assert not list(tmp_path.glob("m.*"))
