"""Options that several commands share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
ROW_ERROR_EXIT_STATUS = 3  # The exit status of a command that completed with row errors.


def build_choice(*values: str) -> click.Choice[str]:
    return click.Choice(values, case_sensitive=False)


def add_read_options[F: Callable[..., Any]](command: F) -> F:
    """The fields of `ReadOptions`."""
    for option in (
        click.option("--sheet", help="A workbook's sheet.  [default: the one with the columns]"),
        click.option(
            "--date-order", type=build_choice("dmy", "mdy", "ymd"), help="How to parse 01/02/24."
        ),
        click.option("--decimal", type=build_choice("point", "comma"), help="How to parse 1,234."),
        click.option("--encoding", help="The table's text encoding.  [default: utf-8]"),
        click.option(
            "--media-root",
            type=PATH,
            help="The base of relative media paths.  [default: the table's directory]",
        ),
    ):
        command = option(command)
    return command


device = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if one is usable]")
backend = click.option(
    "--backend",
    type=build_choice("auto", "tensorrt", "onnxruntime", "openvino", "torch"),
    default="auto",
)
precision = click.option(
    "--precision",
    type=build_choice("fp32", "fp16", "bf16"),
    help="The precision of a checkpoint's encoders.  [default: fp32]",
)
keep = click.option("--keep", multiple=True, metavar="COL", help="Copy to the output. Repeatable.")
batch_size = click.option("--batch-size", type=COUNT, default=256, help="Rows per batch.")
classes = click.option(
    "--classes", type=PATH, help="confu: a file of class texts, for zero-shot classification."
)
decision_threshold = click.option(
    "--decision-threshold",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Predict each label, or the rarer of two classes, from this probability.  "
    "[default: the model's rule]",
)
table_output = click.option(
    "-o", "--output", type=PATH, help=".csv, .tsv, .jsonl or .parquet.  [default: CSV on stdout]"
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
html = click.option(
    "--html", type=PATH, metavar="FILE", help="Also write an HTML report with plots."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
time_limit = partial(
    click.option,
    "--time-limit",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="The time limit of the --max-drop search.",
)
