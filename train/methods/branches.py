"""The recipes of text and media columns, with their pretrained encoders."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from PIL import Image

from mmedge.runtime.bundle.data_splits import TRAIN
from mmedge.runtime.bundle.spec import Branch, Recipe
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.preprocessing.image import ImageRecipe
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.runtime.row_warnings import WarningCause
from mmedge.runtime.tables.columns import MEDIA_KINDS, ColumnSpec
from mmedge.runtime.tables.row_batch import RowBatch, iter_row_batches, select_rows
from mmedge.train.data.dataset import Dataset
from mmedge.train.data.media_fitting import fit_audio_recipe, fit_pixel_range, fit_signal_recipe
from mmedge.train.encoders.custom_modules import has_custom_encoder
from mmedge.train.encoders.families.base import PreprocessingOptions
from mmedge.train.encoders.loading import PinnedModel, SourcePin, load_pretrained
from mmedge.train.encoders.text_defaults import select_text_encoder
from mmedge.train.trainer.settings import MethodSettings

log = logging.getLogger(__name__)

_MAX_UPSCALE, _MIN_IMAGE_SIZE = 3.5, 64  # Upscaling a small image further only adds latency.
_TEXT_SAMPLE_SIZE = 10_000
_MAX_CLASS_COUNT = 2000  # For the methods whose weights grow faster than the class count.

# A model's branches, and the pretrained encoders by branch name.
type BranchLayout = tuple[list[Branch], dict[str, PinnedModel]]


@dataclass(frozen=True)
class BranchSource:
    name: str
    modality: str
    recipe: Recipe
    encoder: PinnedModel | None


def check_class_count(data: Dataset, method: str) -> int:
    """Return the class count, if `method` supports that many."""
    class_count = data.label.output_width if data.label else 0
    if class_count > _MAX_CLASS_COUNT:
        raise MmedgeError(
            f"The label has {class_count:,} classes. {method} supports up to {_MAX_CLASS_COUNT:,}."
        )
    return class_count


def get_pretrained_encoders(sources: Sequence[BranchSource]) -> dict[str, PinnedModel]:
    return {source.name: source.encoder for source in sources if source.encoder}


def build_text_sources(
    data: Dataset, settings: MethodSettings, directory: Path, concatenate: bool = True
) -> Iterator[BranchSource]:
    """Yield one source for all text columns if `concatenate`, or else one per column."""
    if not (names := data.get_column_names("text")):
        return
    text_rows = RowBatch(data.rows.row_count, {name: data.rows.columns[name] for name in names})
    training_rows = data.get_split_indices(TRAIN)
    sample = select_rows(text_rows, training_rows[:: 1 + len(training_rows) // _TEXT_SAMPLE_SIZE])
    pin = SourcePin(source=settings.text_encoder or select_text_encoder(sample))
    for i, columns in enumerate([names] if concatenate else [[name] for name in names]):
        encoder = load_pretrained(pin, "text")
        options = PreprocessingOptions(columns, directory, settings.max_tokens, sample)
        recipe = encoder.build_preprocessor(options)
        assert isinstance(recipe, TextRecipe)
        _log_text_warnings(recipe, directory, text_rows)
        is_custom = has_custom_encoder(columns, settings)
        yield BranchSource(
            "text" if concatenate else f"text{i}", "text", recipe, None if is_custom else encoder
        )


def _log_text_warnings(recipe: TextRecipe, directory: Path, rows: RowBatch) -> None:
    preprocessor, counts = recipe.load_preprocessor(directory), Counter[WarningCause]()
    for batch in iter_row_batches(rows, 4096):
        warnings = preprocessor.prepare_inputs(batch, SINGLE_BUCKET).warnings
        flagged = {(row, key.cause) for key, indices in warnings.items() for row in indices}
        counts.update(cause for _, cause in flagged)
    log.info(
        f"{counts[WarningCause.TRUNCATED]:,} of {rows.row_count:,} rows had their text truncated "
        f"to {recipe.max_tokens} tokens (--max-tokens)."
    )
    if unreadable_count := counts[WarningCause.UNREADABLE]:
        log.warning(
            f"{unreadable_count:,} of {rows.row_count:,} rows have text that is unreadable to the "
            "encoder (--text-encoder)."
        )


def build_media_sources(data: Dataset, settings: MethodSettings) -> Iterator[BranchSource]:
    """Yield one source per media column."""
    for kind in MEDIA_KINDS:
        columns = [column for column in data.columns if column.kind == kind]
        for i, column in enumerate(columns):
            modality = kind if len(columns) == 1 else f"{kind}: {column.name}"
            yield BranchSource(f"{kind}{i}", modality, *_fit_media_recipe(column, data, settings))


def _fit_media_recipe(
    column: ColumnSpec, data: Dataset, settings: MethodSettings
) -> tuple[Recipe, PinnedModel | None]:
    name, is_custom = column.name, has_custom_encoder([column.name], settings)
    if column.kind == "signal":
        return fit_signal_recipe(data, name, is_custom), None
    if column.kind == "audio":
        if is_custom or not settings.audio_encoder:
            return fit_audio_recipe(data, name, is_custom), None
        encoder = load_pretrained(SourcePin(source=settings.audio_encoder), "audio")
        return encoder.build_preprocessor(PreprocessingOptions([name])), encoder
    kind: Literal["image", "video"] = "video" if column.kind == "video" else "image"
    if is_custom:
        size, bicubic = settings.image_size or 224, Image.Resampling.BICUBIC
        recipe = ImageRecipe(
            kind=kind, column=name, size=size, patch=min(size, 16), resample=bicubic
        )
        return fit_pixel_range(recipe, data), None
    encoder = load_pretrained(SourcePin(source=settings.image_encoder), kind)
    recipe = _fit_image_recipe(encoder, name, data, settings)
    return fit_pixel_range(recipe.model_copy(update={"kind": kind}), data), encoder


def _fit_image_recipe(
    encoder: PinnedModel, name: str, data: Dataset, settings: MethodSettings
) -> ImageRecipe:
    """In the edge preset without --image-size, limit how far small images are upscaled."""
    options = PreprocessingOptions(
        [name], image_size=settings.image_size, center_crop=settings.crop
    )
    recipe = encoder.build_preprocessor(options)
    assert isinstance(recipe, ImageRecipe)
    sides = [
        data.media_info[cell].longer_side or recipe.size for cell in data.rows.columns[name] if cell
    ]
    max_size = max(_MIN_IMAGE_SIZE, int(_MAX_UPSCALE * max(sides, default=recipe.size)))
    if settings.preset != "edge" or settings.image_size or max_size >= recipe.size:
        return recipe
    limited = encoder.build_preprocessor(replace(options, max_image_size=max_size))
    assert isinstance(limited, ImageRecipe)
    if limited.size < recipe.size:
        log.info(
            f"The images of {name!r} are small, so the input size is {limited.size} pixels "
            "(--image-size)."
        )
    return limited
