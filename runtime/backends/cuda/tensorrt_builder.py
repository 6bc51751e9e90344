"""Builds a TensorRT engine from a stage's ONNX graph, whose types set the precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmedge.runtime.backends.cache import get_cache_path, read_cache_entry, write_cache_entry
from mmedge.runtime.backends.cuda.tensorrt_library import check_result, get_logger, get_rtx_target
from mmedge.runtime.backends.cuda.tensorrt_profiles import Profile
from mmedge.runtime.bundle.manifest import StageEntry
from mmedge.runtime.errors import MmedgeError

# By default the builder may use all GPU memory, which a Jetson shares with the host.
_WORKSPACE_FRACTION = 0.25


@dataclass(frozen=True)
class BuildTarget:
    """The GPU that an engine is built for."""

    name: str
    architecture: str
    total_memory: int

    def get_cache_key(self, trt: Any) -> tuple[str, ...]:
        return self.name, self.architecture, trt.__name__, trt.__version__


def build_engine(
    trt: Any, graph_path: Path, entry: StageEntry, profiles: Sequence[Profile], target: BuildTarget
) -> bytes:
    builder = trt.Builder(get_logger(trt))
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    flags = 0 if strongly_typed is None else 1 << int(strongly_typed)
    network = check_result(trt, builder.create_network(flags), "create a network")
    parser = trt.OnnxParser(network, get_logger(trt))
    if not parser.parse_from_file(str(graph_path)):
        parser_errors = " ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise MmedgeError(
            f"TensorRT {trt.__version__} could not parse {graph_path}. {parser_errors}"
        )
    config = _create_config(trt, builder, target)
    for profile in profiles:
        index = config.add_optimization_profile(_convert_profile(builder, entry, profile))
        check_result(trt, index >= 0, "add an optimization profile")
    # Tactic timings are reusable for other engines and weights. TensorRT-RTX times no tactics.
    timing_path, timing_cache = get_cache_path(".timing", target.get_cache_key(trt)), None
    if trt.__name__ == "tensorrt":
        timing_cache = _attach_timing_cache(trt, config, read_cache_entry(timing_path) or b"")
    serialized_engine = builder.build_serialized_network(network, config)
    check_result(trt, serialized_engine, f"build {graph_path}")
    if timing_cache is not None:
        write_cache_entry(timing_path, bytes(config.get_timing_cache().serialize()))
    return bytes(serialized_engine)


def _create_config(trt: Any, builder: Any, target: BuildTarget) -> Any:
    config = builder.create_builder_config()
    workspace_bytes = int(_WORKSPACE_FRACTION * target.total_memory)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Logs and tools name each kernel.
    if hasattr(trt.BuilderFlag, "TF32"):  # It is on by default, and would round FP32 operands.
        config.clear_flag(trt.BuilderFlag.TF32)
    if trt.__name__ == "tensorrt_rtx":
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # For CUDA graphs.
        config.num_compute_capabilities = 1  # The default targets exclude the A100.
        is_set = config.set_compute_capability(get_rtx_target(trt, target.architecture), 0)
        check_result(trt, is_set, f"build for {target.architecture}")
    return config


def _convert_profile(builder: Any, entry: StageEntry, profile: Profile) -> Any:
    trt_profile, minimum = builder.create_optimization_profile(), dict.fromkeys(profile.maximum, 1)
    for port in entry.inputs:
        shapes = (
            [sizes[axis] if isinstance(axis, str) else axis for axis in port.shape]
            for sizes in (minimum, profile.optimum, profile.maximum)
        )
        trt_profile.set_shape(port.name, *shapes)
    return trt_profile


def _attach_timing_cache(trt: Any, config: Any, serialized: bytes) -> Any:
    """The caller must keep the result alive during the build. A mismatched cache is replaced."""
    timing_cache = config.create_timing_cache(serialized)
    is_attached = timing_cache is not None and config.set_timing_cache(timing_cache, False)
    if serialized and not is_attached:
        return _attach_timing_cache(trt, config, b"")
    check_result(trt, is_attached, "attach a timing cache")
    return timing_cache
