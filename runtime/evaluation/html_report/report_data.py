"""What the sections of the page are built from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.evaluation.results import ScoredRows
from mmedge.runtime.media.image_color import LevelRange
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch, select_rows
from mmedge.runtime.tables.row_parsing import ParseOptions, RowParser
from mmedge.runtime.tables.table_reader import TableReader

_BATCH_SIZE = 4096


@dataclass(frozen=True)
class ReportData:
    model_name: str
    metrics: dict[str, Any]  # What `evaluate --json` prints.
    rows: ScoredRows
    table: TableReader
    columns: Sequence[ColumnSpec]  # The model's inputs. The page shows no other column.
    label_cells: Sequence[Any]  # Of every row of the table.
    level_ranges: dict[str, LevelRange | None] = field(default_factory=dict)  # By image column.

    @property
    def class_metrics(self) -> dict[str, dict[str, Any]]:
        """By class or label, in the order of the outputs. Empty for regression."""
        return self.metrics.get("classes") or self.metrics.get("labels") or {}

    @property
    def class_noun(self) -> tuple[str, str]:
        """The singular and the plural."""
        return ("label", "labels") if "labels" in self.metrics else ("class", "classes")

    def get_positive_mask(self, class_index: int) -> Array:
        targets = self.rows.targets
        mask: Array = targets == class_index if targets.ndim == 1 else targets[:, class_index] > 0
        return mask

    def read_rows(
        self, columns: Sequence[ColumnSpec], row_indices: Array
    ) -> Iterator[tuple[RowBatch, RowBatch]]:
        """Yield (raw, parsed) batches of the ascending `row_indices`.

        Numbers and dates stay raw, since parsing them needs another scan of the table.
        """
        parsed_columns = [column for column in columns if column.kind not in ("number", "date")]
        parser = RowParser(parsed_columns, ParseOptions({}, self.table.media_root))
        cursor, offset = self.table.open_cursor([column.name for column in columns]), 0
        for batch in cursor.iter_batches(_BATCH_SIZE):
            start, stop = np.searchsorted(row_indices, [offset, offset + batch.row_count])
            if start < stop:
                raw_batch = select_rows(batch, row_indices[start:stop] - offset)
                yield raw_batch, parser.parse(raw_batch)
            if stop == len(row_indices):
                return
            offset += batch.row_count
