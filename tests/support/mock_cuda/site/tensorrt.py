"""A mock of TensorRT that computes with ONNX Runtime, on the mock driver's streams.

It enforces what TensorRT documents: profile bounds, alignment, and the rules of graph capture.
"""

import pickle
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime
from mock_cuda import get_variable, is_capturing, make_kernel, run_session, view_memory

__version__ = "11.0"
builds = []  # The configuration of each build, with its graph's name.
_loggers = []

BuilderFlag = IntEnum("BuilderFlag", "TF32")
ExecutionContextAllocationStrategy = IntEnum("ExecutionContextAllocationStrategy", "USER_MANAGED")
MemoryPoolType = IntEnum("MemoryPoolType", "WORKSPACE")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
ProfilingVerbosity = IntEnum("ProfilingVerbosity", "DETAILED")


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


def _require(condition, message):
    if not condition:
        _loggers[0].log(ILogger.Severity.ERROR, message)
    return bool(condition)


def _is_within(minimum, shape, maximum):
    return all(low <= size <= high for low, size, high in zip(minimum, shape, maximum, strict=True))


class IOptimizationProfile(dict):
    def set_shape(self, name, minimum, optimum, maximum):
        if not _is_within(minimum, optimum, maximum):
            raise ValueError(f"Shape provided for {name} is inconsistent with other shapes.")
        self[name] = minimum, maximum


class ITimingCache:
    """Holds the names of the graphs that were built with it."""

    def __init__(self, serialized):
        self.names = bytes(serialized).split()

    def serialize(self):
        return memoryview(b" ".join(self.names))


class IBuilderConfig:
    def __init__(self):
        self.profiles, self.pool_limits, self.flags = [], {}, {BuilderFlag.TF32}
        self.timing_cache, self.create_timing_cache = None, ITimingCache

    def add_optimization_profile(self, profile):
        self.profiles.append(dict(profile))
        return len(self.profiles) - 1

    def set_memory_pool_limit(self, pool, pool_size):
        self.pool_limits[pool] = pool_size

    def clear_flag(self, flag):
        self.flags.discard(flag)

    def set_timing_cache(self, cache, ignore_mismatch):
        if is_compatible := ignore_mismatch or b"other-device" not in cache.names:
            self.timing_cache = cache
        return is_compatible

    def get_timing_cache(self):
        return self.timing_cache


class OnnxParser:
    def __init__(self, network, logger):
        self.network = network

    def parse_from_file(self, path):
        self.network.name, self.network.model = Path(path).name, onnx.load(path)
        return all(not node.domain for node in self.network.model.graph.node)


class Builder:
    create_builder_config, create_optimization_profile = IBuilderConfig, IOptimizationProfile

    def __init__(self, logger):
        _loggers.append(logger)

    def create_network(self, flags):
        return SimpleNamespace() if flags else None

    def build_serialized_network(self, network, config):
        names = {port.name for port in network.model.graph.input}
        is_complete = all(profile.keys() == names for profile in config.profiles)
        if not _require(is_complete, "An input has no range."):
            return None
        config.graph_name = network.name
        builds.append(config)
        if config.timing_cache:
            config.timing_cache.names.append(network.name.encode())
        return pickle.dumps((network.model.SerializeToString(), config.profiles))


class Runtime:
    def __init__(self, logger):
        _loggers.append(logger)

    def deserialize_cuda_engine(self, plan):
        model, profiles = pickle.loads(plan)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(model, options)
        return SimpleNamespace(
            create_execution_context=lambda strategy: IExecutionContext(session, profiles)
        )


class IExecutionContext:
    scratch_per_row = 100

    def __init__(self, session, profiles):
        self.session, self.profiles, self.profile_index = session, profiles, 0
        self.shapes, self.addresses, self.scratch = {}, {}, None
        self.has_run, self.enqueue = False, make_kernel(self.run)

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self.profile_index, self.shapes = profile_index, {}
        return _require(0 <= profile_index < len(self.profiles), "There is no such profile.")

    def set_input_shape(self, name, shape):
        minimum, maximum = self.profiles[self.profile_index][name]
        self.shapes[name], self.has_run = shape, False
        return _require(_is_within(minimum, shape, maximum), f"{shape} is outside the profile.")

    def get_tensor_shape(self, name):
        return self.shapes.get(name) or (-1,)

    def set_tensor_address(self, name, memory):
        self.addresses[name] = memory
        return _require(memory % 256 == 0, f"{name} is not aligned to 256 bytes.")

    def update_device_memory_size_for_shapes(self):
        return self.scratch_per_row * next(iter(self.shapes.values()))[0]

    def set_device_memory(self, memory, size):
        is_aligned = memory % get_variable("texture_alignment").value == 0
        if is_aligned and size >= self.update_device_memory_size_for_shapes():
            self.scratch = view_memory(memory, (size,), "u1")

    def execute_async_v3(self, stream_handle):
        """The first run after a change of shape does deferred work, which is not capturable."""
        has_run, self.has_run = self.has_run, True
        return (
            _require(self.scratch is not None, "Device memory is unset, too small or misaligned.")
            and _require(has_run or not is_capturing(stream_handle), "Run before capturing.")
            and self.enqueue(stream_handle)
        )

    def run(self):
        self.scratch[:] = 0xFF
        run_session(self.session, self.shapes, self.addresses)
