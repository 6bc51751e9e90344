"""Selecting the reader for a file or an in-memory table."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tables.formats.array_datasets import open_array_dataset
from mmedge.runtime.tables.formats.block_source import BlockSource
from mmedge.runtime.tables.formats.data_frames import open_arrow_table, open_pandas_frame
from mmedge.runtime.tables.formats.delimited import open_delimited
from mmedge.runtime.tables.formats.dict_rows import open_dict_rows, open_json_lines
from mmedge.runtime.tables.formats.parquet import open_parquet


def get_format_suffix(path: Path) -> str:
    """Return the lowercase file extension, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_file_source(
    path: Path, encoding: str | None, sheet: str | None, expected_columns: Sequence[str]
) -> BlockSource:
    """Open a file or a directory."""
    if not path.exists():
        raise MmedgeError(f"The table {path} does not exist. Check the path.")
    suffix = get_format_suffix(path)
    if array_dataset := open_array_dataset(path):
        return array_dataset
    if path.is_dir() or suffix in (".parquet", ".pq"):
        return open_parquet(path)
    if suffix in (".jsonl", ".ndjson"):
        return open_json_lines(path, encoding, expected_columns)
    if suffix in (".csv", ".tsv", ".txt"):
        return open_delimited(path, encoding, expected_columns)
    if suffix in (".xlsx", ".xlsm"):
        from mmedge.runtime.tables.formats.excel import open_sheet  # openpyxl is slow to import.

        return open_sheet(path, sheet, expected_columns)
    raise MmedgeError(
        f"Cannot read {path}: expected .csv, .tsv or .jsonl (plain or .gz), .xlsx, .parquet, "
        "a directory of Parquet files, or MultiBench's .pkl."
    )


def open_memory_source(source: Any, expected_columns: Sequence[str]) -> BlockSource:
    if isinstance(source, list | tuple) and all(isinstance(row, dict | Mapping) for row in source):
        return open_dict_rows(source, expected_columns)
    if pandas := sys.modules.get("pandas"):
        if isinstance(source, pandas.DataFrame):
            return open_pandas_frame(source)
        rows = source if isinstance(source, list | tuple) else [source]
        if all(isinstance(row, pandas.Series) for row in rows):
            return open_dict_rows([row.to_dict() for row in rows], expected_columns)
    if hasattr(source, "__arrow_c_stream__"):
        return open_arrow_table(source)
    raise MmedgeError(
        f"Cannot read rows from a {type(source).__name__}. Expected a list of dicts, "
        "a pandas or Polars frame, an Arrow table, or a path."
    )
