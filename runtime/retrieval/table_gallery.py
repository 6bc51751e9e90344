"""Embeddings in a table, whose `mmedge_model` column names the model that wrote each row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Embedding, ModelSpec
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.outputs import MODEL_ID_FIELD, get_embedding_column_name, to_embedding_matrix
from mmedge.runtime.retrieval.gallery_checks import (
    BLOCK_SIZE,
    check_model_id,
    create_missing_embedding_error,
    create_unverified_error,
)

# Where mmedge 0.1.0 stored `ModelSpec.identity`, instead of a column.
IDENTITY_METADATA_KEY = b"mmedge.model"

type TablePart = Path | pa.Table  # A gallery is one table, or the Parquet files of a directory.


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, pre_buffer=False) as file:
            yield file
    except pa.ArrowException as error:
        raise MmedgeError(f"{path} is not a readable Parquet file: {error}") from error


def read_schema(part: TablePart) -> pa.Schema:
    if not isinstance(part, Path):
        return part.schema
    with _open_parquet(part) as file:
        return file.schema_arrow


def _iter_batches(part: TablePart, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    if not isinstance(part, Path):
        yield from part.select(names).to_batches(BLOCK_SIZE)
        return
    with _open_parquet(part) as file:
        for row_group in range(file.num_row_groups):
            for batch in file.iter_batches(BLOCK_SIZE, [row_group], names, use_threads=False):
                yield batch.select(names)


def _read_model_ids(part: TablePart, schema: pa.Schema, spec: ModelSpec) -> set[object]:
    """The distinct model ids, with None for rows that have none."""
    if MODEL_ID_FIELD.name in schema.names:
        batches = _iter_batches(part, [MODEL_ID_FIELD.name])
        return {value or None for batch in batches for value in batch[0].unique().to_pylist()}
    identity = (schema.metadata or {}).get(IDENTITY_METADATA_KEY)
    return set() if identity == spec.identity.encode() else {identity and identity.decode()}


class TableGallery:
    def __init__(
        self,
        parts: Sequence[TablePart],
        spec: ModelSpec,
        embedding: Embedding,
        allow_unverified: bool,
    ) -> None:
        self._parts, self._embedding = parts, embedding
        self._column_name = get_embedding_column_name(embedding)
        schemas = [*map(read_schema, parts)]
        model_ids = {
            model_id
            for part, schema in zip(parts, schemas, strict=True)
            for model_id in _read_model_ids(part, schema, spec)
        }
        for model_id in model_ids - {None}:
            check_model_id(model_id, spec)
        for schema in schemas:
            if self._column_name not in schema.names:
                raise create_missing_embedding_error(schema.names, embedding)
        if None in model_ids and not allow_unverified:
            raise create_unverified_error(f"has rows with no {MODEL_ID_FIELD.name!r}")
        # The columns that can be kept are those that every part has.
        self.schema = pa.schema(
            field for field in schemas[0] if all(field.name in schema.names for schema in schemas)
        )

    def iter_vector_blocks(self) -> Iterator[Array]:
        width = self._embedding.width
        for batch in self.iter_record_batches([self._column_name]):
            try:  # The second cast checks every row's length.
                vectors = batch[0].cast(pa.list_(pa.float32())).cast(pa.list_(pa.float32(), width))
            except pa.ArrowException as error:
                raise MmedgeError(
                    f"The gallery's {self._column_name!r} is {batch[0].type}. "
                    f"Expected lists of {width} floats."
                ) from error
            yield to_embedding_matrix(vectors, width)

    def iter_record_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for part in self._parts:
            yield from _iter_batches(part, names)
