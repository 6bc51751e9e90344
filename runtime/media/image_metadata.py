"""Image metadata that is malformed or oversized, which viewers skip and Pillow does not."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from PIL import ExifTags, Image, PngImagePlugin

_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_SIGNATURE, _JPEG_SIGNATURE = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_METADATA_CHUNKS = b"cHRM", b"gAMA", b"iCCP", b"iTXt", b"pHYs", b"sRGB", b"tEXt", b"zTXt"
_PNG_PIXEL_CHUNKS = b"tRNS", b"acTL", b"fcTL", b"fdAT"  # Ancillary, but they affect the picture.
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(="|>)[1-8]')
_JPEG_APP0, _JPEG_PHOTOSHOP_APP, _JPEG_START_OF_SCAN = 0xE0, 0xED, 0xDA
_MIN_JPEG_APP_LENGTH = 18  # A complete JFIF or ICC header, with its marker.
_MIN_JPEG_ADOBE_LENGTH = 16


def apply_orientation(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this does not serialize the other tags, which can fail."""
    try:
        orientation = int(image.getexif()[ExifTags.Base.Orientation])
    except Exception:  # There is no such tag. On malformed EXIF, Pillow can raise anything.
        orientation = _scan_exif_orientation(image.info.get("exif"))
    transpose = _ORIENTATION_TRANSPOSES.get(orientation)
    return image if transpose is None else image.transpose(transpose)


def _scan_exif_orientation(exif: object) -> int:
    """Pillow stops reading at a tag with a wrong offset, such as Make, which precedes this one."""
    if isinstance(exif, bytes):
        tiff = exif.removeprefix(b"Exif\0\0")
        byte_order = "<" if tiff.startswith(b"II") else ">"
        with suppress(struct.error):
            (offset,) = struct.unpack_from(byte_order + "I", tiff, 4)
            (entry_count,) = struct.unpack_from(byte_order + "H", tiff, offset)
            for position in range(offset + 2, offset + 2 + 12 * entry_count, 12):
                tag, _, _, value = struct.unpack_from(byte_order + "HHIH", tiff, position)
                if tag == ExifTags.Base.Orientation:
                    return int(value)
    return 1


def strip_invalid_metadata(file: IO[bytes]) -> bytes | None:
    """Return a PNG or JPEG file without the metadata that Pillow rejects, or None if unchanged."""
    file.seek(0)
    header = file.read(len(_PNG_SIGNATURE))
    if not header.startswith((_PNG_SIGNATURE, _JPEG_SIGNATURE)):
        return None
    content = header + file.read()
    filter_parts = _filter_png_chunks if header == _PNG_SIGNATURE else _filter_jpeg_segments
    stripped = b"".join(filter_parts(content))
    return None if stripped == content else stripped


def _filter_png_chunks(content: bytes) -> Iterator[bytes]:
    yield _PNG_SIGNATURE
    position, has_xmp = len(_PNG_SIGNATURE), False
    while position < len(content):
        length = int.from_bytes(content[position : position + 4])
        chunk = content[position : position + length + 12]
        position += len(chunk)
        chunk_type, payload = chunk[4:8], chunk[8:-4]
        if not chunk_type[:1].islower() or chunk_type in _PNG_PIXEL_CHUNKS:
            yield chunk
        elif payload.startswith(_XMP_KEYWORD) and not has_xmp:
            has_xmp = True
            yield _encode_png_chunk(b"tEXt", _XMP_KEYWORD + _find_xmp_orientation(payload))
        elif chunk_type == b"eXIf" or _is_valid_png_metadata(chunk_type, payload):
            yield _encode_png_chunk(chunk_type, payload)  # Corrects a wrong CRC.


def _is_valid_png_metadata(chunk_type: bytes, payload: bytes) -> bool:
    if chunk_type in _PNG_METADATA_CHUNKS:
        with suppress(Exception):
            PngImagePlugin.PngStream(io.BytesIO(payload)).call(chunk_type, 0, len(payload))
            return True
    return False


def _find_xmp_orientation(payload: bytes) -> bytes:
    """`payload` is that of an iTXt chunk, compressed or not."""
    text = payload.removeprefix(_XMP_KEYWORD)
    if text[:1] == b"\1":
        with suppress(zlib.error):
            compressed = text[2:].split(b"\0", 2)[-1]  # After the language and translated keyword.
            text = zlib.decompressobj().decompress(compressed, PngImagePlugin.MAX_TEXT_MEMORY)
    return match[0] if (match := _XMP_ORIENTATION.search(text)) else b""


def _encode_png_chunk(chunk_type: bytes, payload: bytes) -> bytes:
    checksum = zlib.crc32(chunk_type + payload)
    return len(payload).to_bytes(4) + chunk_type + payload + checksum.to_bytes(4)


def _filter_jpeg_segments(content: bytes) -> Iterator[bytes]:
    """Drop Photoshop's resources, and each application segment that ends inside its header."""
    yield _JPEG_SIGNATURE
    position = len(_JPEG_SIGNATURE)
    while len(header := content[position : position + 4]) == 4 and header[0] == 0xFF:
        marker = header[1]
        if marker in (_JPEG_START_OF_SCAN, 0xFF):
            break
        segment = content[position : position + 2 + int.from_bytes(header[2:])]
        position += len(segment)
        min_length = _MIN_JPEG_ADOBE_LENGTH if segment[4:9] == b"Adobe" else _MIN_JPEG_APP_LENGTH
        is_truncated = marker & 0xF0 == _JPEG_APP0 and len(segment) < min_length
        if marker != _JPEG_PHOTOSHOP_APP and not is_truncated:
            yield segment
    yield content[position:]
