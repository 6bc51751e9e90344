"""The options of the commands that write rows."""

from collections.abc import Callable
from typing import Any

import click

from mmedge.commands import options
from mmedge.commands.options import COUNT


def add_batch_inference_options[F: Callable[..., Any]](command: F) -> F:
    """The options that `predict` and `embed` pass to `batch_inference`."""
    decorators: list[Callable[[Any], Any]] = [
        options.keep,
        options.batch_size,
        options.backend,
        options.device,
        options.precision,
        click.option("--resume", is_flag=True, help="Resume an interrupted run."),
        click.option(
            "--ray",
            is_flag=False,
            flag_value="local",
            metavar="[ADDRESS]",
            help="Run on this Ray cluster, or start a local one.",
        ),
        click.option("--ray-cores", type=COUNT, help="CPU cores per actor.  [default: up to 4]"),
        options.overwrite,
        options.add_read_options,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command
