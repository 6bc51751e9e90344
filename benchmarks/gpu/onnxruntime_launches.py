"""Counts the CUDA calls of ONNX Runtime's real CUDA provider in one run of each stage.

It needs gcc but no GPU: the provider runs on no-op CUDA libraries, so there are no values and no
times. A stage with a host copy or a wait cannot be a CUDA graph. Convolutions are left out, since
they need a real cuDNN.

uv pip install --no-deps --target build/onnxruntime-gpu onnxruntime-gpu
PYTHONPATH=build/onnxruntime-gpu python -m benchmarks.gpu.onnxruntime_launches BUNDLE...
"""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
from cuda.bindings import runtime

from mmedge.kernels.driver import DeviceArray
from mmedge.runtime.backends.cuda.onnxruntime_stage import OnnxRuntimeStage
from mmedge.runtime.bundle.loading import read_manifest

H100_PROPERTIES = {
    **{"major": 9, "warpSize": 32, "multiProcessorCount": 132, "totalGlobalMem": 80 << 30},
    **{"maxThreadsPerBlock": 1024, "maxThreadsPerMultiProcessor": 2048},
    **{"maxThreadsDim": [1024, 1024, 64], "maxGridSize": [2**31 - 1, 65535, 65535]},
    **dict.fromkeys(("sharedMemPerBlockOptin", "sharedMemPerMultiprocessor"), 227 << 10),
    "sharedMemPerBlock": 48 << 10,
}
DEVICE_PROPERTIES_BYTES = 1008  # sizeof(cudaDeviceProp) in CUDA 13.
CATEGORIES = {
    "launches": r"cudaLaunchKernel|cudaMemset|cublas.*(emm|geam|Matmul$)|cudnnReduceTensor$",
    "waits": r"Synchronize|^cudaMemcpy$|cudaLaunchHostFunc",
}
counts, allocations = Counter(), []


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_char_p, *[ctypes.c_size_t] * 4)
def handle_call(name, first, second, third, fourth):
    """Every function of the mock libraries, with its first four arguments."""
    name = name.decode()
    counts.update(key for key, pattern in CATEGORIES.items() if re.search(pattern, name))
    match name:
        case "cudaGetDeviceProperties":
            properties = runtime.cudaDeviceProp()
            for field, value in H100_PROPERTIES.items():
                setattr(properties, field, value)
            ctypes.memmove(first, properties.getPtr(), DEVICE_PROPERTIES_BYTES)
        case "cudaGetDeviceCount" | "cudaGetDevice" | "cudnnCreate":
            ctypes.c_int.from_address(first).value = name != "cudaGetDevice"
        case "cudaStreamIsCapturing":
            ctypes.c_int.from_address(second).value = 0
        case "cudaMalloc" | "cudaMallocHost" | "cudaHostAlloc":
            allocations.append(np.zeros(second + 512, np.uint8))
            address = allocations[-1].ctypes.data
            ctypes.c_size_t.from_address(first).value = address + -address % 512
        case "cudaMemcpyAsync":
            is_on_device = ctypes.c_int(fourth).value == 3
            counts["launches" if is_on_device else "host_copies"] += 1
        case "cudnnGetVersion":
            return 92000
    return 0


def load_mock_libraries(directory):
    provider = Path(find_spec("onnxruntime").origin).with_name("capi")
    provider /= "libonnxruntime_providers_cuda.so"
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    names = defaultdict(set, {"libcurand.so.10": set()})
    for name, library in re.findall(r" (_*cu\w+)@?(\S*)", symbols):
        names[library or "libcuda.so.1"].add(name)
    cudnn_names = re.findall(rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", provider.read_bytes())  # By dlsym.
    names["libcudnn.so.9"] = {name.decode() for name in cudnn_names}
    for library, functions in names.items():
        source = "static long (*hook)(); void set_hook(long (*function)()) { hook = function; }"
        for name in functions:
            source += f"long {name}(long a, long b, long c, long d)"
            source += f'{{ return hook("{name}", a, b, c, d); }}'
        (directory / "versions").write_text(f"{library} {{ global: *; }};")
        command = ["gcc", "-std=gnu17", "-shared", "-fPIC", "-xc", "-", "-o", directory / library]
        command.append(f"-Wl,-soname,{library},--version-script={directory / 'versions'}")
        subprocess.run(command, input=source, text=True, check=True)
        ctypes.CDLL(directory / library).set_hook(handle_call)


def count_calls(bundle, entry, graph):
    """In a steady run on the self-test's two rows, whose host memory serves as device memory."""
    with np.load(bundle / entry.self_test) as stored:
        arrays = dict(stored)
    inputs, outputs = (
        {p.name: DeviceArray((a := arrays[p.name]).ctypes.data, a.shape, a.dtype) for p in ports}
        for ports in (entry.inputs, entry.outputs)
    )
    gpu = SimpleNamespace(
        device_index=0, synchronize_stream=lambda stream: counts.update(["waits"])
    )
    branch_stream = SimpleNamespace(gpu=gpu, stream=4096, allocate_outputs=lambda *_: outputs)
    bound = OnnxRuntimeStage(bundle / graph.files[0], entry, branch_stream).bind(
        inputs, branch_stream
    )
    for _ in range(bound.warm_up_count + 1):
        counts.clear()
        bound.enqueue()
    return {category: counts[category] for category in ("launches", "host_copies", "waits")}


def main():
    with tempfile.TemporaryDirectory() as directory:
        load_mock_libraries(Path(directory))
    for bundle in map(Path, sys.argv[1:]):
        for entry in read_manifest(bundle).stages.values():
            standard = entry.graphs["gpu"]
            operators = {node.op_type for node in ir.load(bundle / standard.files[0]).graph}
            if entry.kernel or "Conv" in operators:
                continue
            for graph in filter(None, (standard, entry.onnxruntime_gpu_graph)):
                name = f"{bundle.name}/{graph.files[0]}"
                print(json.dumps({"graph": name, **count_calls(bundle, entry, graph)}), flush=True)
    os._exit(0)  # The provider's destructors would call into a finalized interpreter.


if __name__ == "__main__":
    main()
