"""The state that MM-gFun's views and meta-classifier share during one training run."""

from dataclasses import dataclass, field

from torch import nn

from mmedge.train.methods.gfun.folds import Folds
from mmedge.train.methods.gfun.settings import LINEAR_HYPERPARAMETERS, GFunSettings
from mmedge.train.trainer.loop import EpochRecord, FitConfig, TrainingTask, fit_model
from mmedge.train.trainer.run import TrainingRun


@dataclass(frozen=True)
class StackingContext:
    run: TrainingRun
    settings: GFunSettings
    folds: Folds
    history: list[EpochRecord] = field(default_factory=list)

    @property
    def linear_settings(self) -> GFunSettings:
        """With --fine-tune, the optimizer options apply to the encoders, not to linear models."""
        if self.settings.fine_tune:
            return self.settings.model_copy(update={**LINEAR_HYPERPARAMETERS, "epochs": None})
        return self.settings

    def fit_module(self, module: nn.Module, task: TrainingTask, schedule: FitConfig) -> None:
        self.history.extend(fit_model(module, task, schedule, self.run.resume_directory))

    def fit_linear_module(self, module: nn.Module, task: TrainingTask, phase: str) -> None:
        self.fit_module(
            module, task, FitConfig(self.linear_settings, {}, phase, is_lightweight=True)
        )
