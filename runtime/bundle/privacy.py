"""Coarsening fitted statistics, so that a bundle holds no value of a single training row."""

import numpy as np

from mmedge.runtime.arrays import Array

MIN_SHARING_ROWS = 5  # A model stores a value only if this many rows of its table have it.


def get_decimal_unit(scales: Array) -> Array:
    """The largest power of ten that is not above each of `scales`, which must be positive."""
    units: Array = 10.0 ** np.floor(np.log10(scales))
    return units


def round_to_scale(values: Array, scales: Array) -> Array:
    """Round each value at the leading digit of its scale. A scale of 0 leaves it unchanged."""
    units = get_decimal_unit(np.where(scales > 0, scales, 1))
    return np.where(scales > 0, np.round(values / units) * units, values)


def round_outward(low: float, high: float) -> tuple[float, float]:
    """Return bounds strictly outside [low, high], at the second digit of its length."""
    length = max(high - low, 1e-9 * abs(high)) if high > low else abs(high) or 1.0
    unit = float(get_decimal_unit(np.array(length))) / 10
    # The margin covers the rounding error of a bound that is a multiple of `unit`.
    steps = np.floor(low / unit - 1e-3), np.ceil(high / unit + 1e-3)
    return float(f"{steps[0] * unit:.15g}"), float(f"{steps[1] * unit:.15g}")
