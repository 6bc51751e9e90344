"""Training a checkpoint from a table."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
import torch

from mmedge.runtime.bundle.data_splits import DataSplits
from mmedge.runtime.bundle.directory import CHECKPOINT_FILE
from mmedge.runtime.bundle.spec import AnyTask, ModelSpec, Pass
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.media.spool import MediaSpool
from mmedge.runtime.system.atomic_files import atomic_write, check_writable
from mmedge.runtime.system.console import enable_console_logging
from mmedge.runtime.system.cpu_limits import limit_thread_pools
from mmedge.runtime.tables.table_reader import TableReader, TableSource
from mmedge.train.checkpoint import (
    GROUPS_FILE,
    CheckpointMetadata,
    read_checkpoint_metadata,
    save_checkpoint,
)
from mmedge.train.common_options import expand_signature
from mmedge.train.data.dataset import Dataset, read_dataset
from mmedge.train.methods.registry import AnySettings
from mmedge.train.options import TrainOptions
from mmedge.train.stage import HEAD
from mmedge.train.torch_backend.devices import resolve_device
from mmedge.train.trainer.run import TrainingRun, find_resume_directories, resolve_resume_directory
from mmedge.train.verification.exportability import check_exportability
from mmedge.train.verification.stage_inputs import StageInputGenerator

log = logging.getLogger(__name__)


class _TrainFunction[**P](Protocol):
    def __call__(
        self, data: TableSource, output: str | os.PathLike[str], *args: P.args, **kwargs: P.kwargs
    ) -> Path: ...


def _declare_keywords[**P](
    options_class: Callable[P, TrainOptions],
) -> Callable[[Callable[..., Path]], _TrainFunction[P]]:
    """Show the fields of `options_class` as keywords, to type checkers and to `help()`."""
    return partial(expand_signature, options_class)


@_declare_keywords(TrainOptions)
def train_model(data: TableSource, output: str | os.PathLike[str], **kwargs: Any) -> Path:
    """Train on a table and write a checkpoint. The keywords are the options of `mmedge train`.

    `encoders`, by column, and `fusions`, by pair of columns, are custom modules. Copies of them
    are trained.
    """
    enable_console_logging()
    limit_thread_pools()
    options = TrainOptions(**kwargs)
    settings = options.resolve_settings()
    roles = options.resolve_column_roles(settings.supported_kinds)
    output, device = Path(output), resolve_device(options.device)
    is_finished = (
        options.resume
        and (output / CHECKPOINT_FILE).exists()
        and not find_resume_directories(output)
    )
    check_writable(output, overwrite=options.overwrite or is_finished, marker=CHECKPOINT_FILE)
    table = TableReader(data, options.read_options, roles.list_column_names())
    table_path = Path(data).resolve() if isinstance(data, str | os.PathLike) else None
    options = replace(options, media_root=table.media_root.resolve())
    # In the output's directory, because the system's temporary directory may be in memory.
    with tempfile.TemporaryFile(dir=output.parent) as spool_file:
        dataset = read_dataset(table, roles, options.seed, MediaSpool(spool_file))
        if is_finished:
            _check_finished_run(output, settings, dataset)
            return output
        try:
            _train_checkpoint(dataset, table_path, options, settings, device, output)
        except torch.OutOfMemoryError as error:
            raise MmedgeError(f"{device} ran out of memory. Lower --batch-size.") from error
    return output


def _check_finished_run(output: Path, settings: AnySettings, dataset: Dataset) -> None:
    metadata = read_checkpoint_metadata(output)
    has_same_rows = DataSplits.load(output).digest == dataset.splits.digest
    has_same_config = (metadata.settings, metadata.spec.columns) == (settings, dataset.columns)
    metrics = {task and task.metric for task in (metadata.spec.label, dataset.label)}
    if not (has_same_rows and has_same_config and len(metrics) == 1):
        raise MmedgeError(
            f"{output} finished with other rows or settings, so there is nothing to resume. "
            "Choose another name, or pass --overwrite instead of --resume."
        )
    log.info(f"{output} has already finished training.")


def _train_checkpoint(
    dataset: Dataset,
    table_path: Path | None,
    options: TrainOptions,
    settings: AnySettings,
    device: torch.device,
    output: Path,
) -> None:
    method, custom_modules = options.method, options.custom_modules
    with atomic_write(output, CHECKPOINT_FILE) as directory:
        directory.mkdir()
        branches, encoders = method.build_branches(dataset, settings, directory, custom_modules)
        pins = {name: encoder.pin for name, encoder in encoders.items()}
        run_config = repr((settings, dataset.label, branches, pins, custom_modules))
        resume_directory = resolve_resume_directory(output, options.resume, run_config, dataset)
        torch.manual_seed(settings.seed)
        modules = encoders | custom_modules.copy_by_branch(branches, settings)
        network = method.build_network(branches, dataset.label, settings, modules)
        check_exportability(StageInputGenerator(network, dataset.columns, directory))
        run = TrainingRun(dataset, directory, resume_directory, device)
        label, history = method.train_network(network, settings, run)
        if label:
            log.info(f"For {label.metric}, the prediction is {label.describe_decision_rule()}.")
        passes = [Pass(branches=[branch.name for branch in branches], head=HEAD)] if label else []
        spec = ModelSpec(
            method=options.model,
            columns=dataset.columns,
            label=cast("AnyTask | None", label),
            branches=branches,
            passes=passes,
            embeddings=list(network.embeddings),
            shared_space=network.shared_space,
        )
        dataset.splits.save(directory)
        np.save(directory / GROUPS_FILE, dataset.groups)
        metadata = CheckpointMetadata(
            spec=spec,
            settings=settings,
            encoders=pins,
            table=table_path,
            reading=options.read_options,
            history=history,
        )
        save_checkpoint(directory, metadata, network)
    shutil.rmtree(resume_directory)
    log.info(f"Wrote {output}.")
