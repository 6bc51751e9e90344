"""Keeps FP32 arithmetic in FP32, whatever the host program has set for its own models."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_backends: Any = torch.backends
_CUDNN_SETTINGS = _backends.cudnn.conv, _backends.cudnn.rnn


class _IeeeOverride:
    """The settings are process-wide, so the last thread to exit restores them."""

    def __init__(self, *settings: Any) -> None:
        self._settings, self._lock, self._depth = settings, threading.Lock(), 0
        self._saved_values: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._saved_values = [
                    (setting, setting.fp32_precision)
                    for setting in self._settings
                    if setting.fp32_precision not in ("ieee", "none")
                ]
                for setting, _ in self._saved_values:
                    setting.fp32_precision = "ieee"
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            for setting, value in () if self._depth else self._saved_values:
                setting.fp32_precision = "none"  # It then inherits its parent setting again.
                # cuDNN's default is TF32, and "none" would contradict its legacy `allow_tf32`.
                if setting.fp32_precision != value or setting in _CUDNN_SETTINGS:
                    setting.fp32_precision = value


_OVERRIDES = {
    "cuda": _IeeeOverride(_backends.cuda.matmul, *_CUDNN_SETTINGS),
    "cpu": _IeeeOverride(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
}


@contextmanager
def use_full_precision(device_type: str) -> Iterator[None]:
    """Disables TF32, BF16 matmuls and autocast."""
    with _OVERRIDES[device_type], torch.autocast(device_type, enabled=False):
        yield
