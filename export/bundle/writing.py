"""Writes a bundle's stages into a directory, and verifies each target's graphs."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from mmedge.export.bundle.stage_writer import BundleSpec, write_stage
from mmedge.export.bundle.verification import (
    ReferenceOutputs,
    VerificationError,
    open_host_backend,
    verify_stages,
)
from mmedge.runtime.backends.host import HostBackend
from mmedge.runtime.bundle.manifest import Manifest, StageEntry, Target

log = logging.getLogger(__name__)


def write_verified_stages[R](
    directory: Path,
    bundle_spec: BundleSpec,
    reference: ReferenceOutputs,
    verify_end_to_end: Callable[[Manifest, Target, HostBackend], Sequence[R]],
    is_fp16_required: bool,
) -> tuple[dict[str, StageEntry], list[R]]:
    """`verify_end_to_end` returns one target's results, or raises VerificationError.

    A stage that fails in FP16 falls back to FP32, unless `is_fp16_required`. One that fails only
    when fused for ONNX Runtime is written without that graph.
    """
    stages: dict[str, StageEntry] = {}
    results: list[R] = []

    def write_stages(names: Iterable[str]) -> None:
        for name in names:
            log.info(f"Exporting {name}.")
            for file in stages[name].list_files() if name in stages else ():
                (directory / file).unlink()
            stages[name] = write_stage(directory, bundle_spec, name)

    def verify_target(target: Target, gpu_backend: str = "tensorrt") -> VerificationError | None:
        manifest = Manifest(spec=bundle_spec.spec, stages=stages, verification=[], checksums={})
        manifest = manifest.select_graphs(gpu_backend)
        try:
            with open_host_backend(directory, manifest, target, bundle_spec.cpu_backend) as backend:
                verify_stages(directory, manifest, target, backend, reference)
                for result in verify_end_to_end(manifest, target, backend):
                    log.info(f"Verified: {result}.")
                    results.append(result)
        except VerificationError as failure:
            return failure
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            if not manifest.has_onnxruntime_graphs_selected:
                raise
            return VerificationError([], f"its fused graph does not run ({error})")
        return None

    write_stages(bundle_spec.stages)
    for target in bundle_spec.precisions:
        while failure := verify_target(target):
            precisions = bundle_spec.precisions[target]
            failed_stages = sorted(
                name for name in failure.stages if precisions.get(name) == "fp16"
            )
            if not failed_stages:
                raise failure
            if is_fp16_required:
                raise VerificationError(
                    failed_stages, f"{failure.reason}. Leave out --precision fp16"
                )
            log.warning(f"Keeping {', '.join(failed_stages)} in FP32. In FP16: {failure.reason}.")
            precisions = {**precisions, **dict.fromkeys(failed_stages, "fp32")}
            by_target = {**bundle_spec.precisions, target: precisions}
            bundle_spec = replace(bundle_spec, precisions=by_target)
            write_stages(failed_stages)
    while fused_stages := {name for name, stage in stages.items() if stage.onnxruntime_gpu_graph}:
        if not (failure := verify_target("gpu", "onnxruntime")):
            break
        failed_stages = sorted(fused_stages.intersection(failure.stages) or fused_stages)
        log.warning(
            f"ONNX Runtime CUDA will run {', '.join(failed_stages)} unfused: {failure.reason}."
        )
        unfused_stages = bundle_spec.unfused_stages.union(failed_stages)
        bundle_spec = replace(bundle_spec, unfused_stages=unfused_stages)
        write_stages(failed_stages)
    return stages, results
