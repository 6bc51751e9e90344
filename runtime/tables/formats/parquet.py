"""Parquet files, and directories of them with Hive-style partitions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.column_arrays import (
    STRING_TYPE,
    ArrowColumn,
    convert_arrow_array,
    unify_types,
)
from mmedge.runtime.tables.formats.block_source import Block, BlockSource, Projection
from mmedge.runtime.tables.formats.data_frames import compute_block_size, get_max_value_bytes
from mmedge.runtime.tables.row_batch import RowBatch

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def open_parquet(path: Path) -> BlockSource:
    files = list_parquet_files(path) if path.is_dir() else [path]
    if not files:
        raise MmedgeError(f"The directory {path} contains no .parquet file.")
    with _open_file(files[0]) as parquet:
        schema = parquet.schema_arrow
    partition_keys = [key for key in _parse_partitions(path, files[0]) if key not in schema.names]
    header = schema.names + partition_keys

    @cache
    def read_schemas() -> list[pa.Schema]:
        schemas = [schema]
        for file in files[1:]:
            with _open_file(file) as parquet:
                schemas.append(parquet.schema_arrow)
        return schemas

    def get_arrow_type(index: int) -> pa.DataType:
        """A shard's type may depend on its values: integers or floats, or all null."""
        fields = (field for shard in read_schemas() for field in shard)
        return unify_types({field.type for field in fields if field.name == header[index]})

    def read_blocks(projection: Projection) -> Iterator[Block]:
        stored_names = [header[index] for index in projection.values() if index < len(schema)]
        for file in files:
            partitions = _parse_partitions(path, file)
            with _open_file(file) as parquet:
                if {*parquet.schema_arrow.names, *partitions} != set(header):
                    raise MmedgeError(f"The files of {path} have different columns.")
                for batch in _iter_record_batches(file, parquet, stored_names):
                    columns = {
                        name: convert_arrow_array(batch[header[index]])
                        if index < len(schema)
                        else _repeat_value(partitions[header[index]], len(batch))
                        for name, index in projection.items()
                    }
                    decoded_bytes = sum(
                        cells.array.nbytes
                        for cells in columns.values()
                        if isinstance(cells, ArrowColumn)
                    )
                    yield Block(RowBatch(len(batch), columns), max(batch.nbytes, decoded_bytes))

    return BlockSource(header, read_blocks, get_arrow_type)


@contextmanager
def _open_file(file: Path, **options: Any) -> Iterator[Any]:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, **options) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:  # Arrow reports a corrupt page as OSError.
        raise MmedgeError(f"{file} is not a readable Parquet file: {error}") from error


def _iter_record_batches(
    file: Path, parquet: Any, names: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """Yield batches of bounded decoded size."""
    metadata, names = parquet.metadata, list(dict.fromkeys(names))
    paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
    prefixes = tuple(f"{name}." for name in names)
    leaf_indices = [i for i, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
    for group_index in range(metadata.num_row_groups):
        if not (group := metadata.row_group(group_index)).num_rows:
            continue
        chunks = [group.column(i) for i in leaf_indices]
        # A repeated number takes less than a byte in the file, and up to 8 decoded.
        sizes = (max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        row_bytes = sum(sizes) // group.num_rows
        row_bytes += _measure_shared_values(file, metadata, group_index, chunks)
        batch_size = compute_block_size(row_bytes)
        yield from parquet.iter_batches(batch_size, [group_index], names, use_threads=False)


def _measure_shared_values(
    file: Path, metadata: Any, group_index: int, chunks: Sequence[Any]
) -> int:
    """Return the bytes per row that the metadata counts only once, however many rows share them.

    They are a dictionary's longest value, or the first value of a column with shared prefixes.
    """
    dictionary_paths, prefix_paths = [], []
    for chunk in (chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"):
        if {"RLE_DICTIONARY", "PLAIN_DICTIONARY"} & set(chunk.encodings):
            dictionary_paths.append(chunk.path_in_schema)
        elif "DELTA_BYTE_ARRAY" in chunk.encodings:  # Arrow cannot read it as a dictionary.
            prefix_paths.append(chunk.path_in_schema)
    if not (paths := dictionary_paths + prefix_paths):
        return 0
    with _open_file(file, metadata=metadata, read_dictionary=dictionary_paths) as parquet:
        first_row = next(parquet.iter_batches(1, [group_index], paths, use_threads=False))
    return sum(get_max_value_bytes(array) or array.nbytes for array in first_row.columns)


def _repeat_value(value: str | None, row_count: int) -> ArrowColumn:
    return ArrowColumn(pa.repeat(pa.scalar(value, STRING_TYPE), row_count))


def _parse_partitions(root: Path, file: Path) -> dict[str, str | None]:
    """Parse directory names such as `region=east`. Values stay text, so `007` keeps its zeros."""
    pairs = (name.split("=", 1) for name in file.relative_to(root).parts[:-1] if "=" in name)
    return {
        unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, value in pairs
    }


def list_parquet_files(directory: Path) -> list[Path]:
    return [
        file
        for file in sorted(directory.rglob("*"))
        if file.suffix.lower() == ".parquet"
        and file.is_file()
        # Spark and Jupyter keep temporary copies under names that start with "_" and ".".
        and not any(name.startswith((".", "_")) for name in file.relative_to(directory).parts)
    ]
