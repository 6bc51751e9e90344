"""A loaded model: raw rows in, a table of outputs out."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from mmedge.runtime.batch_inference.stream import DEFAULT_BATCH_SIZE, InferenceStream
from mmedge.runtime.bundle.data_splits import SPLITS_FILE, DataSplits
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.evaluation.evaluate import evaluate_model
from mmedge.runtime.outputs import EmbeddingOutput, Output, PredictionOutput
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.retrieval.search import GallerySearch
from mmedge.runtime.tables.table_reader import ReadKeywords, ReadOptions, TableSource
from mmedge.runtime.tasks.zero_shot import ClassDescriptions, ZeroShotClassifier, read_class_texts

type Names = str | Sequence[str]


class Model:
    """What `mmedge.load` returns. It is safe to call from many threads, and after `fork`.

    It never reads its directory again, and it pickles as its path and load options.
    Rows are a list of dicts, a frame, an Arrow table or a file.
    """

    def __init__(self, directory: Path, pipeline: Pipeline, checksum: str = "") -> None:
        """`checksum` is that of the record that the model was loaded from."""
        self.directory = Path(directory)
        self.checksum = checksum
        self._splits_content = (directory / SPLITS_FILE).read_bytes()
        self.pipeline = pipeline
        self.spec = pipeline.spec
        self.backend = pipeline.backend.name
        self.device = pipeline.backend.device
        self.reload: Callable[[], Model] | None = None  # Set by `load`, and picklable.

    def __reduce__(self) -> tuple[Callable[[], "Model"], tuple[()]]:
        if self.reload is None:
            raise MmedgeError("Only a model that `mmedge.load` returned can be pickled.")
        return self.reload, ()

    def decode_data_splits(self) -> DataSplits:
        """They are far larger once decoded, and only evaluation needs them."""
        return DataSplits.from_bytes(self._splits_content)

    def predict(
        self,
        rows: TableSource,
        *,
        classes: ClassDescriptions | None = None,
        decision_threshold: float | None = None,
        keep: Names = (),
        batch_size: int = DEFAULT_BATCH_SIZE,
        **read_options: Unpack[ReadKeywords],
    ) -> pa.Table:
        """One prediction per row. With ConFu, `classes` gives texts for zero-shot labels."""
        output = self.create_prediction_output(classes, decision_threshold)
        options = ReadOptions(**read_options)
        return InferenceStream(self.pipeline, output, rows, options, keep, batch_size).to_table()

    def evaluate(
        self,
        rows: TableSource,
        *,
        part: str | None = None,
        label: str | None = None,
        classes: ClassDescriptions | None = None,
        decision_threshold: float | None = None,
        html: str | Path | None = None,
        overwrite: bool = False,
        **read_options: Unpack[ReadKeywords],
    ) -> dict[str, Any]:
        """What `mmedge evaluate --json` prints. `part` is train, val, test or all."""
        options, html_path = ReadOptions(**read_options), None if html is None else Path(html)
        return evaluate_model(
            self, rows, options, part, label, classes, decision_threshold, html_path, overwrite
        )

    def embed(
        self,
        rows: TableSource,
        *,
        of: Names = (),
        keep: Names = (),
        batch_size: int = DEFAULT_BATCH_SIZE,
        **read_options: Unpack[ReadKeywords],
    ) -> pa.Table:
        """A column of vectors for each embedding that `of` names. The default is all."""
        output, options = self.create_embedding_output(of), ReadOptions(**read_options)
        return InferenceStream(self.pipeline, output, rows, options, keep, batch_size).to_table()

    def search(
        self,
        gallery: TableSource,
        queries: TableSource,
        *,
        from_: Names,
        to: str,
        top: int = 10,
        keep: Names = (),
        allow_unverified_gallery: bool = False,
        **read_options: Unpack[ReadKeywords],
    ) -> pa.Table:
        """For each query, the `top` gallery rows whose column `to` is most similar."""
        options = ReadOptions(**read_options)
        with GallerySearch(
            self.pipeline, gallery, queries, options, from_, to, top, keep, allow_unverified_gallery
        ) as search:
            return pa.Table.from_batches(list(search), search.schema)

    def create_prediction_output(
        self, classes: ClassDescriptions | None = None, decision_threshold: float | None = None
    ) -> PredictionOutput:
        if classes is not None:
            classifier = ZeroShotClassifier(self.pipeline, read_class_texts(classes))
            return classifier.create_output(decision_threshold)
        if decision_threshold is None:
            return self._prediction_output
        task = self.spec.require_label().override_threshold(decision_threshold)
        return PredictionOutput(task, self.spec.columns)

    def create_embedding_output(self, of: Names = ()) -> EmbeddingOutput:
        embeddings = self.spec.get_embeddings([of] if isinstance(of, str) else of)
        unique_embeddings = list({embedding.name: embedding for embedding in embeddings}.values())
        return EmbeddingOutput(self.spec, unique_embeddings, bool(of))

    def create_default_output(self) -> Output:
        return self._prediction_output if self.spec.label else self.create_embedding_output()

    @cached_property
    def _prediction_output(self) -> PredictionOutput:
        return PredictionOutput(self.spec.require_label(), self.spec.columns)


type ModelLoader = Callable[[Path], Model]
