"""Python bindings for the mock driver's test hooks."""

import ctypes
import math

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")


def get_variable(name):
    return (ctypes.c_longlong if name == "free_bytes" else ctypes.c_int).in_dll(driver, name)


def make_kernel(work):
    """Returns a function that enqueues `work`. It must outlive the enqueued work."""
    callback = ctypes.CFUNCTYPE(None)(work)
    return lambda stream: driver.launch_callback_kernel(ctypes.c_void_p(stream), callback) == 0


def is_capturing(stream):
    return bool(driver.is_capturing(ctypes.c_void_p(stream)))


def view_memory(address, shape, dtype):
    memory = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype).reshape(shape)


def run_session(session, shapes, addresses):
    """Runs an ONNX Runtime CPU session on the mock's device memory."""
    dtypes = {"tensor(float)": "f4", "tensor(int32)": "i4", "tensor(uint8)": "u1"}
    inputs = {
        port.name: view_memory(addresses[port.name], shapes[port.name], dtypes[port.type])
        for port in session.get_inputs()
    }
    for port, value in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        view_memory(addresses[port.name], value.shape, value.dtype)[...] = value
