import json
from pathlib import Path
from typing import Any

import click

from mmedge.commands import options
from mmedge.commands.options import PATH, ROW_ERROR_EXIT_STATUS, build_choice


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option(
    "--part",
    type=build_choice("train", "val", "test", "all"),
    help="[default: the rows that the model was not trained or tuned on]",
)
@click.option("--label", metavar="COL", help="The label column.  [default: as in training]")
@options.classes
@options.decision_threshold
@options.html
@options.as_json
@options.backend
@options.device
@options.precision
@options.overwrite
@options.add_read_options
def evaluate(
    model: Path,
    data: Path,
    as_json: bool,
    backend: str,
    device: str | None,
    precision: str | None,
    **kwargs: Any,
) -> None:
    """Evaluate a model on held-out rows."""
    from mmedge.loading import load
    from mmedge.runtime.evaluation.report_tables import format_metrics

    metrics = load(model, backend, device, precision=precision).evaluate(data, **kwargs)
    click.echo(json.dumps(metrics, indent=2) if as_json else format_metrics(metrics))
    if metrics["errors"]:
        raise SystemExit(ROW_ERROR_EXIT_STATUS)
