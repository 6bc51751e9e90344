import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from mmedge.runtime.errors import CellError
from mmedge.runtime.media.image_decoding import parse_image_cell
from mmedge.runtime.preprocessing.image import ImageRecipe
from tests.support.media_files import encode_image, prepare_cells

RECIPE = ImageRecipe(column="c", size=16, patch=8, resample=Image.Resampling.NEAREST)
GRAY = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOR = np.dstack([GRAY, GRAY.T, 255 - GRAY])
SIDEWAYS_IMAGE = Image.fromarray(GRAY).rotate(90)  # Upright with the orientation 6.
ORIENTATION_ENTRY = (274, 3, 1, b"\6\0")
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def decode_cell(cell, recipe=RECIPE):
    return recipe.decode_image(parse_image_cell(cell, Path()))


def encode_exif(*entries):
    """Each entry is a tag, a type, a count, and a value or its offset."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def encode_png_chunk(chunk_type, payload, checksum=None):
    checksum = checksum or zlib.crc32(chunk_type + payload)
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", checksum)


def encode_long_xmp(suffix=b""):
    return b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * 1_100_000 + suffix)


@pytest.mark.parametrize(
    "file",
    [
        encode_image(Image.fromarray(GRAY).convert("P")),
        encode_image(Image.fromarray(GRAY).convert("CMYK"), "TIFF"),
        encode_image(Image.fromarray(GRAY.astype(np.uint16) * 257)),
        encode_image(Image.fromarray(GRAY / np.float32(255)), "TIFF"),
        encode_image(Image.fromarray(GRAY.astype(np.int32)), "TIFF"),
        encode_image(Image.fromarray(np.dstack([0 * GRAY] * 3 + [255 - GRAY]))),
        encode_image(Image.fromarray(np.dstack([0 * GRAY, 255 - GRAY]))),
    ],
    ids=["palette", "cmyk", "16-bit", "float", "32-bit", "alpha", "gray-alpha"],
)
def test_every_image_mode_decodes_to_the_displayed_pixels(file):
    assert (decode_cell(file) == GRAY[..., None]).all()


def test_a_fitted_range_rescales_12_bit_images():
    file = encode_image(Image.fromarray((GRAY / 255 * 4095).round().astype(np.uint16)))
    recipe = RECIPE.model_copy(update={"deep_range": (0, 4095)})
    assert (decode_cell(file, recipe)[..., 0] == GRAY).all()


def test_images_are_deduplicated_and_an_invalid_file_is_a_row_error(tmp_path):
    valid_file = encode_image(Image.fromarray(GRAY))
    cells = [valid_file[:45], valid_file, None, tmp_path / "missing.png", valid_file]
    prepared = prepare_cells(RECIPE, *cells)
    assert prepared.index.tolist() == [0, 1, 0, 0, 1] and sorted(prepared.errors) == [0, 3]
    assert [bucket["pixels"].shape for bucket in prepared.buckets] == [(1, 16, 16, 3)]


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "HEIF"])
def test_orientation_is_applied_once_from_a_file_and_a_pil_image(file_format):
    for orientation in (2, 6, 7) if file_format in ("AVIF", "HEIF") else range(1, 9):
        image = Image.fromarray(COLOR)
        (exif := image.getexif())[274] = orientation
        expected = np.asarray(ImageOps.exif_transpose(image))
        if file_format == "HEIF":  # Without the plugin, which the decoder must register itself.
            file = io.BytesIO()
            pillow_heif.encode("RGB", image.size, image.tobytes(), file, exif=exif.tobytes())
            content = file.getvalue()
        else:
            content = encode_image(image, file_format, exif=exif, speed=10)
        assert np.abs(decode_cell(content) - expected.astype(int)).mean() < 8
        assert (decode_cell(Image.open(io.BytesIO(content))) == decode_cell(content)).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entries",
    [
        [ORIENTATION_ENTRY, (282, 2, 3, b"72")],
        [(271, 2, 99, b"\xff\xff"), ORIENTATION_ENTRY],
        [ORIENTATION_ENTRY, (34665, 4, 1, b"\xff\xff")],
        [(274, 2, 2, b"6")],
    ],
    ids=["text-resolution", "wrong-offset", "wrong-ifd-offset", "text-orientation"],
)
def test_malformed_exif_keeps_the_picture_and_its_orientation(entries, file_format):
    content = encode_image(SIDEWAYS_IMAGE, file_format, exif=encode_exif(*entries), quality=95)
    for cell in (content, Image.open(io.BytesIO(content))):
        assert np.abs(decode_cell(cell)[..., 0] - GRAY.astype(int)).max() < 8


@pytest.mark.parametrize("offset", [33, -12], ids=["before-pixels", "after-pixels"])
@pytest.mark.parametrize(
    ("chunk", "has_exif"),
    [
        (encode_png_chunk(b"iTXt", encode_long_xmp()), True),
        (encode_png_chunk(b"iTXt", encode_long_xmp(b'tiff:Orientation="6"')), False),
        (encode_png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(1_100_000))), True),
        (encode_png_chunk(b"tEXt", b"Author\0a", checksum=1), True),
        (encode_png_chunk(b"pHYs", b"\0"), True),
        (encode_png_chunk(b"gAMA", b""), True),
        (encode_png_chunk(b"iCCP", b"name\0\7"), True),
    ],
    ids=["long-xmp", "xmp-orientation", "long-text", "crc", "phys", "gamma", "profile"],
)
def test_invalid_png_metadata_keeps_the_picture_and_its_orientation(chunk, has_exif, offset):
    content = encode_image(SIDEWAYS_IMAGE, exif=encode_exif(ORIENTATION_ENTRY) if has_exif else b"")
    assert (decode_cell(content[:offset] + chunk + content[offset:])[..., 0] == GRAY).all()


@pytest.mark.parametrize(
    ("marker", "payload"),
    [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\08BIM\3\xed")],
)
def test_truncated_jpeg_metadata_keeps_the_picture_and_its_orientation(marker, payload):
    content = encode_image(SIDEWAYS_IMAGE, "JPEG", exif=encode_exif(ORIENTATION_ENTRY))
    segment = struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
    assert (decode_cell(content[:2] + segment + content[2:]) == decode_cell(content)).all()


@pytest.mark.parametrize(("mode", "file_format"), [("RGB", "TIFF"), ("RGBA", "PNG"), ("P", "PNG")])
def test_color_profile_is_applied(mode, file_format):
    # With its red and blue primaries exchanged, sRGB describes BGR pixels.
    bgr_profile = SRGB_PROFILE.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ")
    bgr_profile = bgr_profile.replace(b"temp", b"bXYZ")
    image, expected = Image.fromarray(COLOR).convert(mode), COLOR[..., ::-1].astype(int)
    if mode == "P":
        expected = np.asarray(image.convert("RGB"), int)[..., ::-1]
    if mode == "RGBA":
        image.putpixel((0, 0), (9, 9, 9, 0))
        expected[0, 0] = 255
    content = encode_image(image, file_format, icc_profile=bgr_profile)
    for cell in (content, Image.open(io.BytesIO(content))):
        assert np.abs(decode_cell(cell) - expected).max() <= 1


def test_gray_profile_is_applied():
    linear_profile = (SRGB_PROFILE[:16] + b"GRAY" + SRGB_PROFILE[20:]).replace(b"rTRC", b"kTRC")
    curve_offset = linear_profile.index(b"para")
    linear_profile = bytearray(linear_profile)
    linear_profile[curve_offset : curve_offset + 12] = b"curv" + bytes(8)  # The identity.
    content = encode_image(Image.fromarray(GRAY), icc_profile=bytes(linear_profile))
    expected = 255 * (1.055 * (GRAY / 255) ** (1 / 2.4) - 0.055)
    assert np.abs(decode_cell(content)[..., 1] - expected)[1:].max() < 2


@pytest.mark.parametrize(
    ("pixels", "profile"),
    [(COLOR, SRGB_PROFILE), (COLOR, SRGB_PROFILE[:200]), (GRAY, SRGB_PROFILE)],
    ids=["srgb", "truncated", "another-mode"],
)
def test_srgb_or_unusable_profile_changes_no_pixel(pixels, profile):
    content = encode_image(Image.fromarray(pixels), icc_profile=profile)
    assert (decode_cell(content) == np.atleast_3d(pixels)).all()


def test_array_may_have_its_channels_first_or_last():
    assert (decode_cell(COLOR.transpose(2, 0, 1)) == COLOR).all()
    for pixels in (GRAY[None], GRAY[..., None], (GRAY * np.uint16(257)).astype(">u2")):
        assert (decode_cell(pixels) == GRAY[..., None]).all()


def test_float_image_may_overshoot_its_range():
    levels = GRAY / np.float32(255)
    levels[-1, -1] = 1.1
    assert (decode_cell(Image.fromarray(levels))[..., 0] == GRAY).all()


@pytest.mark.parametrize(
    ("cell", "fitted_range", "expected_range"),
    [
        (COLOR / 255, None, "0 to 255"),
        (COLOR.astype(np.float32), None, "0 to 255"),
        (COLOR.astype(np.int64), None, "0 to 255"),
        (GRAY.astype(np.uint16), None, "0 to 65535"),
        (Image.fromarray(GRAY / np.float32(64) - 2), None, "0 to 1"),
        (Image.fromarray(GRAY.astype(np.float32)), (0, 1), "0 to 1"),
        (Image.fromarray(GRAY / np.float32(255)), (0, 255), "0 to 255"),
        (GRAY * np.uint16(257), (0, 4095), "0 to 4095"),
    ],
    ids=range(8),
)
def test_pixels_on_another_scale_are_an_error_that_names_the_range(
    cell, fitted_range, expected_range
):
    with pytest.raises(CellError, match=rf"expected .*{expected_range}\b"):
        decode_cell(cell, RECIPE.model_copy(update={"deep_range": fitted_range}))


def test_closed_pil_image_fails_only_its_row():
    with Image.open(io.BytesIO(encode_image(Image.fromarray(GRAY)))) as closed_image:
        pass
    cells = [parse_image_cell(cell, None) for cell in (closed_image, GRAY)]
    assert list(prepare_cells(RECIPE, *cells).errors) == [0]
