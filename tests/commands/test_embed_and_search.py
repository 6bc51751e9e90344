import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmedge
from tests.conformance.checks import clear_random_cells
from tests.support.birds import generate_birds
from tests.support.blocked_imports import TRAINING_LIBRARIES, run_offline_without
from tests.support.predictions import compute_match_rate, get_embeddings
from tests.support.stage_calls import count_stage_rows, record_stage_calls


@pytest.fixture(scope="module")
def confu_model(confu_bundle):
    return mmedge.load(confu_bundle, device="cpu")


def test_a_fused_embedding_is_null_where_either_input_is_missing(confu):
    rows = clear_random_cells(generate_birds(90, 2))
    is_missing = [None in (row["photo"], row["call"]) for row in rows]
    fused = mmedge.load(confu).embed(rows)["embedding_photo+call"]
    assert fused.is_null().to_pylist() == is_missing


def test_embed_runs_only_the_encoders_that_it_needs(confu_bundle):
    model = mmedge.load(confu_bundle, device="cpu")
    calls = record_stage_calls(model.pipeline.backend.stages)
    rows = [{"call": row["call"]} for row in generate_birds(5, 2)]
    assert model.embed(rows, of="CALL").column_names == [
        "embedding_call",
        "mmedge_model",
        "warning",
        "error",
    ]
    assert {name for name, _ in calls} == {"audio0_encoder", "audio0_neck", "audio0_embedding"}
    with pytest.raises(mmedge.MmedgeError, match="has no column 'photo'"):
        model.embed(rows, of="call+photo")
    with pytest.raises(mmedge.MmedgeError, match=r"no embedding 'song'\. It has 'photo'"):
        model.embed(rows, of="song")


def test_magnum_embeds_each_modality_and_the_fused_vector(model, rows):
    rows[0]["photo"] = None
    actual = model.embed(rows[:40])
    assert actual.column_names[:4] == [
        f"embedding_{name}" for name in ("text", "image", "tabular", "fused")
    ]
    assert np.isnan(get_embeddings(actual)[0, :, 0]).tolist() == [False, True, False, False]


def test_an_image_repeated_in_later_batches_is_not_encoded_again(bundle, model, rows):
    rows = [row | {"photo": rows[i % 10]["photo"]} for i, row in enumerate(rows[:200])]
    rows[3]["photo"] = rows[150]["photo"] = "gone.jpg"
    instrumented_model = mmedge.load(bundle, device="cpu")
    calls = record_stage_calls(instrumented_model.pipeline.backend.stages)
    expected = model.predict(rows)
    actual = instrumented_model.predict(rows, batch_size=10)
    # The second batch is prepared while the first runs, so it misses the cache.
    assert count_stage_rows(calls, "image0_encoder") <= 21
    assert actual["error"] == expected["error"] and compute_match_rate(actual, expected) == 0.99


@pytest.mark.parametrize(
    ("name", "of_option"), [("g.parquet", ()), ("g.npy", ()), ("g.npy", ("--of", "photo"))]
)
def test_search_reads_the_output_of_embed(
    cli, confu_bundle, confu_model, tmp_path, name, of_option
):
    rows = generate_birds(300, 3)
    rows[7]["photo"] = b"not an image"
    pq.write_table(pa.Table.from_pylist(rows), gallery := tmp_path / "rows.parquet")
    cli("embed", confu_bundle, gallery, "-o", tmp_path / name, *of_option, status=3)
    expected = get_embeddings(confu_model.embed(rows))
    if name == "g.npy":
        np.testing.assert_allclose(
            np.load(tmp_path / name), expected[:, 0] if of_option else expected, atol=1e-5
        )
    arguments = "--from", "name", "--from", "call", "--to", "photo", "--top", 3
    stdout = cli("search", confu_bundle, tmp_path / name, gallery, *arguments).stdout
    actual = list(csv.DictReader(io.StringIO(stdout)))
    scores = np.nan_to_num(
        get_embeddings(confu_model.embed(rows, of="call+name"))[:, 0] @ expected[:, 0].T, nan=-9
    )
    np.testing.assert_allclose(
        [float(row["score"]) for row in actual], -np.sort(-scores)[:, :3].ravel(), atol=1e-5
    )
    for row in actual:
        assert float(row["score"]) == pytest.approx(
            scores[int(row["query"]), int(row["match"])], abs=1e-5
        )


