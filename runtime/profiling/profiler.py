"""A profile of each model, on the same rows."""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from mmedge.runtime.batch_inference.stream import DEFAULT_BATCH_SIZE
from mmedge.runtime.batch_inference.warm_up import warm_up
from mmedge.runtime.bundle.directory import MANIFEST_FILE, is_bundle
from mmedge.runtime.bundle.manifest import Manifest
from mmedge.runtime.bundle.record import read_record
from mmedge.runtime.model import ModelLoader
from mmedge.runtime.profiling.ablation import score_with_ablations
from mmedge.runtime.profiling.latency import ProfilingSample, measure_latency, sample_rows
from mmedge.runtime.profiling.records import ModelProfile
from mmedge.runtime.tables.table_reader import ReadOptions

BATCH_SIZES = (1, 8, 32, DEFAULT_BATCH_SIZE)


def profile_models(
    model_directories: Sequence[Path],
    load: ModelLoader,
    data: Path | None,
    options: ReadOptions,
    batch_sizes: Sequence[int],
    seconds: float,
    score_rows: int,
) -> list[ModelProfile]:
    """Each batch size runs for about `seconds` per model. `load` must be picklable."""
    models = [load(model_directory) for model_directory in model_directories]
    sample = sample_rows(models, data, options, max(batch_sizes))
    batch_sizes = sorted({min(size, len(sample.rows)) for size in batch_sizes})
    for model in models:
        warm_up(model)
    measurements = [measure_latency(models, sample, size, seconds) for size in batch_sizes]
    largest_sample, profiles = ProfilingSample(sample.rows[: batch_sizes[-1]], sample.options), []
    scores = (
        score_with_ablations(models, data, options, score_rows) if data else [None] * len(models)
    )
    for model, score, *batches in zip(models, scores, *measurements, strict=True):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            load_seconds, peak_memory = executor.submit(
                _measure_footprint, load, model.directory, largest_sample
            ).result()
        manifest_path = model.directory / MANIFEST_FILE
        profile = ModelProfile(
            model=str(model.directory),
            backend=model.backend,
            device=model.device,
            rows=str(data or "generated"),
            load_s=load_seconds,
            peak_memory_mb=peak_memory,
            bottleneck=batches[-1].describe_bottleneck(),
            batches=batches,
            metric=model.spec.label.metric if model.spec.label else None,
            score=score,
            budget=read_record(Manifest, manifest_path).budget
            if is_bundle(model.directory)
            else None,
        )
        profiles.append(profile)
    return profiles


def _measure_footprint(
    load: ModelLoader, model_directory: Path, sample: ProfilingSample
) -> tuple[float, float | None]:
    """The load time in seconds, and the peak memory in MB after one batch."""
    start_time = time.perf_counter()
    model = load(model_directory)
    seconds = time.perf_counter() - start_time
    sample.run(model, sample.rows)
    status_path = Path("/proc/self/status")  # A new process's ru_maxrss starts from its parent's.
    peak_memory = (
        re.search(r"VmHWM:\s*(\d+)", status_path.read_text()) if status_path.exists() else None
    )
    return seconds, int(peak_memory[1]) / 1024 if peak_memory else None
