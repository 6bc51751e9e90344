from pathlib import Path
from typing import Any

import click

from mmedge.commands import options
from mmedge.commands.options import COUNT, PATH, build_choice


@click.command()
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, help="The bundle to write.")
@click.option(
    "--target", type=build_choice("cpu", "gpu"), help="[default: both; neither needs a GPU]"
)
@click.option(
    "--backend", type=build_choice("auto", "tensorrt", "onnxruntime", "openvino"), default="auto"
)
@click.option(
    "--precision",
    type=build_choice("fp32", "fp16"),
    help="The precision of the encoders on a GPU.  [default: fp16 where it passes verification]",
)
@click.option(
    "--max-drop",
    type=click.FloatRange(0, 100),
    metavar="POINTS",
    help="Search for the fastest plan that loses at most this much of the model's metric: "
    "hundredths of a score, or percent of a loss.",
)
@options.time_limit(show_default="600, or the training time if longer")
@click.option("--data", type=PATH, help="The table to verify on.  [default: the training table]")
@click.option(
    "--verify-rows", type=COUNT, default=1000, help="The maximum number of rows to verify on."
)
@options.device
@options.overwrite
@options.add_read_options
def export(model: Path, output: Path | None, **kwargs: Any) -> None:
    """Write a checkpoint's verified bundle, or build a bundle's engines for this machine."""
    from mmedge.export.export_bundle import export_bundle
    from mmedge.runtime.bundle.directory import MANIFEST_FILE
    from mmedge.runtime.bundle.manifest import Manifest
    from mmedge.runtime.bundle.record import read_record

    bundle_directory = export_bundle(model, output, **kwargs)
    if kwargs["max_drop"] is not None:
        click.echo(read_record(Manifest, bundle_directory / MANIFEST_FILE).budget)
