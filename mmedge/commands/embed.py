import logging
from operator import methodcaller
from pathlib import Path
from typing import Any

import click

from mmedge.commands.options import PATH
from mmedge.commands.row_output import add_batch_inference_options
from mmedge.runtime.errors import MmedgeError

log = logging.getLogger(__name__)


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help=".parquet or .npy.")
@click.option(
    "--of",
    multiple=True,
    metavar="NAME",
    help="Write only this embedding, such as image or image+audio. Repeatable.",
)
@add_batch_inference_options
def embed(model: Path, data: Path, output: Path, of: tuple[str, ...], **kwargs: Any) -> None:
    """Write each row's embeddings: one per modality, and the fused ones."""
    from mmedge.commands.batch_inference import BatchJob, run_batch_job
    from mmedge.runtime.batch_inference.stream import InferenceStream
    from mmedge.runtime.retrieval.array_gallery import open_npy_writer
    from mmedge.runtime.tables.table_writer import open_table_writer

    is_npy = output.suffix.lower() == ".npy"
    if not is_npy and output.suffix.lower() != ".parquet":
        raise MmedgeError(f"Cannot write embeddings to {output}: expected .parquet or .npy.")
    if is_npy and kwargs["keep"]:
        raise MmedgeError("A .npy file holds only numbers. Leave out --keep, or write .parquet.")

    def open_output(stream: InferenceStream) -> Any:
        embeddings = stream.output.request.embeddings
        log.info(f"Embedding {', '.join(repr(embedding.name) for embedding in embeddings)}.")
        return (
            open_npy_writer(output, stream.pipeline.spec, embeddings)
            if is_npy
            else open_table_writer(output, stream.schema)
        )

    run_batch_job(
        BatchJob(model, data, output, methodcaller("create_embedding_output", of), open_output),
        **kwargs,
    )
