"""A stage in ONNX Runtime's CUDA provider, on the executor's stream and buffers."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda.pathfinder import load_nvidia_dynamic_lib

from mmedge.kernels.driver import CudaOutOfMemory, is_out_of_memory_message
from mmedge.runtime.backends import onnx_runtime
from mmedge.runtime.backends.cuda.arena import DeviceArrays
from mmedge.runtime.backends.cuda.branch_stream import BoundStage, BranchStream
from mmedge.runtime.bundle.manifest import StageEntry
from mmedge.runtime.errors import MmedgeError

# They turn Gather into Slice or Split, which copy their parameters between host and device.
_DISABLED_OPTIMIZERS = "GatherToSliceFusion", "GatherSliceToSplitFusion"
# Flash (1), memory-efficient (2) and unfused (16) attention. cuDNN attention compiles a plan per
# shape and frees it when the calling thread ends, while a CUDA graph would still launch it.
_ATTENTION_KERNELS = 1 | 2 | 16


@cache
def _load_cuda_libraries() -> None:
    """Libraries that pip installs are not on the loader's search path.

    ONNX Runtime's `preload_dlls` searches only next to its own package. If a required library is
    still missing, the provider's error names it.
    """
    for name in ("cudart", "cublasLt", "cublas", "curand", "cufft", "cudnn"):
        with suppress(RuntimeError):
            load_nvidia_dynamic_lib(name)


def supports_capture() -> bool:
    """Before 1.31, Gemm reallocates a buffer outside the arena, which an older graph would read."""
    version = onnx_runtime.import_onnxruntime().__version__
    return tuple(map(int, version.split(".")[:2])) >= (1, 31)


class OnnxRuntimeStage:
    """Its scratch memory is the session's arena, which never shrinks and is private to this stream.

    So the addresses in a captured run stay valid, as they do in ONNX Runtime's own CUDA graphs.
    Those graphs are bound to one thread, and cannot include a custom kernel.
    """

    def __init__(self, graph_path: Path, entry: StageEntry, branch_stream: BranchStream) -> None:
        provider_options = {
            "device_id": str(branch_stream.gpu.device_index),
            "user_compute_stream": str(branch_stream.stream),
            "use_tf32": "0",
            "cudnn_conv_algo_search": "HEURISTIC",  # The default benchmarks every new shape.
            "sdpa_kernel": str(_ATTENTION_KERNELS),
            "enable_skip_layer_norm_strict_mode": "1",  # Otherwise 1.26 sums the variance in FP16.
        }
        _load_cuda_libraries()
        onnxruntime = onnx_runtime.import_onnxruntime()
        onnxruntime.set_default_logger_severity(3)  # Each session warns about a missing plugin.
        self._entry = entry
        self._session = onnx_runtime.create_session(
            graph_path, 1, onnx_runtime.CUDA_PROVIDER, provider_options, _DISABLED_OPTIMIZERS
        )
        self._run_options = onnxruntime.RunOptions()
        self._run_options.log_severity_level = 4  # Errors raise, and a failed capture is benign.
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # An input that is read on the host is copied at bind time, without waiting for the stream.
        memory_infos = self._session.get_input_memory_infos()
        self._has_host_inputs = any(info.name != "Cuda" for info in memory_infos)

    def bind(self, inputs: DeviceArrays, branch_stream: BranchStream) -> BoundStage:
        gpu, stream = branch_stream.gpu, branch_stream.stream
        outputs = branch_stream.allocate_outputs(self._entry, inputs)

        def enqueue() -> None:
            if self._has_host_inputs:
                gpu.synchronize_stream(stream)
            binding = self._session.io_binding()
            try:
                for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
                    for name, array in arrays.items():
                        bind(
                            name,
                            "cuda",
                            gpu.device_index,
                            array.dtype.type,
                            array.shape,
                            array.pointer,
                        )
                self._session.run_with_iobinding(binding, self._run_options)
            except RuntimeError as error:
                if is_out_of_memory_message(str(error)):
                    raise CudaOutOfMemory("ONNX Runtime could not allocate memory") from error
                raise MmedgeError(
                    f"ONNX Runtime failed on cuda:{gpu.device_index}: {error}"
                ) from error

        return BoundStage(
            outputs,
            enqueue,
            is_capturable=supports_capture() and not self._has_host_inputs,
            has_transient_host_buffers=True,
            warm_up_count=2,  # The arena may still grow in the second run.
        )
