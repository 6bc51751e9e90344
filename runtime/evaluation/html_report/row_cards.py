"""Rows of the table as cards of bounded size: thumbnails, texts and other cells."""

import base64
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from mmedge.runtime.errors import CellError
from mmedge.runtime.evaluation.html_report.blocks import RowCard
from mmedge.runtime.evaluation.html_report.formatting import format_name, format_text
from mmedge.runtime.evaluation.html_report.report_data import ReportData
from mmedge.runtime.media.image_color import LevelRange, convert_to_srgb
from mmedge.runtime.media.image_decoding import open_image
from mmedge.runtime.media.image_metadata import apply_orientation
from mmedge.runtime.media.references import Media
from mmedge.runtime.media.video_decoding import detect_image_type, read_video_frames
from mmedge.runtime.tables.columns import MEDIA_KINDS, ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch
from mmedge.runtime.tables.value_parsing import is_empty

_THUMBNAIL_SIDE, _MAX_TEXT_LENGTH = 224, 600
# The kinds of column in each part of a card, and the number of columns that the part shows.
_PICTURE_KINDS = "image", "video"
_COLUMN_LIMITS = (
    (_PICTURE_KINDS, 3),
    (("text",), 4),
    (("audio", "signal", "category", "language", "number", "date"), 16),
)

type Outcome = Sequence[tuple[str, str]]


def build_row_cards(data: ReportData, outcomes: Mapping[int, Outcome]) -> list[RowCard]:
    """`outcomes` is by the row's index in the table, and gives the order of the cards."""
    columns = [
        column
        for kinds, limit in _COLUMN_LIMITS
        for column in [column for column in data.columns if column.kind in kinds][:limit]
    ]
    row_indices, cards = sorted(outcomes), dict[int, RowCard]()
    for raw_batch, batch in data.read_rows(columns, np.array(row_indices)):
        for position in range(batch.row_count):
            row_index = row_indices[len(cards)]
            cards[row_index] = RowCard(
                row_index + 1,
                outcomes[row_index],
                *_format_cells(data, columns, raw_batch, batch, position),
                omitted_column_count=len(data.columns) - len(columns),
            )
    return [cards[row_index] for row_index in outcomes]


def _format_cells(
    data: ReportData,
    columns: Sequence[ColumnSpec],
    raw_batch: RowBatch,
    batch: RowBatch,
    position: int,
) -> tuple[Outcome, Outcome, Outcome]:
    thumbnails, texts, cells = [], [], []
    for column in columns:
        name = format_name(column.name)
        if column.kind == "text":
            if text := batch.columns[column.name][position]:
                texts.append((name, format_text(text, _MAX_TEXT_LENGTH)))
        elif column.kind not in MEDIA_KINDS:
            if not is_empty(cell := raw_batch.columns[column.name][position]):
                cells.append((name, format_name(str(cell))))
        elif (media := batch.columns[column.name][position]) is not None:
            if isinstance(media, Path):  # Its directory may hold a user's name.
                cells.append((name, format_name(media.name)))
            if column.kind in _PICTURE_KINDS:
                with suppress(CellError):  # A cascade scores some rows without their images.
                    level_range = data.level_ranges.get(column.name)
                    thumbnails.append((name, _encode_thumbnail(media, column, level_range)))
    return thumbnails, texts, cells


def _encode_thumbnail(media: Media, column: ColumnSpec, level_range: LevelRange | None) -> str:
    """A data URL of the image, or of a video's middle frame, without the file's metadata."""
    if column.kind == "video" and detect_image_type(media) != "still":
        (frame,) = read_video_frames(media, 1)
        thumbnail = _reduce_image(frame)
    else:
        with open_image(media, _THUMBNAIL_SIDE) as image:
            thumbnail = _reduce_image(convert_to_srgb(apply_orientation(image), level_range))
    thumbnail.save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _reduce_image(image: Image.Image) -> Image.Image:
    scale = min(_THUMBNAIL_SIDE / max(image.size), 1)
    width, height = (max(round(side * scale), 1) for side in image.size)
    return Image.fromarray(np.asarray(image.resize((width, height), reducing_gap=2)))
