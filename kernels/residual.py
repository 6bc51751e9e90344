"""Launches residual.cu."""

import math
from collections.abc import Sequence

from mmedge.kernels.driver import CudaModule, DeviceArray


class AddNormKernel:
    def __init__(self, module: CudaModule) -> None:
        self._kernel = module.get_kernel("add_norm")

    def launch(
        self,
        arrays: Sequence[DeviceArray],
        epsilon: float,
        is_post_norm: bool,
        is_bf16: bool,
        stream: int,
    ) -> None:
        """`arrays` are the residual, the update, LayerNorm's weight and bias, and the output."""
        *batch_shape, width = arrays[0].shape
        arguments = [*arrays, width, float(epsilon), int(is_post_norm), int(is_bf16)]
        self._kernel.launch(math.prod(batch_shape), 32 * -(-width // 128), 256, stream, arguments)
