"""The values of `--task` and `--metric`. The command line imports this module, and no NumPy."""

from typing import Literal, get_args

ClassificationMetric = Literal[
    "accuracy", "balanced_accuracy", "f1", "auroc", "average_precision", "log_loss"
]
RegressionMetric = Literal["r2", "rmse", "mae"]
MultilabelMetric = Literal["f1_macro", "f1_micro"]

# The first metric of a task is its default.
METRICS_BY_TASK: dict[str, tuple[str, ...]] = {
    "classification": get_args(ClassificationMetric),
    "regression": get_args(RegressionMetric),
    "multilabel": get_args(MultilabelMetric),
}
TASK_BY_METRIC = {metric: task for task, metrics in METRICS_BY_TASK.items() for metric in metrics}
LOSS_METRICS = frozenset(["log_loss", "rmse", "mae"])
