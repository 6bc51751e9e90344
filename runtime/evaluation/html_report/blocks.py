"""A section and its blocks. `blocks.html` has a macro for each type of block."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmedge.runtime.html.plots import Plot


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    is_wide: bool = False  # Whether it spans both columns of the page.
    is_collapsed: bool = False


@dataclass(frozen=True)
class ScoreCard:
    title: str
    value: str
    detail: str
    # Positions on a bar, from 0 to 1.
    position: float | None = None
    interval: tuple[float, float] | None = None
    is_baseline: bool = False


@dataclass(frozen=True)
class ConfusionMatrix:
    title: str
    row_names: Sequence[str]
    column_names: Sequence[str]
    counts: Sequence[Sequence[int]]  # Actual by predicted.
    row_totals: Sequence[int]


@dataclass(frozen=True)
class Bar:
    name: str
    row_count: int
    value: str
    length: float  # From 0 to 1.
    is_highlighted: bool


@dataclass(frozen=True)
class BarChart:
    title: str
    value_title: str
    bars: Sequence[Bar]
    reference: float  # The position of a line across the bars.


@dataclass(frozen=True)
class RowCard:
    row_number: int
    outcome: Sequence[tuple[str, str]]  # Names and values, such as ("actual", "cat").
    thumbnails: Sequence[tuple[str, str]]  # Alternative texts and data URLs.
    texts: Sequence[tuple[str, str]]  # Column names and cells.
    cells: Sequence[tuple[str, str]]
    omitted_column_count: int


type Block = Plot | Table | ScoreCard | ConfusionMatrix | BarChart | RowCard


@dataclass(frozen=True)
class Section:
    """Every string of a section and its blocks is plain text, which the template escapes."""

    title: str
    summary: str
    blocks: Sequence[Block]
