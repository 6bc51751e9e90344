"""Selects PyTorch's device, and the training dtype and custom kernels for that device."""

import logging
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmedge.runtime.backends.devices import parse_device_index
from mmedge.runtime.errors import MmedgeError

if TYPE_CHECKING:
    from mmedge.train.torch_backend.cuda_kernels import TorchKernels

log = logging.getLogger(__name__)


def resolve_device(name: str | None) -> torch.device:
    """If `name` is None, the GPU is used where one is available."""
    device_index = parse_device_index(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device_index is None:
        return torch.device("cpu")
    if device_index >= torch.cuda.device_count():
        raise MmedgeError(
            f"--device {name} was requested, but PyTorch {torch.__version__} finds "
            f"{torch.cuda.device_count()} GPUs. Install a CUDA build of it, or use --device cpu."
        )
    return torch.device("cuda", device_index)


def get_training_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit dtype if the hardware supports it natively. Emulation is slower than FP32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def disable_cudnn_attention() -> AbstractContextManager[None]:
    """PyTorch prefers cuDNN attention on an H100, but it builds a plan for each new shape."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def get_kernels(device: torch.device) -> "TorchKernels | None":
    return _load_kernels(device.index or 0) if device.type == "cuda" else None


@cache
def _load_kernels(device_index: int) -> "TorchKernels | None":
    """PyTorch's CUDA builds for Linux install cuda-bindings and NVRTC. Other builds may not."""
    try:
        from mmedge.train.torch_backend.cuda_kernels import TorchKernels

        return TorchKernels(device_index)
    except (ImportError, RuntimeError) as error:
        log.warning(
            f"cuda:{device_index} falls back to PyTorch's operators, which compute the same "
            "outputs more slowly. mmedge's kernels and CUDA graphs need cuda-bindings and NVRTC: "
            f"{error}"
        )
        return None
