"""The training loop. A method provides the batches, a loss and a validation score."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.system.threads import prefetch_items
from mmedge.train.encoders.custom_modules import find_custom_parameters
from mmedge.train.torch_backend.devices import get_training_dtype
from mmedge.train.trainer.optimizer import ScheduledOptimizer
from mmedge.train.trainer.progress import ProgressReporter
from mmedge.train.trainer.settings import MethodSettings
from mmedge.train.trainer.state_file import read_state_file, write_state_file

log = logging.getLogger(__name__)

_SAVE_SECONDS = 60
# On a small table, `settings.patience` epochs are too few steps to detect a plateau.
_MIN_EARLY_STOPPING_STEPS = 60


class TrainingTask(Protocol):
    metric: str

    def sample_epoch(self, rng: np.random.Generator) -> Sequence[Array]:
        """The row indices of each batch. Every epoch has the same number of batches."""

    def prepare_batch(self, rows: Array, rng: np.random.Generator) -> Any:
        """Runs in a background thread, one batch ahead of training."""

    def compute_loss(self, batch: Any) -> Tensor: ...

    def validate(self) -> tuple[float, float]:
        """The score, where higher is better, and the loss that breaks its ties."""


@dataclass(frozen=True)
class FitConfig:
    settings: MethodSettings
    # Learning rate multipliers by parameter name; the default is 1.
    lr_multipliers: Mapping[str, float]
    phase: str = "all"  # The component being trained, for a method that trains several.
    is_lightweight: bool = False  # A small model on precomputed features: FP32, with debug logging.
    default_step_count: int = 1500  # Without `settings.epochs`, within 3 to 30 epochs.
    score_tolerance: float = 0.0  # Validation scores that differ by less than this are tied.
    # Checked before each epoch. A later `fit_model` without it resumes the same schedule.
    should_stop: Callable[[Sequence["EpochRecord"]], bool] = lambda history: False


class EpochRecord(Record):
    phase: str = "all"
    train_loss: float
    val_loss: float
    val_score: float
    seconds: float


@dataclass
class _TrainerState:
    step: int = 0
    loss_sum: float = 0.0  # Over the completed steps of the current epoch.
    history: list[EpochRecord] = field(default_factory=list)
    best_weights: dict[str, Tensor] = field(default_factory=dict)


def get_trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without the frozen encoders. Custom modules have no pin, so they stay."""
    custom_parameters = find_custom_parameters(model)
    frozen_names = {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad and parameter not in custom_parameters
    }
    state = model.state_dict()
    return {name: state[name].to("cpu", copy=True) for name in state if name not in frozen_names}


def find_best_epoch(history: Sequence[EpochRecord], score_tolerance: float = 0.0) -> int:
    """The last epoch within `score_tolerance` of the best: its learning rate is the lowest."""
    best = max(range(len(history)), key=lambda i: (history[i].val_score, -history[i].val_loss))
    min_score = history[best].val_score - score_tolerance
    return max(i for i, epoch in enumerate(history) if i == best or epoch.val_score > min_score)


