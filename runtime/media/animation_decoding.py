"""Decoding evenly spaced frames of an animated GIF, PNG, WebP or AVIF image."""

from collections.abc import Iterator
from itertools import accumulate

from PIL import Image

from mmedge.runtime.media.frame_sampling import select_frame_indices
from mmedge.runtime.media.image_color import convert_to_srgb
from mmedge.runtime.media.image_decoding import open_image
from mmedge.runtime.media.image_metadata import apply_orientation
from mmedge.runtime.media.references import Media

# The further frames of other formats are pages, depth maps or previews.
_ANIMATION_FORMATS = "GIF", "PNG", "WEBP", "AVIF"
_MAX_TOTAL_PIXELS = 1 << 32  # Every frame is decoded, because each is drawn on the previous one.
# Browsers and FFmpeg display a frame of up to 10 ms for 100 ms.
_MAX_IGNORED_DURATION_MS, _DEFAULT_DURATION_MS = 10, 100


def is_animation(image: Image.Image) -> bool:
    return image.format in _ANIMATION_FORMATS and getattr(image, "is_animated", False)


def read_animation_frames(media: Media, frame_count: int) -> Iterator[Image.Image]:
    """Yield the frame at the middle of each of `frame_count` equal intervals, upright in sRGB."""
    with open_image(media, min_side=1) as image:
        initial_index = image.tell()
        # An APNG can begin with an image that only a viewer of still PNGs displays.
        indices = range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1))
        if (pixel_count := len(indices) * image.width * image.height) > _MAX_TOTAL_PIXELS:
            raise ValueError(
                f"its frames have {pixel_count:,} pixels, and the limit is {_MAX_TOTAL_PIXELS:,}"
            )
        try:
            yield from _sample_frames(image, indices, frame_count)
        finally:
            image.seek(initial_index)  # It may be the caller's image.


def _sample_frames(image: Image.Image, indices: range, count: int) -> Iterator[Image.Image]:
    """Durations are known only after decoding, so a variable frame rate needs a second pass."""

    def render_frame(position: int) -> Image.Image:
        image.seek(indices[position])
        return convert_to_srgb(apply_orientation(image)).copy()

    likely_positions = select_frame_indices(range(len(indices)), len(indices), count)
    frames, durations = {}, []
    for position, index in enumerate(indices):
        durations.append(_read_duration(image, index))
        if position in likely_positions:
            frames[position] = render_frame(position)
    *start_times, end_time = accumulate(durations, initial=0.0)
    for position in select_frame_indices(start_times, end_time, count):
        yield frames.get(position) or render_frame(position)


def _read_duration(image: Image.Image, frame_index: int) -> float:
    image.seek(frame_index)
    image.load()  # WebP and AVIF have the duration only after this.
    duration = float(image.info.get("duration", 0))
    return duration if duration > _MAX_IGNORED_DURATION_MS else _DEFAULT_DURATION_MS
