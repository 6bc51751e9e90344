"""Decoding evenly spaced frames of a video, as a player displays them."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice, pairwise
from typing import Any, Literal, NamedTuple

from PIL import Image

from mmedge.runtime.errors import CellError
from mmedge.runtime.media.animation_decoding import is_animation, read_animation_frames
from mmedge.runtime.media.containers import MAX_FRAME_PIXELS, open_container, select_stream
from mmedge.runtime.media.frame_sampling import select_frame_indices
from mmedge.runtime.media.image_decoding import open_image
from mmedge.runtime.media.references import InMemoryImage, Media, open_media_file

MAX_HOURS, MAX_FRAMES = 12, 2_000_000
_SEEK_THRESHOLD_FRAMES = 48  # Over a longer distance, seeking is faster than decoding each frame.
_SEEKABLE_FORMATS = "mov", "matroska"  # The others can seek to between keyframes.
_MAX_PIXEL_ASPECT_RATIO = 4


class _Timeline(NamedTuple):
    start_times: list[int]  # By frame, in presentation order.
    end_time: int
    has_pts: bool  # Whether each start time is the `pts` of the decoded frame.


def detect_image_type(media: Media) -> Literal["still", "animation"] | None:
    """Return None if `media` is not an image."""
    with suppress(CellError), open_image(media) as image:
        if image.format != "MPEG":  # Pillow identifies this video format, and cannot decode it.
            return "animation" if is_animation(image) else "still"
    return "still" if isinstance(media, InMemoryImage) else None


@contextmanager
def open_video(media: Media) -> Iterator[Any]:
    """Yield the video stream."""
    with open_media_file(media, "a video") as file, open_container(file) as container:
        if (stream := select_stream(container, "video")) is None:
            raise ValueError("it has no video stream")
        if (hours := (container.duration or 0) / 1e6 / 3600) > MAX_HOURS:
            raise ValueError(f"its duration is {hours:,.1f} hours, and the limit is {MAX_HOURS}")
        stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        yield stream


def read_video_frames(media: Media, frame_count: int) -> Iterator[Image.Image]:
    """Yield the RGB frame at the middle of each of `frame_count` equal intervals of time."""
    if detect_image_type(media) == "animation":
        yield from read_animation_frames(media, frame_count)
        return
    with open_video(media) as stream:
        timeline = _read_timeline(stream)
    frame_indices = select_frame_indices(timeline.start_times, timeline.end_time, frame_count)
    with open_video(media) as stream:
        for frame in _decode_frames(stream, timeline, frame_indices):
            yield _render_frame(frame, stream.sample_aspect_ratio)


def _read_timeline(stream: Any) -> _Timeline:
    packets = (
        (packet.pts, packet.dts, packet.duration or 0)
        for packet in stream.container.demux(stream)
        if packet.size and not packet.is_discard
    )
    if not (timings := list(islice(packets, MAX_FRAMES + 1))):
        raise ValueError("it has no frame")
    if len(timings) > MAX_FRAMES:
        raise ValueError(f"it has more than the limit of {MAX_FRAMES:,} frames")
    decode_times = [dts for _, dts, _ in timings if dts is not None]
    is_continuous = all(earlier <= later for earlier, later in pairwise(decode_times))
    is_avi = stream.container.format.name == "avi"  # It stores only the decoding times.
    durations = {dts if is_avi else pts: duration for pts, dts, duration in timings}
    if None in durations or not is_continuous or len(durations) < 2:
        return _Timeline(list(range(len(timings))), len(timings), has_pts=False)
    start_times = sorted(dts if is_avi else pts for pts, dts, _ in timings)
    last_time = start_times[-1]
    end_time = last_time + durations[last_time]
    if stream.duration:
        end_time = min(end_time, (stream.start_time or 0) + stream.duration)
    if end_time <= last_time:  # With B-frames and a variable rate, both durations can be wrong.
        end_time = last_time + min(b - a for a, b in pairwise(start_times) if a < b)
    return _Timeline(start_times, end_time, has_pts=not is_avi)


def _decode_frames(stream: Any, timeline: _Timeline, frame_indices: list[int]) -> Iterator[Any]:
    """`frame_indices` is ascending. Past the last decodable frame, that frame is repeated."""
    container = stream.container
    is_seekable = timeline.has_pts and container.format.name.startswith(_SEEKABLE_FORMATS)
    frames, frame, current_index = container.decode(stream), None, -1
    for frame_index in frame_indices:
        start_time = timeline.start_times[frame_index]
        if is_seekable and frame_index - current_index > _SEEK_THRESHOLD_FRAMES:
            container.seek(start_time, stream=stream)
            frames = container.decode(stream)
        if not timeline.has_pts:
            for _ in range(frame_index - current_index):
                frame = next(frames, frame)
        elif frame is None or (frame.pts or 0) < start_time:
            for frame in frames:
                if (frame.pts or 0) >= start_time:
                    break
        if frame is None:
            raise ValueError("it has no frame")
        current_index = frame_index
        yield frame


def _get_display_matrix(frame: Any) -> tuple[int, ...] | None:
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` makes a reference cycle, which would hold the frame until a collection.
    side_data = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    return None if side_data is None else struct.unpack("9i", bytes(side_data))


def _render_frame(frame: Any, pixel_aspect_ratio: Any) -> Image.Image:
    image: Image.Image = frame.to_image(threads=1)
    ratio = float(pixel_aspect_ratio or 1)
    if ratio != 1 and max(ratio, 1 / ratio) <= _MAX_PIXEL_ASPECT_RATIO:
        image = image.resize((max(1, round(image.width * ratio)), image.height))
    if display_matrix := _get_display_matrix(frame):
        # The pixel (x, y) is displayed at (a x + c y, b x + d y).
        a, b, _, c, d, *_ = display_matrix
        if a * d < b * c:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        image = image.rotate(round(-math.degrees(math.atan2(b, a))), expand=True)
    return image
