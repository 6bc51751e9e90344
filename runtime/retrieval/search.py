"""Cross-modal search: the most similar gallery rows for each query."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.batch_inference.stream import (
    DEFAULT_BATCH_SIZE,
    InferenceStream,
    validate_kept_column,
)
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.outputs import ERROR_FIELD, WARNING_FIELD, EmbeddingOutput, to_embedding_matrix
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.retrieval.gallery import Gallery, open_gallery
from mmedge.runtime.retrieval.nearest_neighbors import find_nearest_neighbors
from mmedge.runtime.retrieval.table_gallery import TableGallery
from mmedge.runtime.system.threads import prefetch_items
from mmedge.runtime.tables.table_reader import ReadOptions, TableSource
from mmedge.runtime.tables.table_writer import open_table_writer

log = logging.getLogger(__name__)

MAX_TOP = 10_000
_MAX_QUERIES_PER_SCAN, _MAX_MATCHES_PER_SCAN = 2048, 1 << 20  # A scan reads the gallery once.
_MATCH_FIELDS = [
    ("query", pa.int64()),
    ("rank", pa.int32()),
    ("match", pa.int64()),
    ("score", pa.float32()),
]
# Polars gives view types, which `take` does not support.
_VIEW_REPLACEMENTS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class GallerySearch:
    """A context manager. Inside it, iterate once to get the batches of matches."""

    def __init__(
        self,
        pipeline: Pipeline,
        gallery: TableSource,
        queries: TableSource,
        options: ReadOptions,
        from_: str | Sequence[str],
        to: str,
        top: int,
        keep: str | Sequence[str] = (),
        allow_unverified_gallery: bool = False,
    ) -> None:
        spec = pipeline.spec
        if not spec.shared_embeddings:
            raise MmedgeError(f"Search needs a ConFu model, and this one is {spec.method}.")
        if not 1 <= top <= MAX_TOP:
            raise MmedgeError(f"--top is {top}. Expected 1 to {MAX_TOP:,}.")
        query_names = [from_] if isinstance(from_, str) else from_
        self._query, self._target = spec.get_embeddings(["+".join(query_names), to])
        self._kept_names = list(dict.fromkeys([keep] if isinstance(keep, str) else keep))
        self._pipeline, self._gallery_source = pipeline, gallery
        self._options, self._top_k = options, top
        self._allow_unverified = allow_unverified_gallery
        query_output = EmbeddingOutput(spec, [self._query], is_required=True)
        self.queries = InferenceStream(pipeline, query_output, queries, options)
        self.failed_query_count = self.failed_gallery_row_count = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            gallery = open_gallery(
                self._gallery_source,
                self._pipeline.spec,
                self._target,
                self._kept_names,
                self._allow_unverified,
            )
            self._gallery = gallery or self._embed_gallery(
                Path(stack.enter_context(tempfile.TemporaryDirectory()), "gallery.parquet")
            )
            for name in self._kept_names:
                validate_kept_column(
                    name, [*dict(_MATCH_FIELDS), WARNING_FIELD.name, ERROR_FIELD.name]
                )
                if name not in self._gallery.schema.names:
                    raise MmedgeError(
                        f"The gallery has no column {name!r}. Embed it with --keep {name}."
                    )
            kept_fields = [
                field.with_type(_VIEW_REPLACEMENTS.get(field.type, field.type))
                for field in map(self._gallery.schema.field, self._kept_names)
            ]
            self.schema = pa.schema([*_MATCH_FIELDS, *kept_fields, WARNING_FIELD, ERROR_FIELD])
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._exit_stack.close()

    def _embed_gallery(self, path: Path) -> Gallery:
        pipeline, spec = self._pipeline, self._pipeline.spec
        output = EmbeddingOutput(spec, [self._target], is_required=True)
        stream = InferenceStream(
            pipeline, output, self._gallery_source, self._options, self._kept_names
        )
        with open_table_writer(path, stream.schema) as write_batch:
            for batch in stream:
                write_batch(batch)
        if stream.failed_row_count:
            log.warning(
                f"{stream.failed_row_count:,} rows of the gallery are not searched. "
                f"{stream.first_error}"
            )
        self.failed_gallery_row_count = stream.failed_row_count
        return TableGallery([path], spec, self._target, allow_unverified=False)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        query_offset = 0
        queries_per_scan = min(_MAX_QUERIES_PER_SCAN, _MAX_MATCHES_PER_SCAN // self._top_k)
        for batches in batched(self.queries, max(1, queries_per_scan // DEFAULT_BATCH_SIZE)):
            vectors = np.concatenate(
                [to_embedding_matrix(batch[0], self._query.width) for batch in batches]
            )
            errors = [error for batch in batches for error in batch["error"].to_pylist()]
            warnings = pa.concat_arrays([batch[WARNING_FIELD.name] for batch in batches])
            yield self._find_matches(vectors, warnings, errors, query_offset)
            query_offset += len(vectors)

    def _find_matches(
        self, vectors: Array, warnings: pa.Array, errors: list[str | None], query_offset: int
    ) -> pa.RecordBatch:
        scores, gallery_rows = find_nearest_neighbors(
            vectors, prefetch_items(self._gallery.iter_vector_blocks()), self._top_k
        )
        has_failed = gallery_rows[:, 0] < 0
        for query_index in np.flatnonzero(has_failed).tolist():
            errors[query_index] = errors[query_index] or (
                f"the row has no {self._query.name!r}"
                if np.isnan(vectors[query_index, 0])
                else f"no row of the gallery has {self._target.name!r}"
            )
        self.failed_query_count += int(has_failed.sum())
        output_mask = gallery_rows >= 0
        output_mask[:, 0] = True  # A failed query has one output row, for its error.
        query_indices, ranks = np.nonzero(output_mask)
        null_mask = has_failed[query_indices]
        match_rows, match_scores = gallery_rows[output_mask], scores[output_mask]
        columns = [
            pa.array(query_indices + query_offset),
            *(pa.array(values, mask=null_mask) for values in (ranks + 1, match_rows, match_scores)),
            *self._read_kept_columns(match_rows, null_mask),
            warnings.take(query_indices),
            pa.array(errors, pa.string()).take(query_indices),
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def _read_kept_columns(self, match_rows: Array, null_mask: Array) -> list[pa.Array]:
        if not self._kept_names:
            return []
        unique_rows, offset, batches = np.unique(match_rows[~null_mask]), 0, []
        schema = pa.schema(map(self.schema.field, self._kept_names))
        for batch in self._gallery.iter_record_batches(self._kept_names):
            is_in_batch = (unique_rows >= offset) & (unique_rows < offset + len(batch))
            batches.append(batch.cast(schema).take(unique_rows[is_in_batch] - offset))
            offset += len(batch)
        table = pa.Table.from_batches(batches, schema)
        table = table.take(pa.array(np.searchsorted(unique_rows, match_rows), mask=null_mask))
        return [column.combine_chunks() for column in table.columns]
