"""Tells a gallery of stored embeddings from a table of raw rows, and opens it."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from mmedge.runtime.bundle.spec import Embedding, ModelSpec
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.outputs import MODEL_ID_FIELD, get_embedding_column_name
from mmedge.runtime.retrieval.array_gallery import ArrayGallery
from mmedge.runtime.retrieval.table_gallery import (
    IDENTITY_METADATA_KEY,
    TableGallery,
    TablePart,
    read_schema,
)
from mmedge.runtime.tables.formats.parquet import list_parquet_files
from mmedge.runtime.tables.table_reader import TableSource

type Gallery = ArrayGallery | TableGallery


def open_gallery(
    source: TableSource,
    spec: ModelSpec,
    embedding: Embedding,
    kept_names: Sequence[str] = (),
    allow_unverified: bool = False,
) -> Gallery | None:
    """None if `source` holds rows that are not embedded yet."""
    source = Path(source) if isinstance(source, str | os.PathLike) else source
    suffix = source.suffix.lower() if isinstance(source, Path) else None
    if suffix == ".npy" or isinstance(source, np.ndarray):
        return ArrayGallery(source, spec, embedding, allow_unverified)
    embedding_name = get_embedding_column_name(embedding)

    def is_embedded(names: Collection[str]) -> bool:
        """Embeddings with no model id are computed again, if their inputs are in the table."""
        has_inputs = all(column.name in names for column in spec.get_input_columns([embedding]))
        is_usable = embedding_name in names and (allow_unverified or not has_inputs)
        return MODEL_ID_FIELD.name in names or is_usable

    parts: Sequence[TablePart] = []
    if isinstance(source, Path):
        is_parquet = suffix in (".parquet", ".pq") and source.is_file()
        parts = list_parquet_files(source) if source.is_dir() else [source] * is_parquet
    elif isinstance(source, pa.Table):
        parts = [source]
    elif is_embedded(names := _get_column_names(source)):
        read_names = dict.fromkeys([MODEL_ID_FIELD.name, embedding_name, *kept_names])
        table = _to_table(source, [name for name in read_names if name in names])
        return TableGallery([table], spec, embedding, allow_unverified)
    for schema in map(read_schema, parts):
        if is_embedded(schema.names) or IDENTITY_METADATA_KEY in (schema.metadata or {}):
            return TableGallery(parts, spec, embedding, allow_unverified)
    return None


def _get_column_names(source: TableSource) -> Collection[str]:
    if isinstance(source, list | tuple):
        return {name for row in source if isinstance(row, dict) for name in row}
    return list(getattr(source, "column_names", None) or getattr(source, "columns", ()))


def _to_table(source: TableSource, names: list[str]) -> pa.Table:
    """Convert only the columns `names` of a frame or a list of dicts."""
    try:
        if isinstance(source, list | tuple):
            return pa.table({name: [row.get(name) for row in source] for name in names})
        return pa.table(
            source.select(names) if isinstance(source, pa.RecordBatch) else source[names]
        )
    except pa.ArrowException as error:
        raise MmedgeError(f"Cannot read the gallery: {error}") from error
