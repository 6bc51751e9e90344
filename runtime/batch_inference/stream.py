"""A table streamed through a pipeline, with one row of output for each of its rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, starmap

import pyarrow as pa

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.outputs import Output, OutputBatch
from mmedge.runtime.pipeline import MAX_BATCH_SIZE, Pipeline, PreparedInputs
from mmedge.runtime.preprocessing.media_cache import MediaCache
from mmedge.runtime.request import InferenceResult, OutputRequest
from mmedge.runtime.system.threads import lazy_parallel_map, prefetch_items
from mmedge.runtime.tables.column_arrays import Column, build_typed_array
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.row_parsing import RowParser, infer_parse_options
from mmedge.runtime.tables.table_reader import ReadOptions, TableSource, open_table

DEFAULT_BATCH_SIZE = 256


type OutputBatches = Iterator[tuple[RowBatch, OutputBatch]]


def run_batches[T](
    pipeline: Pipeline, tagged_batches: Iterator[tuple[T, RowBatch]], request: OutputRequest
) -> Iterator[tuple[T, InferenceResult]]:
    """Preprocess each batch while the previous one runs. Its tag is yielded with its result."""
    first_batches = list(islice(tagged_batches, 2))
    if len(first_batches) == 1:  # A single batch needs no thread and no media cache.
        tag, batch = first_batches[0]
        yield tag, pipeline.run(batch, None, request)
        return
    request = replace(request, media_cache=MediaCache())
    tagged_batches = chain(iter(first_batches), tagged_batches)
    del first_batches

    def run_prepared(item: tuple[T, RowBatch, PreparedInputs]) -> tuple[T, InferenceResult]:
        tag, batch, inputs = item
        return tag, pipeline.run(batch, inputs, request)

    prepared = ((tag, batch, pipeline.prepare(batch, request)) for tag, batch in tagged_batches)
    yield from lazy_parallel_map(
        run_prepared, prefetch_items(prepared), pipeline.backend.max_concurrency
    )


def validate_kept_column(name: str, output_names: Sequence[str]) -> None:
    if name in output_names:
        raise MmedgeError(f"Cannot keep {name!r}: an output has that name. Rename it.")


class InferenceStream:
    """A single-use iterator of output batches. Its counters cover the rows yielded so far."""

    def __init__(
        self,
        pipeline: Pipeline,
        output: Output,
        source: TableSource,
        options: ReadOptions,
        keep: str | Sequence[str] = (),
        batch_size: int = DEFAULT_BATCH_SIZE,
        *,
        request: OutputRequest | None = None,
    ) -> None:
        """`request` overrides the output's request."""
        if batch_size < 1:
            raise MmedgeError(f"The batch size is {batch_size}. Expected at least 1.")
        self.pipeline = pipeline
        self.output = output
        self.batch_size = min(batch_size, MAX_BATCH_SIZE)
        self._request = request or output.request
        self.source = table = open_table(source, options, output.columns)
        self.parse_options = infer_parse_options(table, output.columns)
        self.schema, self._kept_fields = output.schema, list[pa.Field]()
        for name in dict.fromkeys([keep] if isinstance(keep, str) else keep):
            validate_kept_column(name, self.schema.names)
            self._kept_fields.append(pa.field(name, table.get_arrow_type(name)))
            self.schema = self.schema.insert(len(self._kept_fields) - 1, self._kept_fields[-1])
        names = [column.name for column in (*output.columns, *self._kept_fields)]
        self.cursor = table.open_cursor(names)
        self.row_count = self.failed_row_count = 0
        self.first_error: str | None = None
        self.warning_counts = Counter[str]()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return starmap(self.build_record_batch, self.compute_batches())

    def to_table(self) -> pa.Table:
        return pa.Table.from_batches(list(self), self.schema)

    def compute_batches(self) -> OutputBatches:
        """Run the remaining rows in this process."""
        parser = RowParser(self.output.columns, self.parse_options)
        raw_batches = self.cursor.iter_batches(self.batch_size)
        parsed_batches = ((raw_batch, parser.parse(raw_batch)) for raw_batch in raw_batches)
        for raw_batch, result in run_batches(self.pipeline, parsed_batches, self._request):
            yield raw_batch, OutputBatch.from_result(self.output, result)

    def build_record_batch(self, raw_batch: RowBatch, output_batch: OutputBatch) -> pa.RecordBatch:
        """Add the kept columns to the next output batch, and update the counters."""
        errors = output_batch.columns[-1]
        if (failed_count := raw_batch.row_count - errors.null_count) and not self.failed_row_count:
            self.first_error = format_first_error(errors.to_pylist(), self.row_count)
        self.row_count += raw_batch.row_count
        self.failed_row_count += failed_count
        if output_batch.warning_counts:
            self.warning_counts += output_batch.warning_counts
        kept_columns = [
            _to_typed_array(raw_batch.columns[field.name], field) for field in self._kept_fields
        ]
        return pa.RecordBatch.from_arrays(kept_columns + output_batch.columns, schema=self.schema)


def format_first_error(errors: Sequence[str | None], row_offset: int = 0) -> str | None:
    return next(
        (
            f"Row {row_number}: {error}"
            for row_number, error in enumerate(errors, row_offset + 1)
            if error
        ),
        None,
    )


def _to_typed_array(cells: Column, field: pa.Field) -> pa.Array:
    try:
        return build_typed_array(cells, field.type)
    except (pa.ArrowException, OverflowError) as error:
        raise MmedgeError(f"Cannot keep {field.name!r}: its values mix types ({error}).") from error
