"""Latency and throughput from raw rows to outputs, with the calls of several models interleaved."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from mmedge.runtime.batch_inference.stream import InferenceStream
from mmedge.runtime.batch_inference.warm_up import WARM_UP_ROW_COUNT
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import Model
from mmedge.runtime.profiling.records import BatchProfile
from mmedge.runtime.profiling.step_timer import MODALITY_STEPS, SHARED_STEPS, StepTimer
from mmedge.runtime.tables.row_batch import RowBatch, iter_row_batches
from mmedge.runtime.tables.row_parsing import (
    RowParser,
    infer_parse_options,
)
from mmedge.runtime.tables.table_reader import ReadOptions, open_table

log = logging.getLogger(__name__)

type RawRows = list[dict[str, Any]]

_MIN_SAMPLE_ROWS = 1024
_VALIDATION_BATCH_SIZE = 32


@dataclass(frozen=True)
class ProfilingSample:
    """Raw rows in memory, and how to read them."""

    rows: RawRows
    options: ReadOptions

    def run(self, model: Model, rows: RawRows) -> None:
        stream = InferenceStream(
            model.pipeline, model.create_default_output(), rows, self.options, (), len(rows)
        )
        stream.to_table()
        if stream.first_error:  # A failed row skips work, so its latency would be too low.
            raise MmedgeError(f"Cannot profile a row that fails. {stream.first_error}")


def sample_rows(
    models: Sequence[Model], data: Path | None, options: ReadOptions, batch_size: int
) -> ProfilingSample:
    """The table's first rows that every model can process, or generated rows without `data`."""
    row_count = max(_MIN_SAMPLE_ROWS, batch_size)
    if data is None:
        rows_by_model = [
            model.pipeline.generate_rows(np.random.default_rng(0), row_count)
            for model in models[::-1]
        ]
        rows = [
            {k: v for row in model_rows for k, v in row.items()}
            for model_rows in zip(*rows_by_model, strict=True)
        ]
        return ProfilingSample(rows, ReadOptions())
    columns = list({c.name: c for model in models for c in model.spec.columns}.values())
    table = open_table(data, options, columns)
    parse_options = infer_parse_options(table, columns)
    batch = table.open_cursor([c.name for c in columns]).peek(row_count)
    errors = _find_row_errors(models, RowParser(columns, parse_options).parse(batch))
    cells = enumerate(zip(*batch.columns.values(), strict=True))
    rows = [dict(zip(batch.columns, row, strict=True)) for i, row in cells if i not in errors]
    if errors:
        first_index = min(errors)
        log.warning(
            f"{len(errors):,} rows fail, and are left out. "
            f"Row {first_index + 1}: {errors[first_index]}"
        )
    if not rows:
        raise MmedgeError(f"{data} has no rows to profile on.")
    if len(rows) < batch_size:
        log.warning(
            f"The table has only {len(rows):,} rows, so batches stop at that size: "
            "repeated rows are encoded once, which would inflate the throughput."
        )
    return ProfilingSample(rows, parse_options.to_read_options())


def _find_row_errors(models: Sequence[Model], rows: RowBatch) -> dict[int, str]:
    """Only preprocessing runs, since the models may be slow."""
    errors = dict(rows.errors)
    for i, batch in enumerate(iter_row_batches(rows, _VALIDATION_BATCH_SIZE)):
        for pipeline in (model.pipeline for model in models):
            for preprocessor in pipeline.preprocessors.values():
                batch_errors = preprocessor.prepare_inputs(
                    batch, pipeline.backend.bucket_limit
                ).errors
                errors |= {
                    i * _VALIDATION_BATCH_SIZE + row: error for row, error in batch_errors.items()
                }
    return errors


def measure_latency(
    models: Sequence[Model], sample: ProfilingSample, batch_size: int, seconds: float
) -> list[BatchProfile]:
    """Each batch goes through every model twice: as a caller would run it, and step by step."""
    timers = [
        StepTimer(model.pipeline, model.create_default_output(), sample.options) for model in models
    ]
    latencies: list[list[float]] = [[] for _ in models]
    for model, timer in zip(models, timers, strict=True):
        if (
            model.pipeline.backend.bucket_limit.is_coarse
        ):  # Each shape's first run captures its graph.
            for offset in range(0, len(sample.rows) - batch_size + 1, batch_size):
                sample.run(model, sample.rows[offset : offset + batch_size])
                timer.run(sample.rows[offset : offset + batch_size])
            timer.clock.seconds.clear()
        else:  # Warm the CPU caches.
            sample.run(model, sample.rows[-min(batch_size, WARM_UP_ROW_COUNT) :])
    row_cycle, deadline = cycle(sample.rows), time.perf_counter() + seconds * len(models)
    while time.perf_counter() < deadline or len(latencies[0]) < 2:
        batch = list(islice(row_cycle, batch_size))
        for model, timer, model_latencies in zip(models, timers, latencies, strict=True):
            if len(model_latencies) % 2:  # Alternate the order: the second call finds warm caches.
                timer.run(batch)
            start = time.perf_counter()
            sample.run(model, batch)
            model_latencies.append(time.perf_counter() - start)
            if len(model_latencies) % 2:
                timer.run(batch)
    return list(
        map(partial(_summarize_measurements, batch_size=batch_size), models, timers, latencies)
    )


def _summarize_measurements(
    model: Model, timer: StepTimer, latencies: Sequence[float], batch_size: int
) -> BatchProfile:
    def get_mean_ms(modality: str | None, step: str) -> float:
        return 1000 * max(0.0, timer.clock.seconds[modality, step]) / len(latencies)

    modalities = {}
    for name in (branch.modality for branch in model.spec.branches):
        step_ms = {f"{step}_ms": get_mean_ms(name, step) for step in MODALITY_STEPS}
        modalities[name] = {"ms": sum(step_ms.values()), **step_ms}
    shared_ms = {f"{step}_ms": get_mean_ms(None, step) for step in SHARED_STEPS}
    return BatchProfile(
        batch_size=batch_size,
        calls=len(latencies),
        rows_per_s=batch_size * len(latencies) / sum(latencies),
        mean_ms=1000 * float(np.mean(latencies)),
        p50_ms=1000 * float(np.percentile(latencies, 50)),
        p99_ms=1000 * float(np.percentile(latencies, 99)),
        modalities=modalities,
        steps_ms=sum(step_ms["ms"] for step_ms in modalities.values()) + sum(shared_ms.values()),
        **shared_ms,
    )
