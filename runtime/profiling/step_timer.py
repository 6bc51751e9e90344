"""The time of each step of one call, measured by an observer of the model's own pipeline."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmedge.runtime.backends.protocols import Session
from mmedge.runtime.batch_inference.stream import InferenceStream
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.outputs import Output, OutputBatch
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.request import Observer
from mmedge.runtime.tables.columns import MEDIA_KINDS
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.row_parsing import RowParser
from mmedge.runtime.tables.table_reader import ReadOptions

MODALITY_STEPS = ("read", "decode", "copy", "encoder", "compressor")
SHARED_STEPS = ("table", "routing", "head", "output")

type StepKey = tuple[str | None, str]  # A modality and one of its steps, or None and a shared step.

# A decoder reads only part of a larger file, so that file's reading counts as decoding.
_MAX_PRELOADED_BYTES = 1 << 23


class StepClock:
    """Accumulates each step's exclusive time: nested steps are subtracted."""

    def __init__(self) -> None:
        self.seconds = defaultdict[StepKey, float](float)
        self._stack: list[StepKey] = []

    @contextmanager
    def measure(self, modality: str | None, name: str) -> Iterator[None]:
        self._stack.append((modality, name))
        start_time = time.perf_counter()
        yield
        elapsed = time.perf_counter() - start_time
        self.seconds[self._stack.pop()] += elapsed
        if self._stack:
            self.seconds[self._stack[-1]] -= elapsed


class StepTimer:
    def __init__(self, pipeline: Pipeline, output: Output, options: ReadOptions) -> None:
        self.clock = StepClock()
        self._pipeline, self._output, self._options = pipeline, output, options
        media_columns = {column.name for column in output.columns if column.kind in MEDIA_KINDS}
        self._request = replace(output.request, observer=_TimingObserver(self.clock, media_columns))
        # A column that several modalities read is parsed once, and counted for the first.
        modalities = {
            column: branch.modality
            for branch in reversed(pipeline.spec.branches)
            for column in branch.recipe.input_columns
        }
        self._columns_by_modality = defaultdict[str | None, list[str]](list)
        for column in output.columns:
            self._columns_by_modality[modalities.get(column.name)].append(column.name)

    def run(self, rows: Sequence[Mapping[str, Any]]) -> None:
        measure, output = self.clock.measure, self._output
        with measure(None, "table"):
            stream = InferenceStream(self._pipeline, output, rows, self._options, (), len(rows))
            raw_batch = stream.cursor.peek(len(rows))
            parser = RowParser(output.columns, stream.parse_options)
        batch = RowBatch(raw_batch.row_count, {})
        for modality, names in self._columns_by_modality.items():
            with measure(modality, "read" if modality else "table"):
                batch.columns |= parser.parse(raw_batch, names).columns
        with measure(None, "routing"):
            result = self._pipeline.run(batch, None, self._request)
        with measure(None, "output"):
            pa.Table.from_batches(
                [stream.build_record_batch(raw_batch, OutputBatch.from_result(output, result))],
                stream.schema,
            )


class _TimingObserver(Observer):
    """It serves one call at a time, and waits for the device at the end of each step."""

    def __init__(self, clock: StepClock, media_columns: set[str]) -> None:
        self._clock, self._media_columns = clock, media_columns
        self._stage_seconds: list[tuple[str, float]] = []
        self.stage_context = self._time_stage

    @contextmanager
    def observe_preprocessing(self, branch: Branch, batch: RowBatch) -> Iterator[RowBatch]:
        """Files are loaded first, to tell reading from decoding."""
        for name in self._media_columns.intersection(branch.recipe.input_columns):
            with self._clock.measure(branch.modality, "read"):
                cells = batch.columns[name]
                contents = {cell: _preload_file(cell) for cell in set(cells)}
                batch = replace(batch, columns={name: [contents[cell] for cell in cells]})
        with self._clock.measure(branch.modality, "decode"):
            yield batch

    @contextmanager
    def observe_encoding(self, branch: Branch, session: Session) -> Iterator[None]:
        """Time outside the stages is copying. Buckets that ran in parallel share the wall time."""
        modality, seconds = branch.modality, self._clock.seconds
        previous_copy_seconds, self._stage_seconds = seconds[modality, "copy"], []
        with self._clock.measure(modality, "copy"):
            yield
            session.synchronize()
        wall_seconds = seconds[modality, "copy"] - previous_copy_seconds
        scale = min(1, wall_seconds / sum(elapsed for _, elapsed in self._stage_seconds))
        for stage, elapsed in self._stage_seconds:
            step = "encoder" if stage == branch.stages[0] else "compressor"
            seconds[modality, step] += scale * elapsed
            seconds[modality, "copy"] -= scale * elapsed

    @contextmanager
    def observe_head(self, session: Session) -> Iterator[None]:
        with self._clock.measure(None, "head"):
            yield
            session.synchronize()

    @contextmanager
    def _time_stage(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self._stage_seconds.append((stage, time.perf_counter() - start_time))


def _preload_file(cell: object) -> object:
    with suppress(OSError):  # Decoding reports it.
        if isinstance(cell, Path) and cell.stat().st_size <= _MAX_PRELOADED_BYTES:
            return cell.read_bytes()
    return cell
