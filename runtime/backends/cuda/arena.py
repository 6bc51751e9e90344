"""A bump allocator for device or pinned memory."""

import ctypes
import math
import weakref
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from mmedge.kernels.driver import DeviceArray, Gpu
from mmedge.runtime.arrays import Array

_BYTE = np.dtype(np.uint8)
_MIN_BLOCK_BYTES = 1 << 20

type Shape = tuple[int, ...]
type TensorSpec = tuple[str, Shape, np.dtype[Any]]  # Name, shape and dtype.
type DeviceArrays = Mapping[str, DeviceArray]


class Arena:
    """Blocks have power-of-two sizes and survive `reset`, so a steady load allocates nothing."""

    def __init__(self, gpu: Gpu, *, pinned: bool = False) -> None:
        self._gpu, self._is_pinned = gpu, pinned
        self._block_sizes: dict[int, int] = {}  # By block address.
        self._used_bytes: dict[int, int] = {}
        weakref.finalize(self, _free_blocks, gpu, self._block_sizes, pinned).atexit = False

    def allocate(self, shape: Shape, dtype: np.dtype[Any] = _BYTE) -> DeviceArray:
        size = _get_aligned_size(shape, dtype, self._gpu.alignment)
        for block, block_size in self._block_sizes.items():
            if self._used_bytes.get(block, 0) + size <= block_size:
                break
        else:
            block_size = max(_MIN_BLOCK_BYTES, 1 << (size - 1).bit_length())
            block = self._gpu.allocate(block_size, self._is_pinned)
            self._block_sizes[block] = block_size
        offset = self._used_bytes.get(block, 0)
        self._used_bytes[block] = offset + size
        return DeviceArray(block + offset, shape, dtype)

    def allocate_packed(self, specs: tuple[TensorSpec, ...]) -> tuple[DeviceArray, DeviceArrays]:
        """Returns one buffer and a view of it for each spec, so that one copy moves all arrays."""
        *offsets, size = _compute_offsets(specs, self._gpu.alignment)
        buffer = self.allocate((size,))
        return buffer, {
            name: DeviceArray(buffer.pointer + offset, shape, dtype)
            for (name, shape, dtype), offset in zip(specs, offsets, strict=True)
        }

    def reset(self) -> None:
        self._used_bytes.clear()

    def release(self) -> None:
        _free_blocks(self._gpu, self._block_sizes, self._is_pinned)
        self.reset()


def view_as_numpy(pinned_array: DeviceArray) -> Array:
    memory = (ctypes.c_char * pinned_array.nbytes).from_address(pinned_array.pointer)
    return np.ndarray(pinned_array.shape, pinned_array.dtype, memoryview(memory))


@lru_cache(maxsize=1024)
def _compute_offsets(specs: tuple[TensorSpec, ...], alignment: int) -> list[int]:
    sizes = (_get_aligned_size(shape, dtype, alignment) for _, shape, dtype in specs)
    return list(accumulate(sizes, initial=0))


def _get_aligned_size(shape: Shape, dtype: np.dtype[Any], alignment: int) -> int:
    return -(-math.prod(shape) * dtype.itemsize // alignment) * alignment


def _free_blocks(gpu: Gpu, block_sizes: dict[int, int], pinned: bool) -> None:
    with gpu.push_context():
        while block_sizes:
            gpu.free(block_sizes.popitem()[0], pinned)
