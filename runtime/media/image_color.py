"""Converting an image of any mode and color profile to 8-bit sRGB, as a viewer displays it."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

from mmedge.runtime.arrays import Array
from mmedge.runtime.errors import CellError

type LevelRange = tuple[float, float]  # The pixel values of black and white.

_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}  # Every other mode is RGB.
_MAX_SRGB_DEVIATION = 2  # In 8-bit levels. The many published sRGB profiles differ by this much.
_MAX_OUTLIER_FRACTION = 0.01  # Hot pixels and annotations are clipped.
# The overshoot of bicubic resampling, as a fraction of the range. For a fitted range the margin is
# wider, since a new image may be brighter than any in training.
_OVERSHOOT, _FITTED_MARGIN = 0.25, 3.0
_MAX_STANDARDIZED_LEVEL = 8


def is_high_bit_depth(image: Image.Image) -> bool:
    """Whether it has more than 8 bits per pixel, which Pillow's `convert` would clip to white."""
    return image.mode[0] in "IF"


def convert_to_srgb(image: Image.Image, fitted_range: LevelRange | None = None) -> Image.Image:
    """Transparency is composited on white. `image` is not modified, and may be returned."""
    profile = image.info.get("icc_profile")
    if is_high_bit_depth(image):
        image = _quantize_levels(image, fitted_range)
    alpha = None
    if image.has_transparency_data:
        alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    mode = _PROFILE_MODES.get(image.mode, "RGB")
    if isinstance(profile, bytes) and (transform := _build_srgb_transform(profile, mode)):
        image = transform.apply((alpha or image).convert(mode))
    elif alpha:
        image = alpha
    if alpha:
        foreground, image = image, Image.new("RGB", image.size, "white")
        image.paste(foreground, mask=alpha)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for sRGB itself, and for a profile that is malformed or not for `mode`."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = bytes(np.ravel([*product(range(0, 256, 51), repeat=len(mode))]).tolist())
    grid = Image.frombytes(mode, (len(levels) // len(mode), 1), levels)
    deviations = np.asarray(transform.apply(grid), int) - np.asarray(grid.convert("RGB"))
    return transform if np.abs(deviations).max() > _MAX_SRGB_DEVIATION else None


def _quantize_levels(image: Image.Image, fitted_range: LevelRange | None) -> Image.Image:
    levels = np.nan_to_num(np.asarray(image, np.float32))
    black, white = fitted_range or (0, _infer_white_level(image.mode, levels))
    margin = (white - black) * (_FITTED_MARGIN if fitted_range else _OVERSHOOT)
    outlier_fraction = ((levels < black - margin) | (levels > white + margin)).mean()
    peak = float(levels.max())
    if fitted_range:  # Floats from 0 to 1, for a model of integers.
        is_black = image.mode == "F" and 0 < peak <= 1 and white >= 255
    else:  # 8-bit values in a 16-bit mode.
        is_black = 0 < peak <= 255 and white == 65535
    if is_black or outlier_fraction > _MAX_OUTLIER_FRACTION:
        raise CellError(
            f"its pixels range from {levels.min():g} to {peak:g}; expected {black:g} to {white:g}"
            + ("" if fitted_range else ", or uint8 from 0 to 255")
        )
    levels = levels.clip(black, white)
    return Image.fromarray(((levels - black) * (255 / (white - black))).round().astype(np.uint8))


def _infer_white_level(mode: str, levels: Array) -> int:
    """A 16-bit mode implies its range. Floats and 32-bit integers range to 1, 255 or 65535."""
    peak = float(levels.max())
    if mode.startswith("I;16") or peak > 255 * (1 + _OVERSHOOT):
        return 65535
    return 1 if mode == "F" and peak <= _MAX_STANDARDIZED_LEVEL else 255
