"""What a caller requests from the pipeline, and the result that it gets."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.backends.protocols import Session, StageHook
from mmedge.runtime.bundle.spec import Branch, Embedding
from mmedge.runtime.preprocessing.media_cache import MediaCache
from mmedge.runtime.row_warnings import RowWarnings, concat_warnings
from mmedge.runtime.tables.row_batch import RowBatch

NON_FINITE_OUTPUT_ERROR = "the model's output is not finite"
_NO_CONTEXT = nullcontext()


class Observer:
    """The pipeline runs each step in the context that its observer returns. These are no-ops."""

    stage_context: StageHook | None = None  # If set, each run of a stage is completed inside it.

    def observe_preprocessing(
        self, branch: Branch, batch: RowBatch
    ) -> AbstractContextManager[RowBatch]:
        """The context gives the batch to preprocess."""
        return nullcontext(batch)

    def observe_encoding(self, branch: Branch, session: Session) -> AbstractContextManager[None]:
        """Around all of a branch's stages, with their copies."""
        return _NO_CONTEXT

    def observe_head(self, session: Session) -> AbstractContextManager[None]:
        """Around a head or an embedding stage."""
        return _NO_CONTEXT


@dataclass(frozen=True)
class OutputRequest:
    """The outputs of one call, and how to compute them. Only the stages that they need are run."""

    needs_head_outputs: bool = True
    embeddings: Sequence[Embedding] = ()
    media_cache: MediaCache | None = None
    runs_every_pass: bool = False  # No row leaves a cascade early.
    masked_modality: str | None = None  # It is treated as missing from every row.
    observer: Observer = field(default_factory=Observer)


PREDICTION_REQUEST = OutputRequest()


@dataclass
class InferenceResult:
    # [rows, output_width]: what the task's head computes. NaN for a row with an error.
    outputs: Array
    errors: dict[int, str]  # By row index.
    warnings: RowWarnings = field(default_factory=dict)
    embeddings: Arrays = field(default_factory=dict)  # [rows, width], NaN where a row has none.

    @property
    def unreadable_rows(self) -> list[int]:
        """The indices of the rows whose error is in their input, not in the model."""
        return [index for index, error in self.errors.items() if error != NON_FINITE_OUTPUT_ERROR]

    @staticmethod
    def concat(results: Sequence["InferenceResult"]) -> "InferenceResult":
        """Concatenate the results of one or more consecutive batches."""
        offsets = [*accumulate((len(result.outputs) for result in results), initial=0)]
        return InferenceResult(
            np.concatenate([result.outputs for result in results]),
            {
                offset + row_index: error
                for result, offset in zip(results, offsets, strict=False)
                for row_index, error in result.errors.items()
            },
            concat_warnings((result.warnings for result in results), offsets),
            {
                name: np.concatenate([result.embeddings[name] for result in results])
                for name in results[0].embeddings
            },
        )
