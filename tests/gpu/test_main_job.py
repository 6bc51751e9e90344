"""End-to-end tests of the commands on each GPU backend: `make check-gpu`."""

from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from mmedge.commands.demo_data import write_parcels
from tests.support.gpu_checks import skip_if_unavailable
from tests.support.predictions import get_embeddings, get_probabilities

pytestmark = pytest.mark.gpu

JOBS = "budget", "magnum", "gfun", "confu", "tabular"
# On a Jetson, PyTorch may be a CPU build.
TRAINING_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def get_job_arguments(job, request):
    """Returns the table, and the options of `train` and `export`."""
    encoder, get_fixture = request.getfixturevalue("encoder"), request.getfixturevalue
    encoder_options = ["--text-encoder", encoder("bert"), "--image-encoder", encoder("dinov2")]
    magnum_options = ["--label", "route", "--epochs", 16, "--learning-rate", 0.002]
    magnum_options += encoder_options
    match job:
        case "magnum":
            return get_fixture("parcels"), magnum_options, []
        case "budget":
            write_table = partial(write_parcels, row_count=900, seed=0, holdout_count=250)
            table = get_fixture("build_once")("jobs/parcels.csv", write_table)
            export_options = ["--max-drop", 2, "--time-limit", 45]
            return table, [*magnum_options, "--split", "part"], export_options
        case "tabular":
            ignore_options = ["--ignore", "photo", "--ignore", "note"]
            return get_fixture("parcels"), ["--label", "route", "--epochs", 4, *ignore_options], []
        case "gfun":
            options = ["--model", "gfun", "--label", "category", "--language", "geo", "--epochs", 4]
            options += ["--image-path", "images/{image_id}.jpg"]
            return get_fixture("shop"), [*options, *encoder_options], []
        case "confu":
            options = ["--model", "confu", "--label", "kind", "--split", "part", "--epochs", 3]
            options += ["--image", "photo", "--audio", "call", "--text", "name", "--batch-size", 32]
            return get_fixture("birds"), [*options, *encoder_options], []


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt", "torch"])
def test_main_job_agrees_with_the_cpu(
    job, backend, request, build_once, cli, tmp_path, record_property
):
    skip_if_unavailable(backend)
    table, train_options, export_options = get_job_arguments(job, request)

    def train(path):
        cli("train", table, *train_options, "--device", TRAINING_DEVICE, "-o", path)
        return path

    def export(path):
        cli("export", checkpoint, *export_options, "-o", path)
        return path

    def run_inference(command, source, *options):
        output = tmp_path / "output.parquet"
        cli(command, source, table, "-o", output, "--overwrite", *options)
        return pq.read_table(output)

    checkpoint = model = build_once(f"jobs/{job}.ckpt", train)
    if backend != "torch":
        model = build_once(f"jobs/{job}.bundle", export)
        cli("export", model, "--backend", backend, "--data", table)
        assert f"{backend} on cuda:0" in cli("info", model).stdout
    expected = run_inference("predict", checkpoint, "--device", "cpu")
    gpu_options = ["--device", "cuda"]
    for batch_size in (256, 37, 1):
        actual = run_inference(
            "predict", model, "--backend", backend, *gpu_options, "--batch-size", batch_size
        )
        errors = np.abs(get_probabilities(actual) - get_probabilities(expected)).max(axis=1)
        label_agreement = np.mean(
            actual["prediction"].to_numpy() == expected["prediction"].to_numpy()
        )
        p95_error = np.percentile(errors, 95)
        record_property(
            f"batch {batch_size}", f"{label_agreement:.4f} same, p95 error {p95_error:.1e}"
        )
        if job == "budget" and backend != "torch":
            assert label_agreement >= 0.9
        else:
            assert label_agreement >= 0.995 and p95_error < (1e-3 if backend == "torch" else 0.02)
    if job == "confu":
        expected = get_embeddings(run_inference("embed", checkpoint, "--device", "cpu"))
        actual = get_embeddings(run_inference("embed", model, "--backend", backend, *gpu_options))
        assert np.nanmin((actual * expected).sum(axis=-1)) >= 0.9999
