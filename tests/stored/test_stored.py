"""Models written by earlier releases. Never regenerate an archive: fix the code that reads it."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import mmedge
from mmedge.runtime.bundle.manifest import Manifest
from tests.support.predictions import compute_match_rate, get_probabilities, have_same_directions

LATEST_FORMAT_VERSION = Manifest.model_fields["format_version"].default


@pytest.fixture(scope="module", params=range(1, LATEST_FORMAT_VERSION + 1))
def extracted_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.mark.parametrize("kind", ["ckpt", "bundle"])
@pytest.mark.parametrize("method", ["magnum", "gfun", "confu"])
def test_a_stored_model_loads_and_reproduces_its_outputs(
    method, kind, extracted_directory, cli, monkeypatch
):
    monkeypatch.chdir(extracted_directory)
    path, rows = f"stored/{method}.{kind}", f"stored/{method}.rows.parquet"
    expected, expected_embeddings = (
        pq.read_table(f"stored/{method}.{command}.parquet") for command in ("predict", "embed")
    )
    assert np.ptp(get_probabilities(expected), axis=0).max() > 0.01
    model = mmedge.load(path, device="cpu")
    assert compute_match_rate(model.predict(rows), expected, 1e-4) == 1
    assert model.predict(rows)["prediction"] == expected["prediction"]
    assert have_same_directions(model.embed(rows), expected_embeddings)
    assert method in cli("info", path).stdout
    evaluation = cli("evaluate", path, rows, "--part", "all", "--json")
    assert json.loads(evaluation.stdout)["rows"] == 6 and " new" not in evaluation.stderr
