from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mmedge.commands import options
from mmedge.commands.options import COUNT, PATH, build_choice
from mmedge.runtime.system.extras import require_extra
from mmedge.runtime.tasks.names import METRICS_BY_TASK, TASK_BY_METRIC


def _build_column_option[F: Callable[..., Any]](name: str, help: str) -> Callable[[F], F]:
    return click.option(name, multiple=True, metavar="COL", help=f"{help} Repeatable.")


def _parse_word_vectors(
    context: click.Context, option: click.Option, values: list[str]
) -> dict[str, str]:
    files = {language: file for language, _, file in (value.partition("=") for value in values)}
    if len(files) < len(values) or not all(files.values()):
        raise click.BadParameter("expected LANG=FILE, such as cs=wiki.cs.vec, once per language.")
    return files


@click.command()
@click.argument("data", type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The checkpoint to write.")
@click.option("--label", metavar="COL", help="The column to predict. Optional for confu.")
@click.option("--task", type=build_choice(*METRICS_BY_TASK), help="[default: inferred]")
@click.option(
    "--metric",
    type=build_choice(*TASK_BY_METRIC),
    help="What training, the decision rule and the budget optimize.  "
    "[default: accuracy, r2 or f1_macro, by task]",
)
@click.option("--model", type=build_choice("magnum", "gfun", "confu"), default="magnum")
@click.option("--preset", type=build_choice("edge", "paper"), default="edge")
@_build_column_option("--text", "Read as text.")
@_build_column_option("--image", "Read as images.")
@_build_column_option("--audio", "Read as audio.")
@_build_column_option("--video", "Read as video.")
@_build_column_option("--signal", "Read as vectors or time series.")
@click.option(
    "--image-path",
    multiple=True,
    metavar="PATTERN",
    help="A column of image ids and their files, as in 'images/{image_id}.jpg'. Repeatable.",
)
@_build_column_option("--number", "Read as numbers.")
@_build_column_option("--category", "Read as categories.")
@_build_column_option("--date", "Read as dates.")
@_build_column_option("--ignore", "Exclude from the inputs.")
@click.option("--split", metavar="COL", help="Holds train, val or test.  [default: 70/15/15]")
@_build_column_option("--group", "Keep rows with equal values in the same split.")
@click.option(
    "--time-column",
    metavar="COL",
    help="Hold out the latest rows.  [default: a date column that the rows are sorted by]",
)
@click.option("--no-time-split", is_flag=True, help="Split at random, even if sorted by date.")
@click.option("--text-encoder", help="A Hugging Face id or a directory. Default: by language.")
@click.option("--image-encoder", help="A Hugging Face id or a directory.")
@click.option(
    "--audio-encoder",
    help="A Whisper id or directory.  [default: a small encoder, trained from scratch]",
)
@click.option("--max-tokens", type=COUNT, help="The token limit, shared by all text columns.")
@click.option(
    "--image-size", type=COUNT, help="The side length in pixels.  [default: the encoder's]"
)
@click.option("--k", type=int, help="magnum: neighbors per node, from 2 to 16.  [default: 3]")
@click.option("--prompts", type=COUNT, help="magnum: prompts per encoder.  [default: 8]")
@click.option("--language", metavar="COL", help="gfun: holds each row's language.")
@click.option(
    "--view",
    multiple=True,
    type=build_choice("text", "image", "tfidf", "word-class", "aligned"),
    help="gfun: use this view. Repeatable.  [default: all that apply to the table]",
)
@click.option(
    "--word-vectors",
    multiple=True,
    metavar="LANG=FILE",
    callback=_parse_word_vectors,
    help="gfun: a language's aligned .vec file. Repeatable.",
)
@click.option(
    "--policy",
    type=build_choice("mean", "concat"),
    help="gfun: how views are aggregated.  [default: mean]",
)
@click.option(
    "--fine-tune/--frozen",
    default=None,
    help="gfun, confu: train the encoders, or cache their features.  [default: the preset's]",
)
@click.option(
    "--fusion-weight", type=float, help="confu: λ, from 0 (pairwise) to 1.  [default: 0.5]"
)
@click.option("--epochs", type=COUNT, help="The maximum number of epochs.")
@click.option("--batch-size", type=COUNT)
@click.option("--learning-rate", type=float)
@click.option("--seed", type=int, default=0)
@click.option("--resume", is_flag=True, help="Resume an interrupted run of the same command.")
@options.device
@options.overwrite
@options.add_read_options
def train(data: Path, output: Path, **kwargs: Any) -> None:
    """Train on a table and write a checkpoint."""
    with require_extra("train", "Training"):
        from mmedge.train.methods.registry import get_method
        from mmedge.train.train_model import train_model

    if kwargs["label"] is None and "label" in get_method(kwargs["model"]).required_columns:
        raise click.UsageError("Missing option '--label'.")
    train_model(data, output, **kwargs)
