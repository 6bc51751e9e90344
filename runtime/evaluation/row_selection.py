"""Selecting a table's rows by the split that they were in during training."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import NEW, DataSplits
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.row_matching.hash_index import NO_ROW
from mmedge.runtime.row_matching.hashing import hash_cells, hash_cells_v1, hash_targets
from mmedge.runtime.row_matching.order_sketch import get_sketch_values
from mmedge.runtime.row_matching.table_matching import TableFingerprint, find_row_indices
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch, select_rows
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import ReadOptions, TableSource, open_table
from mmedge.runtime.tasks.categorical import UNLABELED

_BATCH_SIZE = 256


class RowSelection:
    """Reads the table once to find each row's split, and again to yield the selected rows."""

    def __init__(
        self,
        training_splits: DataSplits,
        spec: ModelSpec,
        source: TableSource,
        options: ReadOptions,
        label: ColumnSpec | None,
    ) -> None:
        """`label` is the column to read labels from."""
        self._spec, self._source, self._options = spec, source, options
        self._training_splits = training_splits
        self.label_cells: list[Any] = []
        table, columns = open_table(source, options, spec.columns), spec.columns
        has_label = label and (table.has_column(label.name) or not label.optional)
        label_names = [label.name] if label and has_label else []
        # The batch of no rows gives each array its shape, even if the table is empty.
        blocks = [self._hash_batch(RowBatch(0, {column.name: [] for column in columns}))]
        for raw_batch, batch in iter_parsed_batches(table, columns, _BATCH_SIZE, label_names):
            self.label_cells.extend(raw_batch.columns[label_names[0]] if label_names else ())
            blocks.append(self._hash_batch(batch))
        # `cell_hashes` has no columns unless the model's are optional.
        self._hashes, sketch_values, self.cell_hashes = map(
            np.concatenate, zip(*blocks, strict=True)
        )
        row_count = len(self._hashes)
        self.labels = np.full(row_count, UNLABELED)
        if spec.label and options.decimal:
            self.label_cells = spec.label.apply_decimal_mark(self.label_cells, options.decimal)
        if spec.label:
            self.labels = spec.label.parse_labels(self.label_cells or [None] * row_count)
        fingerprint = TableFingerprint(self._hashes, hash_targets(self.labels), sketch_values)
        self.training_table_indices = self._find_row_indices(fingerprint)
        self.splits = training_splits.get_splits(self.training_table_indices)

    def _hash_batch(self, batch: RowBatch) -> tuple[Array, Array, Array]:
        """Return the hashes by index, the values to sketch, and the hashes by optional column."""
        splits, columns = self._training_splits, self._spec.columns
        cell_hashes = (hash_cells_v1 if splits.hash_version == 1 else hash_cells)(batch, columns)
        row_hashes = [index.key.hash_rows(batch, columns, cell_hashes) for index in splits.indexes]
        no_columns = np.empty((batch.row_count, 0), np.uint64)
        return (
            np.stack(row_hashes, axis=1),
            get_sketch_values(batch, columns, cell_hashes) if splits.sketch else no_columns,
            cell_hashes if self._spec.has_optional_columns else no_columns,
        )

    def _find_row_indices(self, fingerprint: TableFingerprint) -> Array:
        """Training skipped the rows with no label, unless the model's columns are optional."""
        spec, is_candidate = self._spec, np.ones(len(self.labels), bool)
        if spec.label and self.label_cells and not spec.has_optional_columns:
            targets = spec.label.parse_labels(self.label_cells, keeps_unknown=True)
            is_candidate = spec.label.get_labeled_mask(targets)
        row_indices = np.full(len(is_candidate), NO_ROW)
        row_indices[is_candidate] = find_row_indices(
            self._training_splits, fingerprint.select_rows(is_candidate)
        )
        return row_indices

    def count_repeated_rows(self, row_mask: Array) -> int:
        """Count the new rows in `row_mask` that have the inputs of a row of the training table."""
        hashes = self._hashes[row_mask & (self.splits == NEW), 0]
        return self._training_splits.indexes[0].count_repeats(hashes)

    def iter_batches(self, row_mask: Array) -> Iterator[RowBatch]:
        """Yield the parsed rows where `row_mask` is true, in table order."""
        offset = 0
        table = open_table(self._source, self._options, self._spec.columns)
        for _, batch in iter_parsed_batches(table, self._spec.columns, _BATCH_SIZE):
            if row_indices := np.flatnonzero(row_mask[offset : offset + batch.row_count]).tolist():
                yield select_rows(batch, row_indices)
            offset += batch.row_count

    def sample_verification_batches(self, max_rows: int) -> list[RowBatch]:
        """Sample up to `max_rows`, preferring new rows, then test, validation and training rows."""
        random_keys = np.random.default_rng(0).random(len(self.splits))
        row_mask = np.zeros(len(random_keys), bool)
        row_mask[np.lexsort((random_keys, -self.splits))[:max_rows]] = True
        return list(self.iter_batches(row_mask))


def get_label_column(spec: ModelSpec, name: str | None = None) -> ColumnSpec | None:
    """Return the column `name`, or the model's label, which is optional if its inputs are."""
    if name is None and spec.label:
        return ColumnSpec(
            name=spec.label.column, kind="category", optional=spec.has_optional_columns
        )
    return None if name is None else ColumnSpec(name=name, kind="category")
