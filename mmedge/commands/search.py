import logging
from pathlib import Path
from typing import Any

import click

from mmedge.commands import options
from mmedge.commands.options import COUNT, PATH, ROW_ERROR_EXIT_STATUS
from mmedge.runtime.system.atomic_files import claim_output

log = logging.getLogger(__name__)


@click.command()
@click.argument("model", type=PATH)
@click.argument("gallery", type=PATH)
@click.argument("queries", type=PATH)
@click.option(
    "--from",
    "from_",
    multiple=True,
    required=True,
    metavar="COL",
    help="A query column. Pass one or two.",
)
@click.option("--to", required=True, metavar="COL", help="The gallery column to search.")
@click.option("--top", type=COUNT, default=10, help="Matches per query.")
@click.option("--keep", multiple=True, metavar="COL", help="Copy from the gallery. Repeatable.")
@click.option(
    "--allow-unverified-gallery",
    is_flag=True,
    help="Search embeddings that do not record which model wrote them.",
)
@options.table_output
@options.backend
@options.device
@options.precision
@options.overwrite
@options.add_read_options
def search(
    model: Path,
    gallery: Path,
    queries: Path,
    from_: tuple[str, ...],
    to: str,
    top: int,
    keep: tuple[str, ...],
    allow_unverified_gallery: bool,
    output: Path | None,
    backend: str,
    device: str | None,
    precision: str | None,
    overwrite: bool,
    **read_options: Any,
) -> None:
    """Find each query's best matches in a table, or in a file that `embed` wrote."""
    from mmedge.loading import load
    from mmedge.runtime.retrieval.search import GallerySearch
    from mmedge.runtime.tables.table_reader import ReadOptions
    from mmedge.runtime.tables.table_writer import open_table_writer

    claim_output(output, overwrite, model, gallery, queries)
    pipeline = load(model, backend, device, precision=precision).pipeline
    table_options = ReadOptions(**read_options)
    with (
        GallerySearch(
            pipeline,
            gallery,
            queries,
            table_options,
            from_,
            to,
            top,
            keep,
            allow_unverified_gallery,
        ) as results,
        open_table_writer(output, results.schema) as write,
    ):
        for batch in results:
            write(batch)
    query_count = results.queries.row_count
    log.info(f"Completed {query_count - results.failed_query_count:,} of {query_count:,} queries.")
    if results.failed_query_count or results.failed_gallery_row_count:
        raise SystemExit(ROW_ERROR_EXIT_STATUS)
