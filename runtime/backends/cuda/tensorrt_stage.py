"""A stage that runs as a TensorRT engine, which is built on first use and cached on disk."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmedge.kernels.driver import Gpu
from mmedge.runtime.backends.cache import get_cache_path, read_cache_entry, write_cache_entry
from mmedge.runtime.backends.cuda.arena import DeviceArrays
from mmedge.runtime.backends.cuda.branch_stream import BoundStage, BranchStream, get_axis_sizes
from mmedge.runtime.backends.cuda.tensorrt_builder import BuildTarget, build_engine
from mmedge.runtime.backends.cuda.tensorrt_library import check_result, get_logger, import_tensorrt
from mmedge.runtime.backends.cuda.tensorrt_profiles import Profile
from mmedge.runtime.backends.graph_files import verify_graph_files
from mmedge.runtime.bundle.manifest import StageEntry
from mmedge.runtime.errors import MmedgeError

log = logging.getLogger(__name__)


class TensorRTStage:
    def __init__(
        self,
        gpu: Gpu,
        graph_path: Path,
        entry: StageEntry,
        profiles: Sequence[Profile],
        graph_key: object,
    ) -> None:
        """`graph_key` identifies the graph and its weights in the engine cache."""
        trt = import_tensorrt(gpu.architecture)
        self._trt, self._entry, self._profiles = trt, entry, profiles
        self._runtime = trt.Runtime(get_logger(trt))
        target = BuildTarget(gpu.name, gpu.architecture, gpu.total_memory)
        path = get_cache_path(".engine", graph_key, profiles, target.get_cache_key(trt))
        plan = read_cache_entry(path)
        self._engine: Any = plan and self._runtime.deserialize_cuda_engine(plan)
        if not self._engine:
            log.info(f"Building {graph_path.name}: no engine is cached for this GPU and TensorRT.")
            with verify_graph_files(graph_path):
                plan = build_engine(trt, graph_path, entry, profiles, target)
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            check_result(trt, self._engine, "load an engine")
            write_cache_entry(path, plan)
        self._context_configs = self._create_context_configs()

    def bind(self, inputs: DeviceArrays, branch_stream: BranchStream) -> BoundStage:
        """A CUDA graph captures the execution context's state, so each shape gets a context."""
        trt, stream = self._trt, branch_stream.stream
        outputs = branch_stream.allocate_outputs(self._entry, inputs)
        context = self._engine.create_execution_context(self._context_configs[-1])
        check_result(trt, context, "create a context")
        is_selected = context.set_optimization_profile_async(self._find_profile(inputs), stream)
        check_result(trt, is_selected, "select a profile")
        for name, array in inputs.items():
            is_set = context.set_input_shape(name, array.shape)
            check_result(trt, is_set, f"set the input shape of {name}")
        for name, array in {**inputs, **outputs}.items():
            # The size of a data-dependent axis is -1.
            sizes = zip(context.get_tensor_shape(name), array.shape, strict=False)
            is_expected_shape = all(inferred in (-1, expected) for inferred, expected in sizes)
            check_result(trt, is_expected_shape, f"infer the expected shape of {name}")
            check_result(trt, context.set_tensor_address(name, array.pointer), f"bind {name}")
        scratch = branch_stream.arena.allocate((context.update_device_memory_size_for_shapes(),))
        context.set_device_memory(scratch.pointer, scratch.nbytes)
        context_references = [*self._context_configs, context]
        return BoundStage(outputs, partial(self._enqueue, context_references, stream))

    def _find_profile(self, inputs: DeviceArrays) -> int:
        sizes = get_axis_sizes(self._entry, inputs)
        for index, profile in enumerate(self._profiles):
            if profile.contains(sizes):
                return index
        raise MmedgeError(f"No TensorRT profile contains the input sizes {sizes}.")

    def _enqueue(self, context_references: list[Any], stream: int) -> None:
        context = context_references[-1]
        check_result(self._trt, context.execute_async_v3(stream), "run an engine")

    def _create_context_configs(self) -> list[Any]:
        """The last item configures an execution context.

        Each item must outlive the next, and a list releases its items in reverse order.
        """
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._trt.__name__ != "tensorrt_rtx":
            return [strategy]
        # TensorRT-RTX compiles kernels for each context, unless they share a cache. By default it
        # starts with generic fallback kernels, which a CUDA graph would replay permanently.
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        runtime_cache = config.create_runtime_cache()
        check_result(self._trt, config.set_runtime_cache(runtime_cache), "set the runtime cache")
        eager_strategy = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager_strategy
        return [runtime_cache, config]
