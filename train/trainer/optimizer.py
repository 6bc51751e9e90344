"""AdamW in mixed precision, with linear warmup and cosine decay of the learning rate."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from mmedge.runtime.errors import MmedgeError
from mmedge.train.torch_backend.devices import disable_cudnn_attention, get_training_dtype

_WARMUP_FRACTION = 0.06


class DivergenceError(MmedgeError):
    pass


@contextmanager
def use_mixed_precision(device: torch.device) -> Iterator[None]:
    dtype = get_training_dtype(device)
    with (
        torch.autocast(device.type, dtype, enabled=dtype != torch.float32),
        disable_cudnn_attention(),
    ):
        yield


class ScheduledOptimizer:
    def __init__(
        self,
        groups: Sequence[tuple[list[nn.Parameter], float]],
        weight_decay: float,
        device: torch.device,
        is_mixed_precision: bool = True,
    ) -> None:
        """Each of `groups` is a list of parameters and its peak learning rate."""
        self.use_precision = (
            partial(use_mixed_precision, device) if is_mixed_precision else nullcontext
        )
        self._parameters = [parameter for parameters, _ in groups for parameter in parameters]
        self._scaler = torch.amp.GradScaler(
            device.type, enabled=get_training_dtype(device) == torch.float16
        )
        self.optimizer = torch.optim.AdamW(
            [{"params": parameters, "peak_lr": peak_lr} for parameters, peak_lr in groups],
            weight_decay=weight_decay,
            fused=True,
        )

    def step(self, compute_loss: Callable[[], Tensor], step: int, step_count: int) -> float:
        """Take step number `step` of `step_count`, and return its loss."""
        warmup = min(1.0, (step + 1) / (_WARMUP_FRACTION * step_count))
        lr_factor = warmup * (1 + math.cos(math.pi * step / step_count)) / 2
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        with self.use_precision():
            loss = compute_loss()
        if not loss.isfinite():
            raise DivergenceError(
                f"Loss is {loss.item()} at step {step + 1}. Train with a lower --learning-rate."
            )
        self.optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss.item()
