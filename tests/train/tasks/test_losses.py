import numpy as np
import pytest
import torch

from mmedge.runtime.tasks.classification import ClassificationTask
from mmedge.runtime.tasks.multilabel import MultilabelTask
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.runtime.tasks.target_transform import TargetTransform
from mmedge.train.tasks import create_task_loss

CLASSIFICATION = ClassificationTask(column="y", classes=["a", "b"], weights=[1, 1])
MULTILABEL = MultilabelTask(column="y", classes=["a", "b"], thresholds=[0.5, 0.5])


@pytest.mark.parametrize("task", [CLASSIFICATION, MULTILABEL], ids=lambda task: task.name)
def test_calibration_recovers_the_true_probabilities(task):
    torch.manual_seed(0)
    loss, logits = create_task_loss(task), torch.randn(10_000, 2) + torch.tensor([0, -2])
    expected = loss.to_outputs(logits)
    if task is CLASSIFICATION:
        targets = torch.multinomial(expected, 1)[:, 0].numpy()
    else:
        targets = torch.bernoulli(expected).char().numpy()
    prior, relative_logits = loss.compute_prior(targets), 3 * (logits - torch.tensor([0, -2]))
    scale, shift = loss.fit_calibration(relative_logits, targets, prior)
    actual = loss.to_outputs(relative_logits * scale + shift)
    assert (actual - expected).abs().mean() < 0.01


def test_regression_calibration_recovers_the_locations_and_the_errors():
    rng = np.random.default_rng(0)
    locations, errors = rng.normal(size=5000), rng.choice([0.01, 0.1], 5000)
    targets = rng.laplace(locations, errors)
    task = RegressionTask(column="y", transform=TargetTransform.fit(targets))
    expected = torch.tensor(np.c_[task.transform.apply(locations), np.log(errors)]).float()
    outputs = expected * torch.tensor([2, 0.5]) + 1
    loss = create_task_loss(task)
    scale, shift = loss.fit_calibration(outputs, targets, loss.compute_prior(targets))
    differences = (outputs * scale + shift - expected).abs().mean(0)
    assert differences[0] < 0.01 and differences[1] < 0.1


@pytest.mark.parametrize(("metric", "statistic"), [("r2", np.mean), ("mae", np.median)])
@pytest.mark.parametrize("zero_fraction", [0, 0.4])
def test_the_loss_is_minimal_at_the_statistic_of_the_metric(metric, statistic, zero_fraction):
    """In the target's units, though the transform of this skewed target is logarithmic."""
    rng = np.random.default_rng(0)
    targets = rng.lognormal(5, 0.9, 2000) * (rng.random(2000) >= zero_fraction)
    task = RegressionTask(column="y", metric=metric, transform=TargetTransform.fit(targets))
    loss, factors = create_task_loss(task), [0.9, 0.97, 1, 1.03, 1.1]
    locations = task.transform.apply(statistic(targets) * np.array(factors))
    values = torch.tensor(task.transform.apply(targets))
    losses = [
        loss._compute_location_losses(torch.full((2000,), location), values).mean()
        for location in locations
    ]
    assert factors[np.argmin(losses)] == 1


def test_a_wild_outlier_has_a_bounded_gradient():
    targets = np.r_[np.random.default_rng(0).normal(100, 10, 500), 1e12]
    task = RegressionTask(column="y", transform=TargetTransform.fit(targets))
    logits = torch.zeros(1, 2, requires_grad=True)
    create_task_loss(task).compute_loss(logits, targets[-1:]).backward()
    assert -50 < logits.grad[0, 0] < 0


@pytest.mark.parametrize(
    ("task", "targets"),
    [
        (CLASSIFICATION, np.array([0])),
        (MULTILABEL, np.array([[1, 0]], np.int8)),
        (RegressionTask(column="y"), np.array([0.3])),
    ],
)
def test_a_student_that_equals_its_teacher_has_only_the_label_loss(task, targets):
    loss, logits = create_task_loss(task), torch.tensor([[0.5, -1.0]])

    def compute_divergence(student_logits):
        outputs = map(loss.to_outputs, (student_logits, logits))
        label_loss = loss.compute_loss(student_logits, targets)
        return float(loss.compute_distillation_loss(*outputs, targets) - 0.5 * label_loss)

    assert compute_divergence(logits) == pytest.approx(0, abs=1e-6)
    assert compute_divergence(-logits) > 0.1
