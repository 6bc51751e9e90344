"""Runs a plan on a batch of parsed rows. It knows stages, and nothing of methods."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.backends.protocols import Backend, Session
from mmedge.runtime.bundle.spec import Embedding, ModelSpec
from mmedge.runtime.outputs import Output, OutputBatch
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.runtime.preprocessing.buckets import PreparedBranch, Preprocessor
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.runtime.preprocessing.media_cache import CacheLookup
from mmedge.runtime.request import (
    NON_FINITE_OUTPUT_ERROR,
    PREDICTION_REQUEST,
    InferenceResult,
    OutputRequest,
)
from mmedge.runtime.row_warnings import RowWarning, WarningCause, merge_warnings
from mmedge.runtime.tables.row_batch import RowBatch, select_rows

MAX_BATCH_SIZE = 4096
_NO_INPUT_WARNING = RowWarning(None, WarningCause.NO_INPUT)

type PreparedInputs = dict[str, tuple[PreparedBranch, CacheLookup | None]]  # By branch.


class Pipeline:
    """Nothing changes it after construction: what varies between calls is in their requests."""

    def __init__(
        self,
        spec: ModelSpec,
        model_directory: Path,
        backend: Backend,
        preprocessors: Mapping[str, Preprocessor] | None = None,
    ) -> None:
        """By default, each branch's preprocessor is opened from `model_directory`."""
        self.spec = spec
        self.backend = backend
        self.branches = {branch.name: branch for branch in spec.branches}
        self.preprocessors: Mapping[str, Preprocessor] = preprocessors or {
            branch.name: branch.recipe.load_preprocessor(model_directory)
            for branch in spec.branches
        }
        self._media_recipes = {
            branch.name: branch.recipe
            for branch in spec.branches
            if isinstance(branch.recipe, ImageRecipe | AudioRecipe)
        }
        first_branches = spec.passes[0].branches if spec.passes else self.branches
        first_columns = {
            column for name in first_branches for column in self.branches[name].recipe.input_columns
        }
        # A wrong path is its row's error, whether or not the row reaches the pass that decodes it.
        self.deferred_recipes = {
            recipe.column: recipe
            for recipe in self._media_recipes.values()
            if recipe.column not in first_columns
        }.values()

    def prepare(
        self, batch: RowBatch, request: OutputRequest = PREDICTION_REQUEST
    ) -> PreparedInputs:
        """Preprocess the branches that every row needs. This can overlap another batch's run."""
        names = [name for embedding in request.embeddings for name in embedding.branches]
        names += self.spec.passes[0].branches if request.needs_head_outputs else []
        return {name: self.prepare_branch(name, batch, request) for name in dict.fromkeys(names)}

    def prepare_branch(
        self, name: str, batch: RowBatch, request: OutputRequest
    ) -> tuple[PreparedBranch, CacheLookup | None]:
        branch, cache_lookup = self.branches[name], None
        if branch.modality == request.masked_modality:
            return PreparedBranch(np.zeros(batch.row_count, np.int32), []), None
        if request.media_cache and name in self._media_recipes:
            column = self._media_recipes[name].column
            batch, cache_lookup = request.media_cache.split_batch(name, column, batch)
        with request.observer.observe_preprocessing(branch, batch) as batch:
            prepared = self.preprocessors[name].prepare_inputs(batch, self.backend.bucket_limit)
        return prepared, cache_lookup

    def run(
        self,
        batch: RowBatch,
        inputs: PreparedInputs | None = None,
        request: OutputRequest = PREDICTION_REQUEST,
    ) -> InferenceResult:
        """`inputs` is what `prepare` returned for this batch and request, if it was called."""
        inputs = inputs or self.prepare(batch, request)
        with self.backend.open_session(request.observer.stage_context) as session:
            result = _BatchRun(self, session, batch, inputs, request).compute_result()
        if result.errors:
            for array in (result.outputs, *result.embeddings.values()):
                array[list(result.errors)] = np.nan
        return result

    def compute_output(self, batch: RowBatch, output: Output) -> OutputBatch:
        """Run what `output` requests, and let it build its columns."""
        return OutputBatch.from_result(output, self.run(batch, None, output.request))

    def generate_rows(self, rng: np.random.Generator, row_count: int) -> list[dict[str, Any]]:
        """Synthetic raw rows that fit the model's columns."""
        columns: dict[str, list[Any]] = {
            column.name: [None] * row_count for column in self.spec.columns
        }
        for preprocessor in self.preprocessors.values():
            columns |= preprocessor.generate_cells(rng, row_count)
        return [
            {name: cells[row_index] for name, cells in columns.items()}
            for row_index in range(row_count)
        ]