def fit_model(
    model: nn.Module, task: TrainingTask, config: FitConfig, resume_directory: Path
) -> list[EpochRecord]:
    """Train `model` and load its best epoch's weights. Resumes from `resume_directory`.

    All randomness is derived from (seed, step), so a resumed run equals an uninterrupted one.
    """
    device = next(model.parameters()).device
    settings, state_path = config.settings, resume_directory / f"{config.phase}.safetensors"
    log_status = log.debug if config.is_lightweight else log.info
    scheduled_optimizer = _build_optimizer(model, config, device)
    optimizer = scheduled_optimizer.optimizer
    state = _load_state(state_path, model, optimizer) if state_path.exists() else _TrainerState()
    steps_per_epoch = len(task.sample_epoch(np.random.default_rng(0)))
    epoch_count = settings.epochs or min(
        max(round(config.default_step_count / steps_per_epoch), 3), 30
    )
    max_plateau_epochs = max(
        settings.patience, math.ceil(_MIN_EARLY_STOPPING_STEPS / steps_per_epoch)
    )
    total_steps = epoch_count * steps_per_epoch
    precision = str(get_training_dtype(device)).removeprefix("torch.")
    log_status(
        f"Training on {device} in {precision}: "
        f"up to {epoch_count} epochs of {steps_per_epoch:,} steps."
    )
    last_save_time = time.monotonic()
    with ProgressReporter(total_steps, state.step) as progress:
        for epoch in range(len(state.history), epoch_count):
            if config.should_stop(state.history):
                break
            if (
                state.history
                and epoch - find_best_epoch(state.history, config.score_tolerance)
                > max_plateau_epochs
            ):
                log_status(
                    f"Stopping early: no better {task.metric} in {max_plateau_epochs} epochs."
                )
                break
            start_time = time.monotonic()
            batch_rows = task.sample_epoch(np.random.default_rng([settings.seed, 0, epoch]))
            batches = (
                task.prepare_batch(
                    batch_rows[step % steps_per_epoch],
                    np.random.default_rng([settings.seed, 1, step]),
                )
                for step in range(state.step, (epoch + 1) * steps_per_epoch)
            )
            model.train()
            for batch in batches if config.is_lightweight else prefetch_items(batches):
                _seed_generators(hash((settings.seed, state.step)), device)
                compute_loss = partial(task.compute_loss, batch)
                state.loss_sum += scheduled_optimizer.step(compute_loss, state.step, total_steps)
                state.step += 1
                progress.advance(f"epoch {epoch + 1}/{epoch_count}")
                if time.monotonic() - last_save_time > _SAVE_SECONDS:
                    _save_state(state_path, state, model, optimizer)
                    last_save_time = time.monotonic()
            model.eval()
            with torch.no_grad(), scheduled_optimizer.use_precision():
                val_score, val_loss = task.validate()
            record = EpochRecord(
                phase=config.phase,
                train_loss=state.loss_sum / steps_per_epoch,
                val_loss=val_loss,
                val_score=val_score,
                seconds=time.monotonic() - start_time,
            )
            state.history.append(record)
            state.loss_sum = 0.0
            if find_best_epoch(state.history, config.score_tolerance) == epoch:
                state.best_weights = get_trained_weights(model)
            _save_state(state_path, state, model, optimizer)
            log_status(
                f"Epoch {epoch + 1}/{epoch_count}: loss {record.train_loss:.4f}, validation loss "
                f"{val_loss:.4f}, {task.metric} {val_score:.4f} ({record.seconds:.0f} s)"
            )
    model.load_state_dict(state.best_weights, strict=False)
    model.zero_grad()
    model.eval()
    best_index = find_best_epoch(state.history, config.score_tolerance)
    best_score = state.history[best_index].val_score
    log_status(f"Keeping epoch {best_index + 1}: validation {task.metric} {best_score:.4f}.")
    return state.history


def _seed_generators(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would also format a stack trace for each unused device type."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def _build_optimizer(
    model: nn.Module, config: FitConfig, device: torch.device
) -> ScheduledOptimizer:
    settings, parameters_by_lr = config.settings, defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            peak_lr = settings.learning_rate * config.lr_multipliers.get(name, 1.0)
            parameters_by_lr[peak_lr].append(parameter)
    groups = [(parameters, peak_lr) for peak_lr, parameters in parameters_by_lr.items()]
    return ScheduledOptimizer(
        groups, settings.weight_decay, device, is_mixed_precision=not config.is_lightweight
    )


def _save_state(
    path: Path, state: _TrainerState, model: nn.Module, optimizer: torch.optim.AdamW
) -> None:
    sections = {"current": get_trained_weights(model), "best": state.best_weights}
    sections |= {str(i): moments for i, moments in optimizer.state_dict()["state"].items()}
    flattened = {
        f"{section}/{name}": tensor
        for section, tensors in sections.items()
        for name, tensor in tensors.items()
    }
    progress = [state.step, state.loss_sum, [record.model_dump() for record in state.history]]
    write_state_file(path, flattened, json.dumps(progress))


def _load_state(path: Path, model: nn.Module, optimizer: torch.optim.AdamW) -> _TrainerState:
    sections: dict[str, dict[str, Tensor]] = {"best": {}}
    flattened, progress = read_state_file(path)
    step, loss_sum, history = json.loads(progress)
    for key, tensor in flattened.items():
        section, name = key.split("/")
        sections.setdefault(section, {})[name] = tensor
    model.load_state_dict(sections.pop("current"), strict=False)
    best_weights = sections.pop("best")
    moments = {int(i): tensors for i, tensors in sections.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    log.info(f"Resuming after step {step:,}.")
    return _TrainerState(
        step, loss_sum, [EpochRecord(**record) for record in history], best_weights
    )
