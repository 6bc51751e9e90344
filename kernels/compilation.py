"""Compiles CUDA C++ to cubins with NVRTC, which needs no GPU, driver or toolkit."""

from pathlib import Path

from cuda.bindings import nvrtc

from mmedge.kernels.driver import CudaError, call_cuda


def read_kernel_source(name: str) -> bytes:
    return Path(__file__).with_name(f"{name}.cu").read_bytes()


def get_nvrtc_major() -> int:
    try:
        return int(call_cuda(nvrtc.nvrtcVersion))
    except RuntimeError as error:
        raise CudaError("NVRTC was not found") from error


def compile_kernel(name: str, architecture: str) -> bytes:
    """Returns the cubin of `name`.cu for an `architecture` such as `sm_87`."""
    get_nvrtc_major()
    source = read_kernel_source(name)
    program = call_cuda(nvrtc.nvrtcCreateProgram, source, name.encode(), 0, [], [])
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = bytes(call_cuda(nvrtc.nvrtcGetProgramLogSize, program))
            call_cuda(nvrtc.nvrtcGetProgramLog, program, log)
            raise CudaError(f"{name}.cu does not compile for {architecture}: {log[:-1].decode()}")
        cubin = bytes(call_cuda(nvrtc.nvrtcGetCUBINSize, program))
        call_cuda(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