class _BatchRun:
    """The state of one batch in the stages. A branch runs once, when it is first needed."""

    def __init__(
        self,
        pipeline: Pipeline,
        session: Session,
        batch: RowBatch,
        inputs: PreparedInputs,
        request: OutputRequest,
    ) -> None:
        self.pipeline, self.session = pipeline, session
        self.batch, self.inputs, self.request = batch, inputs, request
        self.result = InferenceResult(
            np.empty((batch.row_count, 0), np.float32), dict(batch.errors)
        )
        # By branch: its vectors, and each row's index into them, from 1, with 0 for no input.
        self.branch_outputs: dict[str, tuple[Any, Array]] = {}
        self.warnings: list[tuple[RowWarning, Array]] = [*batch.warnings.items()]
        self.pending_cache_entries: list[tuple[CacheLookup, Any, Array]] = []

    def compute_result(self) -> InferenceResult:
        """Outputs are fetched as late as possible, since only a fetch waits for the device."""
        embeddings = self.request.embeddings
        pending = [self._enqueue_embedding(embedding) for embedding in embeddings]
        if self.request.needs_head_outputs:
            self.result.outputs = self._run_cascade()
        for embedding, (output, is_present) in zip(embeddings, pending, strict=True):
            vectors = self._fetch_embedding(embedding, output, is_present)
            self.result.embeddings[embedding.name] = vectors
        if self.request.media_cache:
            for cache_lookup, vectors, index in self.pending_cache_entries:
                self.request.media_cache.store_vectors(
                    cache_lookup, self.session.fetch(vectors), index
                )
        if self.warnings:  # A row with an error has no prediction to doubt.
            failed_rows = list(self.result.errors)
            self.result.warnings = merge_warnings(
                (warning, np.setdiff1d(rows, failed_rows) if failed_rows else rows)
                for warning, rows in self.warnings
            )
        return self.result

    def _enqueue_embedding(self, embedding: Embedding) -> tuple[Any, Array]:
        """Returns the output of its stage, if it has one, and a mask of the rows that have it."""
        inputs = self._gather_head_inputs(embedding.branches, np.arange(self.batch.row_count))
        indices = [inputs[f"{name}_index"] for name in embedding.branches]
        is_present = (np.all if embedding.needs_all else np.any)(indices, axis=0)
        if embedding.stage and is_present.any():
            return self._run_head(embedding.stage, inputs)["embedding"], is_present
        return None, is_present

    def _fetch_embedding(self, embedding: Embedding, output: Any, is_present: Array) -> Array:
        if not is_present.any():
            return np.full((self.batch.row_count, embedding.width), np.nan, np.float32)
        if embedding.stage:
            vectors = self.session.fetch(output)
        else:
            branch_vectors, index = self.branch_outputs[embedding.branches[0]]
            vectors = self.session.fetch(branch_vectors)[index - 1]
        self._record_non_finite_rows(is_present & ~np.isfinite(vectors).all(axis=1))
        return np.where(is_present[:, None], vectors, np.float32("nan"))

    def _run_cascade(self) -> Array:
        spec, result, row_indices = self.pipeline.spec, self.result, np.arange(self.batch.row_count)
        label = spec.require_label()
        outputs = np.empty((self.batch.row_count, label.output_width), np.float32)
        for recipe in self.pipeline.deferred_recipes:
            result.errors = recipe.find_header_errors(self.batch) | result.errors
        for pass_ in spec.passes:
            inputs = self._gather_head_inputs(pass_.branches, row_indices)
            output = self._run_head(pass_.head, inputs)[label.output_name]
            outputs[row_indices] = self.session.fetch(output)
            if self.request.runs_every_pass:
                continue
            if not pass_.threshold:
                break
            has_input = np.any([inputs[f"{name}_index"] for name in pass_.branches], axis=0)
            is_uncertain = label.compute_confidence(outputs[row_indices]) < pass_.threshold
            row_indices = row_indices[~has_input | is_uncertain]
            if not len(row_indices):
                break
        if not math.isfinite(outputs.sum()):
            self._record_non_finite_rows(~np.isfinite(outputs).all(axis=1))
        indices = [index for _, index in self.branch_outputs.values()]
        if not any(np.count_nonzero(index) == len(index) for index in indices):
            self.warnings.append((_NO_INPUT_WARNING, np.flatnonzero(~np.any(indices, axis=0))))
        return outputs

    def _record_non_finite_rows(self, row_mask: Any) -> None:
        for row_index in np.flatnonzero(row_mask).tolist():
            self.result.errors.setdefault(row_index, NON_FINITE_OUTPUT_ERROR)

    def _run_head(self, stage: str, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        with self.request.observer.observe_head(self.session):
            return self.session.run(stage, inputs)

    def _gather_head_inputs(self, branches: Sequence[str], row_indices: Array) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for name in branches:
            if name not in self.branch_outputs:
                self.branch_outputs[name] = self._encode_branch(name, row_indices)
            vectors, index = self.branch_outputs[name]
            inputs[f"{name}_vectors"] = vectors
            inputs[f"{name}_index"] = (
                index if len(row_indices) == len(index) else index[row_indices]
            )
        return inputs

    def _encode_branch(self, name: str, row_indices: Array) -> tuple[Any, Array]:
        branch, request = self.pipeline.branches[name], self.request
        prepared, cache_lookup = self.inputs.get(name) or self.pipeline.prepare_branch(
            name, select_rows(self.batch, row_indices.tolist()), request
        )
        for warning, positions in prepared.warnings.items():
            self.warnings.append((warning, row_indices[positions]))
        for position, error in prepared.errors.items():
            self.result.errors.setdefault(int(row_indices[position]), error)
        cached_vectors = [*cache_lookup.vectors.values()] if cache_lookup else []
        if prepared.buckets:
            is_fetched = bool(cache_lookup) or any(
                not embedding.stage and name in embedding.branches
                for embedding in request.embeddings
            )
            with request.observer.observe_encoding(branch, self.session):
                vectors = self.session.encode(
                    branch.stages, prepared.buckets, cached_vectors, is_fetched
                )
        else:  # One row that no index refers to, since an engine takes no empty tensor.
            vectors = np.array(cached_vectors or np.zeros((1, branch.width)), np.float32)
        index = prepared.index
        if cache_lookup:
            cached_index = index.copy()
            for positions in prepared.warnings.values():  # A cache hit would lose its warning.
                cached_index[positions] = 0
            self.pending_cache_entries.append((cache_lookup, vectors, cached_index))
            index = cache_lookup.merge_index(index)
        if len(row_indices) == self.batch.row_count:
            return vectors, index
        batch_index = np.zeros(self.batch.row_count, np.int32)
        batch_index[row_indices] = index
        return vectors, batch_index
