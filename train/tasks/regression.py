"""Regression: a location for the metric, and the absolute error that the model expects of it."""

import numpy as np
import torch
from torch import Tensor

from mmedge.runtime.arrays import Array
from mmedge.runtime.tasks.regression import RegressionTask
from mmedge.train.tasks.protocol import TaskLoss, fit_affine_map

# On the asinh scale, the loss is linear beyond this residual: a target 20 times the prediction.
_MAX_RESIDUAL = 3.0
_ERROR_LOSS_WEIGHT = 0.5
_MIN_ERROR = 1e-4
_MIN_VARIANCE = 1e-6  # A constant output keeps a scale of 1.


class RegressionLoss(TaskLoss):
    scale_shape = (2,)

    task: RegressionTask

    def to_outputs(self, logits: Tensor) -> Tensor:
        return logits

    def to_logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def compute_prior(self, targets: Array) -> Tensor:
        values = self.task.transform.apply(targets)
        location = np.median(values) if self.task.metric == "mae" else values.mean()
        error = max(np.abs(values - location).mean(), _MIN_ERROR)
        return torch.tensor([location, np.log(error)], dtype=torch.float32)

    def compute_row_losses(self, logits: Tensor, targets: Array) -> Tensor:
        locations, log_errors = logits.unbind(-1)
        values = self._standardize_targets(targets, logits.device)
        errors = (values - locations.detach()).abs().float()
        error_losses = _ERROR_LOSS_WEIGHT * _compute_poisson_deviances(log_errors, errors)
        return self._compute_location_losses(locations, values) + error_losses

    def _compute_divergence(self, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        (locations, log_errors), teacher = student_logits.unbind(-1), teacher_logits.unbind(-1)
        error_losses = _compute_poisson_deviances(log_errors, teacher[1].exp())
        return ((locations - teacher[0]).square() + _ERROR_LOSS_WEIGHT * error_losses).mean()

    def fit_calibration(
        self, relative_logits: Tensor, targets: Array, prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The locations first, then the errors of the calibrated locations."""
        locations, log_errors = relative_logits.detach().unbind(-1)
        values = self._standardize_targets(targets, locations.device)
        scale, shift = fit_affine_map(
            locations, prior[0], lambda x: self._compute_location_losses(x, values)
        )
        errors = (values - locations * scale - shift).abs().clamp_min(_MIN_ERROR).float()
        # The Laplace likelihood, which weighs against the penalty whatever the size of the errors.
        error_scale, error_shift = fit_affine_map(
            log_errors, prior[1], lambda x: x + errors / x.exp()
        )
        return torch.stack([scale, error_scale]), torch.stack([shift, error_shift])

    def match_outputs(self, outputs: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Least squares, for the location and for the log error."""
        centered = outputs - outputs.mean(0)
        covariances = (centered * (reference - reference.mean(0))).mean(0)
        scale = (covariances + _MIN_VARIANCE) / (centered.square().mean(0) + _MIN_VARIANCE)
        return scale, reference.mean(0) - scale * outputs.mean(0)

    def _standardize_targets(self, targets: Array, device: torch.device) -> Tensor:
        return torch.tensor(self.task.transform.apply(targets), device=device)

    def _compute_location_losses(self, locations: Tensor, values: Tensor) -> Tensor:
        """For `mae`, the minimizer is the target's median, and otherwise its mean.

        The squared error of a transformed target would underestimate a skewed target's mean. This
        deviance has the gradient (sinh u - sinh v) / cosh u for the prediction u and the target v
        on the asinh scale. It is the squared error where that scale is linear, and the gamma
        deviance where it is logarithmic.
        """
        if self.task.metric == "mae":
            return (locations - values).abs().float()
        transform = self.task.transform
        unclamped, v = (x.double() * transform.std + transform.mean for x in (locations, values))
        u = unclamped.clamp(v - _MAX_RESIDUAL, v + _MAX_RESIDUAL)
        gudermannian_gap = 2 * (((u - v) / 2).sinh() / ((u + v) / 2).cosh()).atan()
        deviances = (u.cosh() / v.cosh()).log() - v.sinh() * gudermannian_gap
        slopes = ((u.sinh() - v.sinh()) / u.cosh()).detach()
        return ((deviances + slopes * (unclamped - u)) / transform.std**2).float()


def _compute_poisson_deviances(log_errors: Tensor, errors: Tensor) -> Tensor:
    """Minimal at the mean error. Its gradient shrinks with the errors, as the location's does."""
    return log_errors.exp() - errors - errors * log_errors + torch.xlogy(errors, errors)
