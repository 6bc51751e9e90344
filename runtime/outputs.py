"""The columns that `predict` and `embed` build from an inference result."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Embedding, ModelSpec
from mmedge.runtime.request import PREDICTION_REQUEST, InferenceResult, OutputRequest
from mmedge.runtime.row_warnings import format_warnings
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tasks.protocol import PredictionTask

MODEL_ID_FIELD = pa.field("mmedge_model", pa.string())
WARNING_FIELD = pa.field("warning", pa.string())
ERROR_FIELD = pa.field("error", pa.string())


class Output(Hashable, Protocol):
    request: OutputRequest
    columns: Sequence[ColumnSpec]  # The input columns that it reads.
    schema: pa.Schema  # It ends with `warning` and `error`.

    def build_columns(self, result: InferenceResult) -> list[pa.Array]:
        """Every column of the schema except `warning` and `error`."""


@dataclass(frozen=True)
class OutputBatch:
    """An output's columns for one batch of rows."""

    columns: list[pa.Array]  # The last two are `warning` and `error`.
    warning_counts: Counter[str]  # The number of rows that have each warning.

    @staticmethod
    def from_result(output: Output, result: InferenceResult) -> "OutputBatch":
        columns, row_count = output.build_columns(result), len(result.outputs)
        if not result.errors and not result.warnings:
            return OutputBatch([*columns, *[pa.nulls(row_count, pa.string())] * 2], Counter())
        for messages in (format_warnings(result.warnings), result.errors):
            cells = np.full(row_count, None)
            cells[list(messages)] = list(messages.values())
            columns.append(pa.array(cells, pa.string()))
        counts = {str(warning): len(rows) for warning, rows in result.warnings.items()}
        return OutputBatch(columns, Counter(counts))


class PredictionOutput:
    def __init__(
        self,
        task: PredictionTask,
        columns: Sequence[ColumnSpec],
        request: OutputRequest = PREDICTION_REQUEST,
        get_outputs: Callable[[InferenceResult], Array] = lambda result: result.outputs,
    ) -> None:
        self.task, self.columns, self.request = task, columns, request
        self._get_outputs, self._build_columns = get_outputs, task.create_column_builder()
        self.schema = pa.schema([*task.get_output_schema(), WARNING_FIELD, ERROR_FIELD])

    def build_columns(self, result: InferenceResult) -> list[pa.Array]:
        return self._build_columns(self._get_outputs(result), result.errors)


class EmbeddingOutput:
    def __init__(
        self, spec: ModelSpec, embeddings: Sequence[Embedding], is_required: bool = False
    ) -> None:
        """Unless `is_required`, the table may lack the optional columns."""
        self.request = OutputRequest(needs_head_outputs=False, embeddings=embeddings)
        self.columns: Sequence[ColumnSpec] = [
            column.model_copy(update={"optional": False}) if is_required else column
            for column in spec.get_input_columns(embeddings)
        ]
        fields = [
            (get_embedding_column_name(embedding), pa.list_(pa.float32()))
            for embedding in embeddings
        ]
        # Schema metadata would not survive a data frame or a concatenation.
        self._model_id = get_model_id(spec) if spec.shared_embeddings else None
        id_fields = [MODEL_ID_FIELD] if self._model_id else []
        self.schema = pa.schema([*fields, *id_fields, WARNING_FIELD, ERROR_FIELD])

    def build_columns(self, result: InferenceResult) -> list[pa.Array]:
        columns = [
            _to_list_array(result.embeddings[embedding.name])
            for embedding in self.request.embeddings
        ]
        if self._model_id:
            columns.append(pa.array([self._model_id] * len(columns[0]), MODEL_ID_FIELD.type))
        return columns


def get_model_id(spec: ModelSpec) -> str:
    """Identifies an embedding space. The prefix stops readers from parsing it as a number."""
    return f"{spec.method}-{spec.identity[:16]}"


def get_embedding_column_name(embedding: Embedding) -> str:
    return f"embedding_{embedding.name}"


def _to_list_array(vectors: Array) -> pa.Array:
    is_null = np.isnan(vectors[:, 0])
    offsets = np.r_[0, (~is_null).cumsum() * vectors.shape[1]].astype(np.int32)
    return pa.ListArray.from_arrays(offsets, vectors[~is_null].ravel(), mask=pa.array(is_null))


def to_embedding_matrix(list_array: pa.Array, width: int) -> Array:
    """Convert an embedding column to [rows, width], with NaN for its null rows."""
    vectors: Array = list_array.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    if len(vectors) == len(list_array):
        return vectors
    matrix = np.full((len(list_array), width), np.nan, np.float32)
    matrix[list_array.is_valid().to_numpy(zero_copy_only=False)] = vectors
    return matrix
