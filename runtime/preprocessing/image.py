"""An image or video column as square 8-bit RGB arrays, rendered as an image viewer would."""

import io
from itertools import batched, groupby
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from PIL import Image

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.record import Record
from mmedge.runtime.media.image_color import convert_to_srgb
from mmedge.runtime.media.image_decoding import open_image
from mmedge.runtime.media.image_metadata import apply_orientation
from mmedge.runtime.media.references import Media
from mmedge.runtime.media.video_decoding import detect_image_type, open_video, read_video_frames
from mmedge.runtime.preprocessing.buckets import (
    BucketLimit,
    PreparedBranch,
    decode_cells,
    remap_index,
)
from mmedge.runtime.tables.row_batch import RowBatch

VIDEO_FRAME_COUNT = 8


class ImageRecipe(Record):
    """Pixels stay uint8: the encoder's graph normalizes them."""

    kind: Literal["image", "video"] = "image"
    column: str
    size: int
    patch: int
    resample: int
    shortest_edge: int | None = None  # Resize to this and center-crop. With None, do not crop.
    # The black and white levels, if the training images had more than 8 bits per pixel.
    deep_range: tuple[float, float] | None = None

    @property
    def input_columns(self) -> list[str]:
        return [self.column]

    @property
    def patch_count(self) -> int:
        return (self.size // self.patch) ** 2

    def load_preprocessor(self, model_directory: Path) -> Self:
        return self

    def prepare_inputs(self, row_batch: RowBatch, limit: BucketLimit) -> PreparedBranch:
        decode = self.decode_image if self.kind == "image" else self._decode_video
        arrays, index, errors = decode_cells(self.column, row_batch.columns[self.column], decode)
        order, buckets = sorted(range(len(arrays)), key=lambda i: len(arrays[i])), []
        for length, group in groupby((arrays[i] for i in order), len):
            max_rows = limit.get_max_rows(
                self.patch_count * (length if self.kind == "video" else 1)
            )
            buckets += [{"pixels": np.stack(batch)} for batch in batched(group, max_rows)]
        return PreparedBranch(remap_index(index, order), buckets, errors)

    def find_header_errors(self, row_batch: RowBatch) -> dict[int, str]:
        """Errors by row from the file headers alone, for rows whose file may never be decoded."""

        def read_header(media: Media) -> None:
            is_image = self.kind == "image" or detect_image_type(media)
            with open_image(media) if is_image else open_video(media):
                pass

        cells = row_batch.columns[self.column]
        return decode_cells(self.column, cells, read_header, use_threads=False)[2]

    def _decode_video(self, media: Media) -> Array:
        """[frames, height, width, 3]. A still image is a video of one frame."""
        if detect_image_type(media) == "still":
            return self.decode_image(media)[None]
        return np.stack(
            [self._resize_and_crop(frame) for frame in read_video_frames(media, VIDEO_FRAME_COUNT)]
        )

    def decode_image(self, media: Media) -> Array:
        with open_image(media, self.shortest_edge or self.size) as image:
            return self._resize_and_crop(convert_to_srgb(apply_orientation(image), self.deep_range))

    def _resize_and_crop(self, image: Image.Image) -> Array:
        edge = self.shortest_edge or self.size
        if self.shortest_edge is None:
            return np.asarray(image.resize((edge, edge), self.resample))
        # Resizing only the crop box bounds the work for an extreme aspect ratio.
        width, height = (side * edge // min(image.size) for side in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        x_scale, y_scale = image.width / width, image.height / height
        right, bottom = (left + self.size) * x_scale, (top + self.size) * y_scale
        box = (left * x_scale, top * y_scale, min(right, image.width), min(bottom, image.height))
        return np.asarray(image.resize((self.size, self.size), self.resample, box))

    def generate_cells(self, rng: np.random.Generator, row_count: int) -> dict[str, list[Any]]:
        def generate_file() -> bytes:
            frame_count = VIDEO_FRAME_COUNT if self.kind == "video" else 1
            noise = rng.integers(256, size=(frame_count, 8, 8, 3), dtype=np.uint8)
            first_frame, *other_frames = (
                Image.fromarray(pixels).resize((self.size, self.size)) for pixels in noise
            )
            file, file_format = io.BytesIO(), "GIF" if other_frames else "JPEG"
            first_frame.save(
                file, file_format, save_all=bool(other_frames), append_images=other_frames
            )
            return file.getvalue()

        return {self.column: [generate_file() for _ in range(row_count)]}
