"""The PyTorch side of each prediction task: activation, loss, calibration and distillation."""

from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.tasks.classification import ClassificationLoss
from mmedge.train.tasks.multilabel import MultilabelLoss
from mmedge.train.tasks.protocol import TaskLoss
from mmedge.train.tasks.regression import RegressionLoss

__all__ = ["TaskLoss", "create_task_loss"]

_LOSS_CLASSES: dict[str, type[TaskLoss]] = {
    "classification": ClassificationLoss,
    "regression": RegressionLoss,
    "multilabel": MultilabelLoss,
}


def create_task_loss(task: PredictionTask) -> TaskLoss:
    return _LOSS_CLASSES[task.name](task)
