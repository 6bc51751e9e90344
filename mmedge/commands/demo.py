import shlex
import tempfile
from contextlib import nullcontext
from pathlib import Path

import click

from mmedge.commands import options
from mmedge.commands.evaluate import evaluate
from mmedge.commands.export import export
from mmedge.commands.options import PATH
from mmedge.commands.predict import predict
from mmedge.commands.profile import profile
from mmedge.commands.train import train
from mmedge.runtime.errors import MmedgeError


@click.command()
@click.option("-o", "--output", type=PATH, help="Keep the files in this new directory.")
@click.option("--text-encoder", help="A Hugging Face id or a directory.")
@click.option("--image-encoder", help="A Hugging Face id or a directory.")
@options.time_limit(default=120.0)
@options.device
def demo(
    output: Path | None, time_limit: float, device: str | None, **encoders: str | None
) -> None:
    """Generate a small table of images, text and numbers; train, export, predict and profile."""
    from mmedge.commands.demo_data import write_parcels

    if output and output.exists():
        raise MmedgeError(f"{output} already exists. Choose a new directory.")
    with nullcontext(output) if output else tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        table = write_parcels(directory / "parcels.csv", row_count=800, seed=0, holdout_count=240)
        new_table = write_parcels(directory / "new.csv", row_count=5, seed=1)
        checkpoint, bundle = directory / "parcels.ckpt", directory / "parcels.bundle"
        overrides: list[object] = ["--epochs", 8, "--image-size", 98]
        for name, source in encoders.items():
            overrides += [f"--{name.replace('_', '-')}", source] if source else []
        steps: list[tuple[click.Command, list[object]]] = [
            (train, [table, "--label", "route", "--split", "part", "-o", checkpoint, *overrides]),
            (export, [checkpoint, "-o", bundle, "--max-drop", 1, "--time-limit", time_limit]),
            (evaluate, [bundle, table]),
            (predict, [bundle, new_table, "--keep", "parcel_id", "--keep", "route"]),
            (profile, [bundle, table]),
        ]
        for command, step_arguments in steps:
            arguments = [*map(str, step_arguments), *(["--device", device] if device else [])]
            click.secho(f"\n$ mmedge {command.name} {shlex.join(arguments)}", bold=True, err=True)
            command.main(arguments, standalone_mode=False)
