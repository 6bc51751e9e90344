"""Stores a tiny checkpoint and bundle of each method, with rows and their expected outputs.

python -m tests.stored.make

Run it once for each new format version. The earlier archives stay as they are.
"""

import json
import os
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import mmedge
from mmedge.commands.demo_data import write_parcels
from mmedge.runtime.bundle.manifest import Manifest
from mmedge.runtime.bundle.record import add_checksum
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train import checkpoint
from mmedge.train.trainer.loop import get_trained_weights
from tests.support.birds import generate_birds
from tests.support.glami import CLASS_WORDS, read_shop, write_shop, write_word_vectors
from tests.support.tiny_encoders import save_encoder


def make_training_tables():
    """By method: rows with embedded media, and the training options."""
    birds = generate_birds(240, 0)
    parcels = TableReader(write_parcels(Path("parcels.csv"), 240, 0)).read_all().columns
    parcels = [dict(zip(parcels, row, strict=True)) for row in zip(*parcels.values(), strict=True)]
    for row, bird in zip(parcels, birds, strict=True):
        row |= {"photo": Path(row["photo"]).read_bytes(), "wings": bird["wings"]}
    shop = read_shop(write_shop(Path("shop.csv"), 240, 0))
    for row in shop:
        row["photo"] = Path(f"images/{row.pop('image_id')}.jpg").read_bytes()
    vectors = {name: write_word_vectors(Path(f"{name}.vec"), name) for name in CLASS_WORDS}
    return {
        "magnum": (parcels, {"label": "route"}),
        "gfun": (shop, {"label": "category", "language": "geo", "word_vectors": vectors}),
        "confu": (
            birds,
            {"label": "kind", "image": "photo", "audio": "call", "text": "name", "batch_size": 16},
        ),
    }


def get_compressible_weights(model):
    """A large tensor repeats its first weights, so it compresses well and still affects outputs."""
    weights = get_trained_weights(model)
    for tensor in (weight for weight in weights.values() if weight.numel() > 1024):
        indices = torch.arange(tensor.numel()) % 263
        tensor.copy_(tensor.flatten()[indices].reshape(tensor.shape))
    model.load_state_dict(weights, strict=False)  # For the checkpoint's self-tests.
    return weights


def main():
    version = Manifest.model_fields["format_version"].default
    archive_path = Path(__file__).resolve().with_name(f"format-{version}.tar.xz")
    output_directory = Path("stored")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        tarfile.open(archive_path, "x:xz", preset=9) as tar_file,
    ):
        os.chdir(temporary_directory)
        output_directory.mkdir()
        families = {"text_encoder": "bert", "image_encoder": "dinov2"}
        encoders = {
            name: save_encoder(family, output_directory / family)
            for name, family in families.items()
        }
        for method, (rows, options) in make_training_tables().items():
            checkpoint_directory = output_directory / f"{method}.ckpt"
            bundle_directory = output_directory / f"{method}.bundle"
            with mock.patch.object(checkpoint, "get_trained_weights", get_compressible_weights):
                mmedge.train_model(
                    rows, checkpoint_directory, model=method, epochs=4, **options, **encoders
                )
            # Make the encoders' paths relative to the directory that the archive is extracted to.
            record_path = checkpoint_directory / "checkpoint.json"
            fields = json.loads(record_path.read_text().replace(f"{Path.cwd()}", "."))
            record_path.write_text(json.dumps(add_checksum(fields), indent=1))
            budget = {"max_drop": 1} if method == "magnum" else {}
            mmedge.export_bundle(
                checkpoint_directory, bundle_directory, data=rows, device="cpu", **budget
            )
            model = mmedge.load(checkpoint_directory, device="cpu")
            pq.write_table(
                pa.Table.from_pylist(rows[:6]), output_directory / f"{method}.rows.parquet"
            )
            pq.write_table(model.predict(rows[:6]), output_directory / f"{method}.predict.parquet")
            pq.write_table(model.embed(rows[:6]), output_directory / f"{method}.embed.parquet")
        tar_file.add(
            output_directory,
            filter=lambda member: member.replace(uname="", gname="", mtime=0, deep=False),
        )


if __name__ == "__main__":
    main()
