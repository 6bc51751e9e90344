"""A bundle under a budget: its plan is searched on validation rows and tested on a holdout."""

import logging
from collections.abc import Mapping
from pathlib import Path

from mmedge.export.budget.candidate_builder import TargetMachine
from mmedge.export.budget.deadline import Deadline
from mmedge.export.budget.holdout import HoldoutTest
from mmedge.export.budget.row_sample import RowSample
from mmedge.export.budget.search import SearchConstraints, search_plan
from mmedge.export.bundle.verification import (
    ReferenceOutputs,
    VerificationError,
    describe_execution,
)
from mmedge.export.bundle.writing import write_verified_stages
from mmedge.export.options import ExportBackends, ExportOptions
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.backends.protocols import Backend
from mmedge.runtime.bundle.budget_report import BudgetReport, HoldoutResult
from mmedge.runtime.bundle.loading import start_backend
from mmedge.runtime.bundle.manifest import Manifest, Precision, Target
from mmedge.runtime.pipeline import Pipeline
from mmedge.runtime.system.atomic_files import compute_checksums
from mmedge.train.checkpoint import Checkpoint
from mmedge.train.stage import CPU
from mmedge.train.torch_backend.backend import create_torch_model
from mmedge.train.torch_backend.devices import resolve_device

log = logging.getLogger(__name__)

_DEFAULT_TIME_LIMIT_SECONDS = 600  # Or the training time, if that is longer.


def write_within_budget(
    directory: Path,
    checkpoint: Checkpoint,
    splits: Mapping[int, RowSample],
    options: ExportOptions,
    backends: ExportBackends,
    start_time: float,
) -> tuple[BudgetReport, Manifest | None]:
    """If the manifest is None, `directory` is unchanged and `report.kept_exact` has the reason."""
    training_seconds = sum(epoch.seconds for epoch in checkpoint.metadata.history)
    time_limit = options.time_limit or max(_DEFAULT_TIME_LIMIT_SECONDS, training_seconds)
    deadline, constraints = Deadline(time_limit, start_time), _build_constraints(options, backends)
    result = search_plan(checkpoint, splits, constraints, deadline, directory.parent)
    report, bundle_spec = result.report, result.bundle_spec
    if bundle_spec is None or result.held_out is None:
        return report, None
    split_name, holdout_rows = result.held_out
    log.info(f"Selected {report.chosen}.")
    log.info(f"Running the checkpoint on {len(holdout_rows):,} {split_name} rows.")
    holdout = HoldoutTest(checkpoint.create_model(CPU), split_name, holdout_rows)

    def verify_target(manifest: Manifest, target: Target, host: HostBackend) -> list[HoldoutResult]:
        backend: Backend = host
        if (
            target == "gpu"
            and backends.gpu
            and (backends.gpu[0] == "onnxruntime" or not manifest.has_onnxruntime_graphs_selected)
        ):
            manifest = manifest.model_copy(update={"checksums": compute_checksums(directory)})
            backend = start_backend(directory, manifest, *backends.gpu)
        backend_name = describe_execution(manifest, target, backend)
        description = f"{target} graphs ({manifest.get_precision(target)}, {backend_name})"
        outcomes = holdout.evaluate_pipeline(
            Pipeline(manifest.spec, directory, backend), description
        )
        if not outcomes:
            raise VerificationError(
                manifest.spec.list_encoder_stages(), f"{description} have non-finite outputs"
            )
        for outcome in outcomes:
            if outcome.interval[0] > constraints.max_drop:
                raise VerificationError([], f"the plan clearly breaks the budget: {outcome}")
        return outcomes

    modules = {name: exportable.stage for name, exportable in bundle_spec.stages.items()}
    reference = ReferenceOutputs(
        create_torch_model(directory, bundle_spec.spec, modules), holdout.batches[:1]
    )
    existing_paths, is_fp16_required = set(directory.iterdir()), options.precision == "fp16"
    try:
        stages, outcomes = write_verified_stages(
            directory, bundle_spec, reference, verify_target, is_fp16_required
        )
    except VerificationError as error:
        for path in set(directory.iterdir()) - existing_paths:
            path.unlink()
        return report.model_copy(update={"chosen": None, "kept_exact": error.reason}), None
    if deadline.elapsed > time_limit:
        log.warning(f"The mandatory steps exceeded the time limit of {time_limit:g} s.")
    report = report.model_copy(update={"outcomes": outcomes, "seconds": deadline.elapsed})
    return report, Manifest(spec=bundle_spec.spec, stages=stages, verification=[], checksums={})


def _build_constraints(options: ExportOptions, backends: ExportBackends) -> SearchConstraints:
    """A bundle has one plan: for the GPU if one is present or is the only target, else the CPU."""
    assert options.max_drop is not None
    host = machine = TargetMachine("cpu", backends.cpu)
    if backends.gpu:
        machine = TargetMachine("gpu", *backends.gpu)
    elif "cpu" not in options.targets:
        machine = TargetMachine("gpu", "tensorrt")
    precisions = machine.list_precisions()
    if options.precision == "fp32" or (options.precision and machine.target == "gpu"):
        precisions = [options.precision]
    default_precisions: dict[Target, Precision] = {"cpu": "fp32", "gpu": options.gpu_precision}
    other_precisions = {
        target: default_precisions[target] for target in options.targets if target != machine.target
    }
    device = resolve_device(options.device)
    return SearchConstraints(options.max_drop, machine, precisions, other_precisions, host, device)
