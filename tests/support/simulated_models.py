"""The outputs of a checkpoint and its students on a synthetic population, for any metric."""

import numpy as np
from scipy.special import expit, softmax

from mmedge.export.budget.cascade.plans import PassOutputs
from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.multilabel import MultilabelTask
from mmedge.runtime.tasks.names import TASK_BY_METRIC
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.runtime.tasks.target_transform import TargetTransform

_STUDENT_NOISES = 1.5, 0.6, 0.25  # Beside a signal with a standard deviation of 3.


def create_classifier(class_count, metric="accuracy"):
    classes = list(map(str, range(class_count)))
    return ClassificationTask(column="y", metric=metric, classes=classes, weights=[1] * class_count)


def build_pass(task, costs, outputs, baseline, confidences=None):
    confidences = task.compute_confidence(outputs) if confidences is None else confidences
    return PassOutputs(costs, outputs, confidences, task.compute_regrets(outputs, baseline))


def simulate_models(metric, row_count):
    """Return the task, the targets, the checkpoint's outputs and the students', weakest first.

    A student sees the checkpoint's signal through noise. A classifier's checkpoint is
    underconfident, so its own probabilities understate each student's drop.
    """
    rng, task_name = np.random.default_rng(0), TASK_BY_METRIC[metric]
    width = {"classification": 2, "multilabel": 5, "regression": 1}[task_name]
    signal = 3 * rng.normal(size=(row_count, width))
    noise_scales = np.exp(rng.normal(size=(row_count, 1)) / 2)  # Some rows are harder.
    noises = [noise * noise_scales * rng.normal(size=signal.shape) for noise in _STUDENT_NOISES]
    signals = [signal, *(signal + noise for noise in noises)]
    if task_name == "regression":
        transform = TargetTransform(width=1000, std=1 / 1000)  # Close to the identity.
        task = RegressionTask(column="y", metric=metric, transform=transform)
        targets = (signal + 2 * noise_scales * rng.normal(size=signal.shape))[:, 0]
        runs = [np.hstack([values, np.log(1.6 * noise_scales)]) for values in signals]
    elif task_name == "multilabel":
        task = MultilabelTask(column="y", metric=metric, classes=[*"abcde"], thresholds=[0.5] * 5)
        offsets = -np.arange(width)
        targets = (signal + offsets > rng.logistic(size=signal.shape)).astype(np.int8)
        runs = [expit(0.7 * (values + offsets)) for values in signals]
    else:
        task, offsets = create_classifier(width, metric), [0, -4]
        targets = (signal + offsets + rng.gumbel(size=signal.shape)).argmax(axis=1)
        runs = [softmax(0.7 * (values + offsets), axis=1) for values in signals]
    baseline, *students = (outputs.astype(np.float32) for outputs in runs)
    return task.fit_decision_rule(baseline, targets, targets), targets, baseline, students
