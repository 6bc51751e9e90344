import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from mmedge.commands import options
from mmedge.commands.options import PATH
from mmedge.runtime.system.atomic_files import atomic_write, claim_output


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH, required=False)
@click.option(
    "--compare", type=PATH, metavar="MODEL", help="Also profile this model, with interleaved runs."
)
@click.option(
    "--batch-size",
    "batch_sizes",
    type=click.IntRange(1, 4096),
    multiple=True,
    help="Repeatable.  [default: 1, 8, 32, 256]",
)
@click.option(
    "--seconds", type=click.FloatRange(min=0), default=2.0, help="Time spent on each batch size."
)
@click.option(
    "--score-rows",
    type=click.IntRange(min=0),
    default=512,
    help="The number of labeled rows for the modality ablation.",
)
@options.html
@options.as_json
@options.backend
@options.device
@options.precision
@options.overwrite
@options.add_read_options
def profile(
    model: Path,
    data: Path | None,
    compare: Path | None,
    batch_sizes: tuple[int, ...],
    seconds: float,
    score_rows: int,
    html: Path | None,
    as_json: bool,
    backend: str,
    device: str | None,
    precision: str | None,
    overwrite: bool,
    **read_options: Any,
) -> None:
    """Time each step from raw rows to predictions. Without DATA, on synthetic rows."""
    from mmedge.loading import load
    from mmedge.runtime.profiling import html_report, profiler, report_tables
    from mmedge.runtime.tables.table_reader import ReadOptions

    claim_output(html, overwrite, model, compare, data)
    profiles = profiler.profile_models(
        [model, compare] if compare else [model],
        partial(load, backend=backend, device=device, precision=precision),
        data,
        ReadOptions(**read_options),
        batch_sizes or profiler.BATCH_SIZES,
        seconds,
        score_rows,
    )
    report = profiles[0].model_dump() | ({"compare": profiles[1].model_dump()} if compare else {})
    click.echo(json.dumps(report, indent=2) if as_json else report_tables.render_text(profiles))
    if html:
        claim_output(html, overwrite)
        with atomic_write(html) as temporary_path:
            temporary_path.write_text(html_report.render_html(profiles), encoding="utf-8")