def test_search_on_raw_rows_keeps_columns_and_returns_a_row_for_every_query(confu_model):
    gallery, queries = generate_birds(40, 3), generate_birds(5, 4)
    queries[1]["call"], queries[2]["photo"] = None, b"junk"
    options = {"from_": ["photo", "call"], "to": "name", "top": 2, "keep": ["kind", "name"]}
    actual = confu_model.search(gallery, queries, **options)
    assert actual["query"].to_pylist() == [0, 0, 1, 2, 3, 3, 4, 4]
    for row in actual.to_pylist():
        if row["query"] in (1, 2):
            assert row["error"] and row["match"] is row["kind"] is None
        else:
            assert row["kind"] == gallery[row["match"]]["kind"] == queries[row["query"]]["kind"]
    embedded_gallery = confu_model.embed(gallery, keep=["kind", "name"])
    assert confu_model.search(embedded_gallery, queries, **options) == actual
    assert len(confu_model.search(gallery[:1], queries[:1], **options)) == 1


def test_each_match_has_the_warning_of_its_query(confu_model):
    queries = [{"name": "dog"}, {"name": "dog " * 600}]
    expected = confu_model.embed(queries, of="name")["warning"].to_pylist()
    matches = confu_model.search(generate_birds(3, 0), queries, from_="name", to="photo", top=2)
    assert expected == [None, "column 'name': truncated"]
    assert matches["warning"].to_pylist() == [None, None, expected[1], expected[1]]


def test_an_array_without_its_sidecar_needs_an_option(cli, confu_bundle, confu_model, tmp_path):
    pq.write_table(pa.Table.from_pylist(rows := generate_birds(4, 0)), tmp_path / "q.parquet")
    np.save(tmp_path / "g.npy", get_embeddings(confu_model.embed(rows)))
    arguments = "search", confu_bundle, tmp_path / "g.npy", tmp_path / "q.parquet"
    arguments += "--from", "photo", "--to", "photo", "--top", 1
    assert "--allow-unverified-gallery" in cli(*arguments, status=1).stderr
    matches = csv.DictReader(io.StringIO(cli(*arguments, "--allow-unverified-gallery").stdout))
    assert [float(match["score"]) for match in matches] == pytest.approx([1] * 4, abs=1e-5)


def test_a_wrong_gallery_or_model_is_reported(confu_model, model, rows):
    birds = generate_birds(3, 0)
    for gallery, message in (
        (model.embed(rows[:2]), "has no column 'name'"),
        (confu_model.embed(birds, of="call"), "again with --of name"),
        (np.zeros((3, 64)), r"Expected floats"),
        ([{"photo": b""}], "has no column 'name'"),
    ):
        with pytest.raises(mmedge.MmedgeError, match=message):
            confu_model.search(gallery, birds, from_="photo", to="name")
    with pytest.raises(mmedge.MmedgeError, match="needs a ConFu model"):
        model.search(rows, rows, from_="text", to="image")


def test_a_confu_bundle_is_evaluated_and_profiled_without_training_libraries(
    cli, confu_bundle, birds
):
    blocked_modules = (*TRAINING_LIBRARIES, "sklearn", "scipy", "av")
    process = run_offline_without(blocked_modules, "evaluate", confu_bundle, birds, "--json")
    assert json.loads(process.stdout)["retrieval"]["photo+call->name"]["r1"] > 0.97
    assert "call" in cli("profile", confu_bundle, "--seconds", 0.02, "--batch-size", 4).stdout
    assert "photo+call" in cli("info", confu_bundle).stdout
