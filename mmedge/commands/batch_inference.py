"""Running `predict` or `embed` over a file: locally or on Ray, from the start or resumed."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmedge.commands.options import ROW_ERROR_EXIT_STATUS
from mmedge.loading import load
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.batch_inference import ray_inference
from mmedge.runtime.batch_inference.resume_log import ResumeLog
from mmedge.runtime.batch_inference.stream import InferenceStream
from mmedge.runtime.bundle.directory import VerifiedPath, is_bundle
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.bundle.record import compute_record_checksum
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.model import Model
from mmedge.runtime.outputs import Output
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.system.atomic_files import check_writable, claim_output
from mmedge.runtime.tables.table_reader import ReadOptions
from mmedge.runtime.tables.table_writer import BatchWriter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchJob:
    model_directory: Path
    data_path: Path
    output_path: Path | None
    # A `methodcaller`: picklable, with its values in its repr.
    create_output: Callable[[Model], Output]
    open_writer: Callable[[InferenceStream], AbstractContextManager[BatchWriter]]
    extra_input_path: Path | None = None


def run_batch_job(
    job: BatchJob,
    keep: Sequence[str],
    batch_size: int,
    backend: str,
    device: str | None,
    precision: str | None,
    resume: bool,
    ray: str | None,
    ray_cores: int | None,
    overwrite: bool,
    **read_options: Any,
) -> None:
    resume_log, options = _claim_output_files(job, resume, overwrite), ReadOptions(**read_options)
    if ray_cores and not ray:
        raise MmedgeError("--ray-cores is for --ray. Add that, or leave it out.")
    if ray and not is_bundle(job.model_directory):
        raise MmedgeError(
            f"{job.model_directory} is a checkpoint, and --ray needs a bundle. Export it."
        )
    if ray and precision:
        raise MmedgeError("--precision is for a checkpoint, and --ray for a bundle. Leave one out.")
    if ray:
        manifest = read_manifest(job.model_directory)
        use_gpu = ray_inference.should_use_gpu(backend, device, manifest.list_targets())
        remote_backend = HostBackend("ray", ray, {})  # Only the actors load its stages.
        directory = VerifiedPath(job.model_directory, checksums=manifest.checksums)
        pipeline = Pipeline(manifest.spec, directory, remote_backend)
        model = Model(directory, pipeline, compute_record_checksum(manifest))
    else:
        model = load(job.model_directory, backend, device, precision=precision)
    stream = InferenceStream(
        model.pipeline, job.create_output(model), job.data_path, options, keep, batch_size
    )
    with job.open_writer(stream) as write, ExitStack() as stack:
        batches = stream.compute_batches()
        if ray:
            ray_job = ray_inference.RayJob(
                job.model_directory.resolve(),
                model.checksum,
                backend,
                job.create_output,
                job.data_path.absolute(),
                options,
            )
            connection = stack.enter_context(ray_inference.connect_to_ray(ray))
            batches = ray_inference.run_on_ray(connection, stream, ray_job, use_gpu, ray_cores)
        if resume_log:
            run_key = _build_run_key(job, model, stream, precision or "fp32")
            batches = stack.enter_context(
                resume_log.replay_and_record(stream, run_key, resume, batches)
            )
        for raw_batch, output_batch in batches:
            write(stream.build_record_batch(raw_batch, output_batch))
    if resume_log:
        resume_log.path.unlink()
    _log_summary(stream)


def _claim_output_files(job: BatchJob, resume: bool, overwrite: bool) -> ResumeLog | None:
    if job.output_path is None:
        if resume:
            raise MmedgeError("--resume needs the file that was being written. Add -o.")
        return None
    claim_output(job.output_path, True, job.model_directory, job.data_path, job.extra_input_path)
    resume_log = ResumeLog.for_output(job.output_path)
    if resume and not resume_log.path.exists():
        log.info(
            f"No interrupted run was writing {job.output_path}, so there is nothing to resume."
        )
    elif resume and job.output_path.exists():  # The interrupted run was allowed to overwrite it.
        overwrite |= job.output_path.stat().st_ctime_ns < resume_log.path.stat().st_mtime_ns
    check_writable(job.output_path, overwrite=overwrite)
    return resume_log


def _build_run_key(job: BatchJob, model: Model, stream: InferenceStream, precision: str) -> object:
    """Everything that the outputs depend on, except the rows."""
    return (
        model.checksum,
        job.create_output,
        stream.output.schema.names,
        stream.parse_options,
        precision,
    )


def _log_summary(stream: InferenceStream) -> None:
    if stream.first_error:
        log.warning(stream.first_error)
    for warning, row_count in stream.warning_counts.most_common():
        log.info(f"Warning on {row_count:,} of {stream.row_count:,} rows: {warning}.")
    log.info(
        f"Answered {stream.row_count - stream.failed_row_count:,} of {stream.row_count:,} rows."
    )
    if stream.failed_row_count:
        raise SystemExit(ROW_ERROR_EXIT_STATUS)
