"""Building a bundle from a checkpoint. It is written atomically, once verification passes."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmedge.export.budget.budgeted_bundle import write_within_budget
from mmedge.export.budget.split_sampling import read_split_samples
from mmedge.export.bundle.examples import select_stable_calls
from mmedge.export.bundle.redaction import redact_checkpoint
from mmedge.export.bundle.stage_writer import BundleSpec, ExportableStage
from mmedge.export.bundle.verification import ReferenceOutputs, VerificationError, verify_pipeline
from mmedge.export.bundle.writing import write_verified_stages
from mmedge.export.options import ExportBackends, ExportOptions
from mmedge.runtime.bundle.data_splits import SPLITS_FILE, DataSplits
from mmedge.runtime.bundle.directory import MANIFEST_FILE
from mmedge.runtime.bundle.engine_build import build_engines
from mmedge.runtime.bundle.manifest import Manifest
from mmedge.runtime.bundle.record import write_record
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.evaluation.row_selection import RowSelection, get_label_column
from mmedge.runtime.system.atomic_files import atomic_write, compute_checksums
from mmedge.runtime.tables.table_reader import ReadOptions, TableSource
from mmedge.train.checkpoint import (
    GROUPS_FILE,
    WEIGHTS_FILE,
    Checkpoint,
    CheckpointMetadata,
    open_checkpoint,
    read_checkpoint_metadata,
)
from mmedge.train.encoders.custom_modules import CustomModules
from mmedge.train.stage import CPU

log = logging.getLogger(__name__)


def build_bundle(
    checkpoint_directory: Path,
    output: Path,
    options: ExportOptions,
    backends: ExportBackends,
    start_time: float,
) -> None:
    """`options.time_limit` counts from `start_time`, a value of `time.monotonic`."""
    metadata = read_checkpoint_metadata(checkpoint_directory)
    spec = metadata.spec
    data, read_options = _resolve_table(metadata, options)
    label = get_label_column(spec) if options.has_budget else None
    data_splits = DataSplits.load(checkpoint_directory)
    selection = RowSelection(data_splits, spec, data, read_options, label)
    if not len(selection.splits):
        raise MmedgeError(
            "Export verifies on real rows, and the table has none. Pass other --data."
        )
    splits = read_split_samples(checkpoint_directory, spec, selection) if options.has_budget else {}
    custom_modules = CustomModules(options.encoders or {}, options.fusions or {})
    checkpoint = redact_checkpoint(open_checkpoint(checkpoint_directory, custom_modules))
    with atomic_write(output, MANIFEST_FILE) as directory:
        directory.mkdir()
        omitted_files = {WEIGHTS_FILE, GROUPS_FILE, SPLITS_FILE, *metadata.self_tests.values()}
        for file_name in metadata.checksums.keys() - omitted_files:
            (directory / file_name).write_bytes((checkpoint.directory / file_name).read_bytes())
        data_splits.redact().save(directory)
        report = manifest = reference = None
        if options.has_budget:
            report, manifest = write_within_budget(
                directory, checkpoint, splits, options, backends, start_time
            )
            if report.kept_exact:
                log.warning(f"Keeping the exact plan: {report.kept_exact}.")
        if manifest is None:
            reference = ReferenceOutputs(
                checkpoint.create_model(CPU),
                selection.sample_verification_batches(options.verify_rows),
            )
            manifest = _write_exact_plan(directory, checkpoint, reference, options, backends)
        checksums = compute_checksums(directory)
        cpu_backend = backends.cpu if options.backend == backends.cpu else None
        manifest = manifest.model_copy(
            update={"budget": report, "cpu_backend": cpu_backend, "checksums": checksums}
        )
        write_record(manifest, directory / MANIFEST_FILE)
        if backends.gpu:
            backend, gpu_index = backends.gpu
            row_batches, expected = (
                (reference.batches, reference.result) if reference else ((), None)
            )
            build_engines(directory, manifest, backend, f"cuda:{gpu_index}", row_batches, expected)
    size_bytes = sum(path.stat().st_size for path in output.iterdir())
    if task := manifest.spec.label:
        log.info(f"For {task.metric}, the prediction is {task.describe_decision_rule()}.")
    log.info(f"Wrote {output} ({size_bytes / 1e6:,.0f} MB).")


def _write_exact_plan(
    directory: Path,
    checkpoint: Checkpoint,
    reference: ReferenceOutputs,
    options: ExportOptions,
    backends: ExportBackends,
) -> Manifest:
    spec, examples = reference.model.spec, select_stable_calls(reference.model, checkpoint.stages)
    stages = {
        name: ExportableStage(name, stage, examples[name])
        for name, stage in checkpoint.stages.items()
    }
    gpu_precisions = dict.fromkeys(spec.list_encoder_stages(), options.gpu_precision)
    precisions = {target: gpu_precisions if target == "gpu" else {} for target in options.targets}
    cpu_backend = "onnxruntime" if options.has_budget else backends.cpu
    try:
        entries, verification = write_verified_stages(
            directory,
            BundleSpec(spec, stages, precisions, cpu_backend),
            reference,
            partial(verify_pipeline, directory, reference=reference),
            options.precision == "fp16",
        )
    except VerificationError as error:
        raise MmedgeError(
            f"Verification failed, so no bundle was written: {error.reason}."
        ) from None
    return Manifest(spec=spec, stages=entries, verification=verification, checksums={})


def _resolve_table(
    metadata: CheckpointMetadata, options: ExportOptions
) -> tuple[TableSource, ReadOptions]:
    """`options.data` if it is set, else the training table with its stored read options."""
    if options.data is not None:
        return options.data, options.read_options
    table_path = metadata.table
    if table_path is None or not table_path.exists():
        reason = f"{table_path} no longer exists" if table_path else "was not a file"
        raise MmedgeError(
            f"Export verifies on real rows, and the training table {reason}. Pass --data."
        )
    overrides = {
        name: value for name, value in vars(options.read_options).items() if value is not None
    }
    return table_path, replace(metadata.reading, **overrides)
