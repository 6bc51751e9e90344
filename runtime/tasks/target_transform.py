"""The map from a regression target to the standardized scale on which a model works."""

from typing import Self

import numpy as np

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.record import Record

_LINEAR_WIDTH = 100  # In standard deviations. At this width, asinh is linear over the targets.
_MAX_LINEAR_KURTOSIS = 6  # A normal distribution has 3.
_WIDTH_QUANTILES = 0.1, 0.5, 0.9


class TargetTransform(Record):
    """(asinh((y - center) / width) - mean) / std: linear near `center`, logarithmic far from it.

    It runs in float64 outside the graphs, so no precision of theirs overflows or rounds a target.
    """

    center: float = 0.0
    width: float = 1.0
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, targets: Array) -> Self:
        """Linear unless the tails are heavy. Then, as in Box-Cox, the likeliest under normality."""
        center, spread = float(targets.mean()), float(targets.std()) or 1.0
        if np.mean(((targets - center) / spread) ** 4) <= _MAX_LINEAR_KURTOSIS:
            return cls._standardize(targets, center, _LINEAR_WIDTH * spread)
        candidates = []
        for center in (0.0, *np.quantile(targets, [0, 0.5, 1]).tolist()):
            distances = np.abs(targets[targets != center] - center)
            for width in np.quantile(distances, _WIDTH_QUANTILES).tolist():
                digits = -int(np.floor(np.log10(width)))  # Rounded, to store no row's target.
                candidates.append(
                    cls._standardize(targets, round(center, digits), round(width, digits))
                )
        return min(candidates, key=lambda candidate: candidate._compute_log_slope(targets))

    @classmethod
    def _standardize(cls, targets: Array, center: float, width: float) -> Self:
        values = np.arcsinh((targets - center) / width)
        std = float(values.std()) or 1 / _LINEAR_WIDTH
        return cls(center=center, width=width, mean=float(values.mean()), std=std)

    def _compute_log_slope(self, targets: Array) -> float:
        """The mean log derivative of `invert`: the negative log-likelihood, up to a constant."""
        return float(np.log(self.std * np.hypot(self.width, targets - self.center)).mean())

    def apply(self, targets: Array) -> Array:
        values: Array = (np.arcsinh((targets - self.center) / self.width) - self.mean) / self.std
        return values

    def invert(self, values: Array) -> Array:
        targets: Array = np.sinh(self._unstandardize(values)) * self.width + self.center
        return targets

    def compute_relative_slopes(self, values: Array) -> Array:
        """The derivative of `invert` at `values`, relative to that at 0."""
        slopes: Array = np.cosh(self._unstandardize(values)) / np.cosh(self.mean)
        return slopes

    def _unstandardize(self, values: Array) -> Array:
        unstandardized: Array = values.astype(np.float64, copy=False) * self.std + self.mean
        return unstandardized
