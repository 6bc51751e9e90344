"""Mocks of ONNX Runtime's CUDA provider and torch.cuda, on the mock driver's streams."""

import inspect
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from cuda.bindings import driver as bindings
from mock_cuda import make_kernel, run_session

from mmedge.kernels.driver import call_cuda
from mmedge.runtime.backends import onnx_runtime
from mmedge.runtime.backends.cuda import onnxruntime_stage
from mmedge.runtime.backends.cuda.arena import view_as_numpy
from mmedge.train.encoders import half_precision
from mmedge.train.torch_backend import backend, cuda_stages, devices
from mmedge.train.torch_backend.cuda_kernels import TorchKernels

ort = onnx_runtime.import_onnxruntime()


class MockIoBinding:
    def __init__(self):
        self.shapes, self.addresses, self.bind_output = {}, {}, self.bind_input

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", 0)
        self.shapes[name], self.addresses[name] = shape, buffer_ptr


class MockOrtSession:
    """Each run is one kernel on the provider's stream."""

    input_memory, io_binding, has_stale_error = "Cuda", MockIoBinding, False

    def __init__(self, session, graph_path, stream):
        self.session, self.graph_path, self.stream, self.kernels = session, graph_path, stream, []

    def get_input_memory_infos(self):
        return [SimpleNamespace(name=self.input_memory)]

    def run_with_iobinding(self, binding, options):
        if self.has_stale_error:  # The runtime API keeps the last error until it is read.
            self.has_stale_error = False
            raise RuntimeError("CUDA error cudaErrorStreamCaptureUnsupported")
        self.prepare_run()
        run = partial(run_session, self.session, binding.shapes, binding.addresses)
        self.kernels.append(make_kernel(run))
        if not self.kernels[-1](self.stream):
            self.has_stale_error = True
            raise RuntimeError("CUDA failure 901: a previous error invalidated the capture")

    def prepare_run(self):
        """Tests patch this to emulate an operator's side effects, other than kernel launches."""


def mock_onnxruntime_cuda(patch):
    """Returns the sessions that are created."""
    sessions, create_real_session = [], onnx_runtime.create_session

    def create_mock_session(
        graph_path, thread_count, provider, provider_options, disabled_optimizers=()
    ):
        session = create_real_session(graph_path, thread_count, "CPUExecutionProvider", {})
        if provider != onnx_runtime.CUDA_PROVIDER:
            return session
        stream = int(provider_options["user_compute_stream"])
        sessions.append(MockOrtSession(session, graph_path, stream))
        return sessions[-1]

    patch.setattr(onnx_runtime, "create_session", create_mock_session)
    patch.setattr(ort, "get_available_providers", lambda: [onnx_runtime.CUDA_PROVIDER])
    patch.setattr(ort, "cuda_version", "13.0")
    patch.setattr(onnxruntime_stage, "_load_cuda_libraries", lambda: None)
    return sessions


def mock_torch_cuda(patch):
    """Maps `cuda` to `cpu:0`. Each run of a stage is one kernel on its mock stream."""
    thread_state, kernels = threading.local(), TorchKernels(0)
    real_graph, real_bind = torch.cuda.CUDAGraph, cuda_stages._TorchStage.bind

    @contextmanager
    def use_stream(stream):
        previous_stream, thread_state.stream = getattr(thread_state, "stream", None), stream
        yield
        thread_state.stream = previous_stream

    class MockCudaGraph:
        def capture_begin(self, *args, **kwargs):
            inspect.signature(real_graph.capture_begin).bind(self, *args, **kwargs)
            mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            call_cuda(bindings.cuStreamBeginCapture, thread_state.stream, mode)

        def capture_end(self):
            graph = call_cuda(bindings.cuStreamEndCapture, thread_state.stream)
            self.handle = int(call_cuda(bindings.cuGraphInstantiate, graph, 0))

        def raw_cuda_graph_exec(self):
            return self.handle

    def bind(stage, inputs, branch_stream):
        bound = real_bind(stage, inputs, branch_stream)
        enqueue_on = make_kernel(bound.enqueue)
        return replace(bound, enqueue=lambda: enqueue_on(branch_stream.stream))

    null_stream = SimpleNamespace(cuda_stream=0, synchronize=lambda: None)
    patch.setattr(torch.cuda, "ExternalStream", lambda stream, device: stream)
    patch.setattr(torch.cuda, "stream", use_stream)
    patch.setattr(torch.cuda, "current_stream", lambda device: null_stream)
    patch.setattr(torch.cuda, "graph_pool_handle", object)
    patch.setattr(torch.cuda, "CUDAGraph", MockCudaGraph)
    patch.setattr(
        cuda_stages, "_view_as_tensor", lambda array, gpu: torch.from_numpy(view_as_numpy(array))
    )
    patch.setattr(cuda_stages._TorchStage, "bind", bind)
    patch.setattr(
        devices, "resolve_device", lambda name: torch.device(name.replace("cuda", "cpu:0"))
    )
    patch.setattr(backend, "get_kernels", lambda device: kernels if device.index == 0 else None)
    patch.setattr(
        half_precision, "get_kernels", lambda _: getattr(thread_state, "stream", None) and kernels
    )
    return kernels
