"""The public export function. Building the engines of an existing bundle needs no PyTorch."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from mmedge.export.options import ExportOptions
from mmedge.runtime.bundle.data_splits import DataSplits
from mmedge.runtime.bundle.directory import MANIFEST_FILE, is_bundle
from mmedge.runtime.bundle.engine_build import build_engines
from mmedge.runtime.bundle.loading import read_manifest
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.evaluation.row_selection import RowSelection
from mmedge.runtime.system.atomic_files import check_writable
from mmedge.runtime.system.console import enable_console_logging
from mmedge.runtime.system.cpu_limits import limit_thread_pools
from mmedge.runtime.system.extras import require_extra
from mmedge.train.common_options import expand_signature

log = logging.getLogger(__name__)


class _ExportFunction[**P](Protocol):
    def __call__(
        self,
        model: str | os.PathLike[str],
        output: str | os.PathLike[str] | None = None,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Path: ...


def _declare_keywords[**P](
    options_class: Callable[P, ExportOptions],
) -> Callable[[Callable[..., Path]], _ExportFunction[P]]:
    """Show the fields of `options_class` as keywords, to type checkers and to `help()`."""
    return partial(expand_signature, options_class)


@_declare_keywords(ExportOptions)
def export_bundle(
    model: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, **kwargs: Any
) -> Path:
    """Write a checkpoint's verified bundle, or build a bundle's engines for this machine.

    The keywords are the options of `mmedge export`. `encoders` and `fusions` are as for `load`.
    """
    enable_console_logging()
    limit_thread_pools()
    model_directory, start_time = Path(model), time.monotonic()
    options = ExportOptions(**kwargs)
    if is_bundle(model_directory):
        options.check_engine_build(model_directory, has_output=bool(output))
        _build_bundle_engines(model_directory, options)
        return model_directory
    if output is None:
        raise MmedgeError(f"{model_directory} is a checkpoint. Name the bundle to write with -o.")
    check_writable(Path(output), overwrite=options.overwrite, marker=MANIFEST_FILE)
    backends = options.resolve_backends()
    # Imported after `resolve_backends`, which disables the backends' telemetry.
    with require_extra("train", "Exporting a checkpoint"):
        from mmedge.export.bundle.building import build_bundle
    build_bundle(model_directory, Path(output), options, backends, start_time)
    if backends.gpu is None and "gpu" in options.targets:
        log.info(f"No engine was built here. On the GPU machine, run: mmedge export {output}")
    return Path(output)


def _build_bundle_engines(directory: Path, options: ExportOptions) -> None:
    manifest = read_manifest(directory)
    row_batches = []
    if options.data is not None:
        splits = DataSplits.load(directory)
        selection = RowSelection(splits, manifest.spec, options.data, options.read_options, None)
        row_batches = selection.sample_verification_batches(options.verify_rows)
    build_engines(directory, manifest, options.backend, options.device, row_batches)
