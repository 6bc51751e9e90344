import shutil

import numpy as np
import pandas
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mmedge
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.outputs import EmbeddingOutput, OutputBatch
from mmedge.runtime.request import InferenceResult
from mmedge.runtime.retrieval.array_gallery import get_sidecar_path, open_npy_writer
from mmedge.runtime.retrieval.gallery import open_gallery
from tests.support.birds import generate_birds

VECTORS = np.random.default_rng(0).standard_normal((5, 128), "f4")
VECTORS[3] = np.nan


@pytest.fixture(scope="module")
def spec(confu_bundle):
    return read_manifest(confu_bundle).spec


@pytest.fixture(scope="module")
def other_spec(spec):
    return spec.model_copy(update={"identity": "0" * 64})


def build_table(spec, names=("photo",)):
    """What `embed` gives. The i-th embedding is `VECTORS + i`."""
    output = EmbeddingOutput(spec, spec.get_embeddings(names))
    embeddings = {name: VECTORS + i for i, name in enumerate(names)}
    batch = OutputBatch.from_result(output, InferenceResult(VECTORS, {}, embeddings=embeddings))
    return pa.Table.from_arrays(batch.columns, schema=output.schema)


def write_array(path, spec, names=("photo",)):
    with open_npy_writer(path, spec, spec.get_embeddings(names)) as write_batch:
        for batch in build_table(spec, names).to_batches(2):
            write_batch(batch)
    return path


def read_vectors(source, spec, name="photo", **options):
    gallery = open_gallery(source, spec, *spec.get_embeddings([name]), **options)
    return np.concatenate(list(gallery.iter_vector_blocks()))


def concat_with_pandas(tables):
    return pandas.concat([table.to_pandas() for table in tables])


def concat_with_polars(tables):
    return polars.concat([polars.from_arrow(table) for table in tables], how="diagonal")


def list_concatenations(tables, directory):
    (directory / "parts").mkdir(parents=True)
    for index, table in enumerate(tables):
        pq.write_table(table, directory / "parts" / f"{index}.parquet")
    concat_with_pandas(tables).to_parquet(directory / "pandas.parquet")
    concat_with_polars(tables).write_parquet(directory / "polars.parquet")
    return [
        *directory.iterdir(),
        pa.concat_tables(tables, promote_options="default"),
        concat_with_pandas(tables),
        concat_with_polars(tables),
        [row for table in tables for row in table.to_pylist()],
    ]


def test_every_row_of_a_concatenation_must_come_from_the_model(spec, other_spec, tmp_path):
    table, expected = build_table(spec), np.tile(VECTORS, (2, 1))
    for source in list_concatenations([table, table], tmp_path / "same"):
        np.testing.assert_array_equal(read_vectors(source, spec), expected)
    for source in list_concatenations([table, build_table(other_spec)], tmp_path / "mixed"):
        with pytest.raises(mmedge.MmedgeError, match="Another model embedded"):
            read_vectors(source, spec, allow_unverified=True)
    for source in list_concatenations([table, table.select([0])], tmp_path / "unknown"):
        with pytest.raises(mmedge.MmedgeError, match="--allow-unverified-gallery"):
            read_vectors(source, spec)
        np.testing.assert_array_equal(read_vectors(source, spec, allow_unverified=True), expected)


def test_a_table_from_version_0_1_is_verified_by_its_metadata(spec, other_spec):
    table = build_table(spec).select([0]).replace_schema_metadata({"mmedge.model": spec.identity})
    np.testing.assert_array_equal(read_vectors(table, spec), VECTORS)
    with pytest.raises(mmedge.MmedgeError, match="Another model embedded"):
        read_vectors(table, other_spec)


def test_unverified_embeddings_beside_their_inputs_are_computed_again(spec):
    table = build_table(spec).select([0]).append_column("photo", pa.array(list("abcde")))
    assert open_gallery(table, spec, *spec.get_embeddings(["photo"])) is None


def test_vectors_of_another_length_are_refused(spec):
    table = pa.table({"embedding_photo": [[0.0] * 127, [0.0] * 129]})
    with pytest.raises(mmedge.MmedgeError, match="Expected lists of 128 floats"):
        read_vectors(table, spec, allow_unverified=True)


def test_the_sidecar_names_the_model_and_the_embeddings(spec, other_spec, tmp_path):
    path = write_array(tmp_path / "g.npy", spec, ["name", "photo"])
    np.testing.assert_array_equal(read_vectors(path, spec), VECTORS + 1)
    with pytest.raises(mmedge.MmedgeError, match="again with --of call"):
        read_vectors(path, spec, "call")
    with pytest.raises(mmedge.MmedgeError, match="Another model embedded"):
        read_vectors(path, other_spec, allow_unverified=True)


def test_a_sidecar_does_not_verify_other_content(spec, tmp_path):
    path, one_changed_value = write_array(tmp_path / "g.npy", spec), VECTORS.copy()
    one_changed_value[4, 100] += 1
    for array in (np.r_[VECTORS, VECTORS], one_changed_value):
        np.save(path, array)
        with pytest.raises(
            mmedge.MmedgeError, match=f"changed since .*{get_sidecar_path(path).name}"
        ):
            read_vectors(path, spec)
    with pytest.raises(mmedge.MmedgeError, match="no sidecar file"):
        read_vectors(shutil.copy(path, tmp_path / "copy.npy"), spec)


def test_search_keeps_the_columns_of_a_frame(confu_bundle):
    model, rows = mmedge.load(confu_bundle, device="cpu"), generate_birds(6, 0)
    gallery = model.embed(rows, of="photo", keep="name")
    options = {"from_": "name", "to": "photo", "keep": "name", "top": 2}
    expected = model.search(gallery, rows, **options).to_pylist()
    for frame in (gallery.to_pandas(), polars.from_arrow(gallery)):
        assert model.search(frame, rows, **options).to_pylist() == expected
