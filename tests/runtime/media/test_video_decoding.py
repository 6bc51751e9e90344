import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from mmedge.runtime.media.image_decoding import parse_image_cell
from mmedge.runtime.media.video_decoding import read_video_frames
from mmedge.runtime.preprocessing.image import ImageRecipe
from tests.support.birds import encode_audio, encode_png, synthesize_tone, write_video
from tests.support.media_files import encode_image, prepare_cells

VIDEO_RECIPE = ImageRecipe(kind="video", column="c", size=16, patch=8, resample=2)
# In tenths of a second, so that eight samples fall at 0.5 s, 1.5 s and so on.
VARIABLE_START_TIMES = [0, 1, 2, 3, 4, 6, 7, 8, 9, 12, 40, 41, 42, 58, 78, 79]
DISPLAYED_INDICES = [4, 9, 9, 9, 12, 12, 13, 13]


def make_frame(frame_index):
    """Each column of blocks encodes one bit of the frame index."""
    bits = (frame_index >> np.arange(16) & 1).astype(np.uint8)
    return np.tile((255 * bits).repeat(16)[None, :, None], (16, 1, 3))


def read_frame_indices(media):
    (frames,) = prepare_cells(VIDEO_RECIPE, media).buckets[0]["pixels"]
    return ((frames[:, 8, :, 0] > 128) @ (1 << np.arange(16))).tolist()


def encode_video(frames, timestamps, container_format, codec, rate=10, configure=None):
    with av.open(file := io.BytesIO(), "w", container_format) as container:
        height, width, _ = frames[0].shape
        stream = container.add_stream(codec, rate, width=width, height=height)
        stream.codec_context.thread_count = 1
        if configure:
            configure(stream)
        for pixels, timestamp in zip(frames, timestamps, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "codec", "frame_count"),
    [
        ("a.mp4", "libx264", 480),
        ("a.mkv", "mpeg4", 480),
        ("a.avi", "mpeg4", 80),
        ("a.mp4", "mpeg4", 3),
    ],
)
def test_video_is_sampled_at_eight_evenly_spaced_frames(tmp_path, name, codec, frame_count):
    path = write_video(tmp_path / name, [make_frame(i) for i in range(frame_count)], codec)
    for cell in (path, path.read_bytes()):
        assert read_frame_indices(cell) == [int(frame_count * (i + 0.5) / 8) for i in range(8)]


def test_still_image_is_one_frame_and_playlist_is_rejected(tmp_path):
    write_video(tmp_path / "a.mp4", [np.zeros((16, 16, 3), np.uint8)] * 9)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    cells = (
        tmp_path / "a.mp4",
        encode_png(np.zeros((4, 4, 3), np.uint8)),
        tmp_path / "list.mp4",
        encode_audio(synthesize_tone(500), file_format="OGG"),
    )
    actual = prepare_cells(VIDEO_RECIPE, *cells)
    assert [bucket["pixels"].shape[1] for bucket in actual.buckets] == [1, 8]
    assert actual.index.tolist() == [2, 1, 0, 0] and sorted(actual.errors) == [2, 3]


@pytest.mark.parametrize(
    ("container_format", "codec"),
    [("mp4", "libx264"), ("matroska", "libx264"), ("mpegts", "libx264"), ("avi", "mpeg4")],
)
def test_variable_frame_rate_video_is_sampled_by_time(container_format, codec):
    frames = [*map(make_frame, range(16))]
    content = encode_video(frames, VARIABLE_START_TIMES, container_format, codec)
    assert read_frame_indices(content) == DISPLAYED_INDICES


def test_timestamps_rounded_to_milliseconds_select_the_frames_of_a_constant_rate():
    content = encode_video([*map(make_frame, range(32))], range(32), "matroska", "mpeg4", rate=60)
    assert read_frame_indices(content) == list(range(2, 32, 4))


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "AVIF"])
def test_animation_is_sampled_by_time_from_a_file_and_a_pil_image(file_format):
    first_frame, *other_frames = (Image.fromarray(make_frame(i)) for i in range(16))
    durations = (100 * np.diff([*VARIABLE_START_TIMES, 80])).tolist()
    content = encode_image(
        first_frame,
        file_format,
        save_all=True,
        append_images=other_frames,
        duration=durations,
        speed=10,
    )
    image = Image.open(io.BytesIO(content))
    for cell in (content, image):
        assert read_frame_indices(parse_image_cell(cell, Path())) == DISPLAYED_INDICES
    assert image.tell() == 0


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_rotates_and_mirrors_frames(degrees, is_mirrored):
    pixels = np.zeros((32, 48, 3), np.uint8)
    pixels[:16, :16] = 255
    content = encode_video(
        [pixels],
        [0],
        "mp4",
        "mpeg4",
        configure=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
    )
    expected = np.rot90(pixels, degrees // 90)
    (frame,) = read_video_frames(content, 1)
    np.testing.assert_allclose(frame, expected[:, ::-1] if is_mirrored else expected, atol=20)


def test_anamorphic_video_has_its_display_aspect_ratio():
    def set_wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    pixels = np.zeros((32, 32, 3), np.uint8)
    content = encode_video([pixels], [0], "mp4", "mpeg4", configure=set_wide_pixels)
    assert [frame.size for frame in read_video_frames(content, 1)] == [(48, 32)]
