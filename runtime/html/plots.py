"""The data of the `plot` macro in `macros.html`, and axes with ticks at round numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

_SUFFIXES = (1e15, 1, ""), (1e12, 1e12, "T"), (1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")
_MAX_LOG_TICKS = 8
_MAX_OFFSET_RATIO = 1000  # Of the first tick to the range. Beyond it, labels are too long to fit.


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]  # The first and last are the limits.
    is_log: bool = False
    offset: float = 0.0  # Subtracted from the ticks' labels.

    def normalize(self, value: float) -> float:
        """The position of `value` on the axis, from 0 to 1."""
        low, position, high = map(
            math.log if self.is_log else float, (self.ticks[0], value, self.ticks[-1])
        )
        return (position - low) / (high - low) if high > low else 0.5

    def format_title(self) -> str:
        return f"{self.title}, relative to {self.offset:,.15g}" if self.offset else self.title

    def format_tick(self, tick: float) -> str:
        value = tick - self.offset
        for minimum, divisor, suffix in _SUFFIXES:
            if abs(value) >= minimum:
                return f"{value / divisor:.6g}{suffix}"
        return f"{value:,.{3 if self.offset else 6}g}" if abs(value) < 100 else f"{value:,.6g}"


def build_linear_axis(title: str, values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    min_step = (high - low or abs(high) or 1) / 5
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next((f * magnitude for f in (1, 2, 5) if f * magnitude >= min_step), 10 * magnitude)
    first = math.floor(low / step)
    ticks = [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]
    has_offset = abs(ticks[0]) > _MAX_OFFSET_RATIO * (ticks[-1] - ticks[0])
    return Axis(title, ticks, offset=ticks[0] if has_offset else 0)


def build_log_axis(title: str, values: Sequence[float]) -> Axis:
    low, high = min(values), max(values)
    first_power, last_power = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last_power - first_power + 1) / _MAX_LOG_TICKS)
    powers = range(first_power - stride, last_power + 2 * stride, stride)
    factors = (1,) if high > 100 * low else (1, 2, 5)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    first, last = max(m for m in ticks if m <= low), min(m for m in ticks if m >= high)
    return Axis(title, [tick for tick in ticks if first <= tick <= last], is_log=True)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tooltip: str = ""  # Only a point with a tooltip gets a marker.
    interval: tuple[float, float] | None = None  # The limits of an error bar.
    is_marked: bool = False


@dataclass(frozen=True)
class Series:
    name: str  # If empty, the series is not in the legend.
    points: Sequence[Point]
    color: int | Literal["reference"] = 0
    # "markers" draws no line, "scatter" a translucent dot per point, and "area" a filled polygon.
    style: Literal["solid", "dashed", "markers", "scatter", "area"] = "solid"


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    series: Sequence[Series]
    title: str = ""
