"""A loaded model in the server: parses a request's rows, and selects its outputs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from timeit import timeit
from typing import Any

import numpy as np

from mmedge.runtime.batch_inference.warm_up import WARM_UP_ROW_COUNT, run_every_pass, warm_up
from mmedge.runtime.errors import CellError, MmedgeError
from mmedge.runtime.media.image_decoding import open_image
from mmedge.runtime.media.references import Media
from mmedge.runtime.model import Model
from mmedge.runtime.outputs import Output
from mmedge.runtime.serving.limits import MAX_PIXELS, RequestError, check_table_size
from mmedge.runtime.tables.columns import MEDIA_KINDS
from mmedge.runtime.tables.conventions import get_training_conventions
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.row_parsing import ParseOptions, RowParser, infer_parse_options
from mmedge.runtime.tables.table_reader import ReadOptions, open_table
from mmedge.runtime.tables.value_parsing import normalize_column_name

type RequestRows = Sequence[dict[str, Any]]

_FAST_BATCH_SECONDS = 0.005
_IMAGE_KINDS = "image", "video"
_READ_OPTIONS = ReadOptions()


def assign_model_names(directories: Sequence[Path]) -> dict[str, Path]:
    by_name: dict[str, Path] = {}
    for directory in directories:
        path = directory.resolve() if directory.name in ("", "..") else directory
        name = path.stem if path.suffix[1:].isalpha() else path.name  # `.5` is no extension.
        if name in by_name:
            raise MmedgeError(
                f"{by_name[name]} and {directory} would both be {name!r}. Rename one."
            )
        by_name[name] = directory
    return by_name


class ServedModel:
    def __init__(self, name: str, model: Model, decision_threshold: float | None) -> None:
        self.name, self.model = name, model
        self.default_output = (
            model.create_default_output()
            if decision_threshold is None
            else model.create_prediction_output(decision_threshold=decision_threshold)
        )
        columns = model.spec.columns
        # These parse options have no media root, so no cell of a request is ever read as a path.
        self._parser = RowParser(columns, ParseOptions(get_training_conventions(columns)))
        self.column_kinds = {normalize_column_name(column.name): column.kind for column in columns}
        self._embedding_outputs: dict[frozenset[str], Output] = {}
        warm_up(model)
        rows = model.pipeline.generate_rows(np.random.default_rng(0), WARM_UP_ROW_COUNT)
        batch_seconds = timeit(lambda: run_every_pass(model, rows), number=1)
        self.seconds_per_row = batch_seconds / WARM_UP_ROW_COUNT
        # Whether a small batch takes a few milliseconds, whatever its rows hold. A GPU is slow once
        # for each new shape.
        self.is_fast = (
            batch_seconds < _FAST_BATCH_SECONDS
            and not any(column.kind in MEDIA_KINDS for column in columns)
            and not model.pipeline.backend.bucket_limit.is_coarse
        )

    def get_embedding_output(self, names: Sequence[str]) -> Output:
        """One object for each set of names, so that the requests for it share batches."""
        spec = self.model.spec
        key = frozenset(embedding.name for embedding in spec.get_embeddings(names) if names)
        if key not in self._embedding_outputs:
            ordered = [embedding.name for embedding in spec.embeddings if embedding.name in key]
            self._embedding_outputs[key] = self.model.create_embedding_output(ordered)
        return self._embedding_outputs[key]

    def parse_request_rows(self, rows: RequestRows, output: Output) -> RowBatch:
        if not any(rows):
            raise MmedgeError("The request has no rows, or no columns. Expected at least one.")
        keys = set[str]().union(*rows)
        check_table_size(len(rows), max(len(keys), count_output_values(output)))
        names = [column.name for column in output.columns]
        if keys.issuperset(names) and len(rows) == 1:  # Fast path: no column names to match.
            raw, parser = RowBatch(1, {name: [rows[0][name]] for name in names}), self._parser
        else:
            table = open_table(rows, _READ_OPTIONS, output.columns)
            conventions = infer_parse_options(table, output.columns).conventions
            raw = table.open_cursor(names).peek(len(rows))
            parser = RowParser(output.columns, ParseOptions(conventions))
        for column in output.columns:
            for index, cell in enumerate(
                () if column.kind in MEDIA_KINDS else raw.columns[column.name]
            ):
                if isinstance(cell, bytes):
                    raw.errors[index] = f"column {column.name!r}: its bytes are not UTF-8"
                elif isinstance(cell, list | dict):
                    raw.errors[index] = f"column {column.name!r}: expected one value"
        batch = parser.parse(raw, names)
        image_names = (column.name for column in output.columns if column.kind in _IMAGE_KINDS)
        images = (cell for name in image_names for cell in batch.columns[name] if cell)
        if (pixel_count := sum(map(_count_pixels, images))) > MAX_PIXELS:
            raise RequestError(
                413,
                f"The images have {pixel_count:,} pixels in total, and the limit is "
                f"{MAX_PIXELS:,}. Split the request.",
            )
        return batch


@cache
def count_output_values(output: Output) -> int:
    """For one row."""
    return len(output.schema) + sum(embedding.width for embedding in output.request.embeddings)


def _count_pixels(cell: Media) -> int:
    with suppress(CellError), open_image(cell) as image:  # Decoding reports an invalid image.
        return image.width * image.height
    return 0
