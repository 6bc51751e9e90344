from operator import methodcaller
from pathlib import Path
from typing import Any

import click

from mmedge.commands import options
from mmedge.commands.options import PATH
from mmedge.commands.row_output import add_batch_inference_options


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@options.table_output
@options.classes
@options.decision_threshold
@add_batch_inference_options
def predict(
    model: Path,
    data: Path,
    output: Path | None,
    classes: Path | None,
    decision_threshold: float | None,
    **kwargs: Any,
) -> None:
    """Write a prediction for each row of a table, in order."""
    from mmedge.commands.batch_inference import BatchJob, run_batch_job
    from mmedge.runtime.tables.table_writer import open_table_writer
    from mmedge.runtime.tasks.zero_shot import read_class_texts

    build_output = methodcaller(
        "create_prediction_output", classes and read_class_texts(classes), decision_threshold
    )
    task = BatchJob(
        model,
        data,
        output,
        build_output,
        lambda stream: open_table_writer(output, stream.schema),
        classes,
    )
    run_batch_job(task, **kwargs)
