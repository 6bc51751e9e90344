"""Zero-shot classification: comparing a row's embedding with those of class descriptions."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.batch_inference.stream import InferenceStream
from mmedge.runtime.bundle.spec import TEMPERATURE, ModelSpec
from mmedge.runtime.errors import MmedgeError, format_value
from mmedge.runtime.outputs import EmbeddingOutput, PredictionOutput, to_embedding_matrix
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.request import InferenceResult, OutputRequest
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.formats.selection import get_format_suffix
from mmedge.runtime.tables.formats.text_lines import read_lines
from mmedge.runtime.tables.table_reader import ReadOptions, TableReader
from mmedge.runtime.tables.value_parsing import is_empty, normalize_category
from mmedge.runtime.tasks.classification import ClassificationTask

# A file path, class names that are also their texts, or one or more texts by class name.
type ClassDescriptions = str | os.PathLike[str] | Sequence[str] | Mapping[Any, str | Sequence[str]]
type ClassTexts = dict[str, list[str]]

_MAX_HEADER_WORDS = 3


def read_class_texts(classes: ClassDescriptions) -> ClassTexts:
    """Group the texts by class. Names with the same category key are one class."""
    names_by_key: dict[str, str] = {}
    class_texts: ClassTexts = {}
    for name, text in _read_name_text_pairs(classes):
        if is_empty(name) or is_empty(text):
            raise MmedgeError(f"--classes has {name!r} with the text {text!r}. Expected both.")
        class_name = names_by_key.setdefault(normalize_category(name), str(name).strip())
        class_texts.setdefault(class_name, []).append(str(text))
    if len(class_texts) < 2:
        raise MmedgeError(f"--classes names {len(class_texts)} class. Expected at least two.")
    return class_texts


def _read_name_text_pairs(classes: ClassDescriptions) -> list[tuple[Any, Any]]:
    """A .txt file has one name per line. A table's first column is the name, its last the text."""
    if isinstance(classes, Mapping):
        return [
            (name, text)
            for name, texts in classes.items()
            for text in ([texts] if isinstance(texts, str) else texts)
        ]
    if not isinstance(classes, str | os.PathLike):
        return [(name, name) for name in classes]
    if get_format_suffix(Path(classes)) == ".txt" and Path(classes).is_file():
        return [(line, line) for line in read_lines(Path(classes), None) if line.strip()]
    batch = TableReader(classes).read_all()
    if batch.errors:
        raise MmedgeError(f"{classes}, row {min(batch.errors) + 1}: {min(batch.errors.values())}.")
    # pandas writes a frame's index as the first column of a CSV file, but the last in Parquet.
    header = list(dict.fromkeys([*_read_index_names(Path(classes)), *batch.columns]))
    columns = [batch.columns[name] for name in header]
    names = set(map(normalize_category, columns[0]))
    if normalize_category(header[0]) in names or len(header[-1].split()) > _MAX_HEADER_WORDS:
        raise MmedgeError(
            f"{classes} starts with {format_value(header, 200)}, which looks like a class. "
            "Expected a header, such as class,text."
        )
    return list(zip(columns[0], columns[-1], strict=True))


def _read_index_names(path: Path) -> list[str]:
    if get_format_suffix(path) != ".parquet" or not path.is_file():
        return []
    import pyarrow.parquet as pq

    index_columns = (pq.read_schema(path).pandas_metadata or {}).get("index_columns", ())
    return [name for name in index_columns if isinstance(name, str)]  # A range is not stored.


def find_class_text_column(spec: ModelSpec) -> ColumnSpec | None:
    """Return the column that class texts are embedded as: the last text, or else category, one."""
    columns = spec.get_input_columns(spec.shared_embeddings)
    matches = [column for kind in ("category", "text") for column in columns if column.kind == kind]
    return matches[-1] if matches else None


class ZeroShotClassifier:
    def __init__(self, pipeline: Pipeline, class_texts: ClassTexts) -> None:
        self._spec = spec = pipeline.spec
        if (column := find_class_text_column(spec)) is None:
            raise MmedgeError("--classes needs a ConFu model that has a text column. Leave it out.")
        self._pipeline, self._class_texts, self._text_column = pipeline, class_texts, column
        self.label = ClassificationTask(
            column="", classes=list(class_texts), weights=[1] * len(class_texts)
        )
        (self._text_embedding,) = spec.get_embeddings([column.name])
        text_branch = self._text_embedding.branches[0]
        self.queries = [
            embedding for embedding in spec.embeddings if text_branch not in embedding.branches
        ]

    @cached_property
    def _class_vectors(self) -> Array:
        """[classes, width]: the normalized mean of each class's text embeddings."""
        column, embedding = self._text_column, self._text_embedding
        text_lists = self._class_texts.values()
        rows = [{column.name: text} for texts in text_lists for text in texts]
        stream = InferenceStream(
            self._pipeline, EmbeddingOutput(self._spec, [embedding]), rows, ReadOptions()
        )
        vectors = np.concatenate(
            [to_embedding_matrix(batch[0], embedding.width) for batch in stream]
        )
        if np.isnan(vectors).any() or (column.kind == "category" and stream.warning_counts):
            raise MmedgeError(
                f"The model cannot read every class text as its {column.kind} {column.name!r}. "
                f"For texts that it has not seen, train with --text {column.name}."
            )
        sums = np.add.reduceat(vectors, np.cumsum([0, *map(len, text_lists)])[:-1])
        class_vectors: Array = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return class_vectors

    def compute_probabilities(self, vectors: Array) -> Array:
        similarities = vectors @ self._class_vectors.T
        exp_logits: Array = np.exp((similarities - 1) / TEMPERATURE)
        return exp_logits / exp_logits.sum(axis=1, keepdims=True)

    def classify_result(self, result: InferenceResult) -> Array:
        """Use each row's fused pair, or else its one modality. Record an error if it has none."""
        vectors, *preferred = (result.embeddings[query.name] for query in self.queries)
        for preferred_vectors in preferred:
            vectors = np.where(np.isnan(preferred_vectors), vectors, preferred_vectors)
        for row_index in np.flatnonzero(np.isnan(vectors[:, 0])).tolist():
            names = " or ".join(repr(query.name) for query in self.queries[:2])
            result.errors.setdefault(row_index, f"the row has no {names}")
        return self.compute_probabilities(vectors)

    def create_output(self, decision_threshold: float | None = None) -> PredictionOutput:
        task = self.label.override_threshold(decision_threshold)
        columns = self._spec.get_input_columns(self.queries)
        request = OutputRequest(False, self.queries)
        return PredictionOutput(task, columns, request, self.classify_result)
