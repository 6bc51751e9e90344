"""The specification of a model's input columns."""

from typing import Literal

from mmedge.runtime.bundle.record import Record
from mmedge.runtime.tables.date_parsing import DateOrder
from mmedge.runtime.tables.number_parsing import DecimalMark

ColumnKind = Literal[
    "text", "image", "audio", "video", "signal", "number", "category", "date", "language"
]
MEDIA_KINDS: tuple[ColumnKind, ...] = ("image", "audio", "video", "signal")

# The prefix and the suffix that turn an id into a file path, such as ("images/", ".jpg").
PathTemplate = tuple[str, str]


class ColumnSpec(Record):
    name: str
    kind: ColumnKind
    match_case: bool = False  # Whether `a` and `A` are different categories.
    path: PathTemplate | None = None
    optional: bool = False  # If a table lacks the column, all its cells are read as missing.
    # The training table's conventions, used when the input table's values are ambiguous.
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    unit: str | None = None  # A number with another unit is an error.
    ignores_percent_sign: bool = False  # Whether 50% is 50 rather than 0.5.
    is_boolean: bool = False  # Whether all spellings of true, and of false, are one value.
    has_time_zone: bool | None = None  # None if the training values were mixed.
