"""Opening an audio or video file with FFmpeg, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal

MAX_FRAME_PIXELS = 8192 * 8192

# Self-contained formats only: for a playlist, FFmpeg would open every file or URL that it lists.
_ALLOWED_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,dv,eac3,flac,flv,h264,hevc,ircam,ivf,loas,m4v,"
    "matroska,mov,mp3,mpeg,mpegts,mpegvideo,mxf,nistsphere,nut,ogg,rm,tta,voc,w64,wav,wv,"
    "yuv4mpegpipe"
)


@contextmanager
def open_container(file: IO[bytes]) -> Iterator[Any]:
    import av  # Takes 0.1 s, which a model without audio or video does not pay.

    options = {"format_whitelist": _ALLOWED_FORMATS, "max_pixels": str(MAX_FRAME_PIXELS)}
    with av.open(file, "r", options=options) as container:
        yield container


def select_stream(container: Any, stream_type: Literal["audio", "video"]) -> Any | None:
    """Return the decodable stream that a player would choose. Cover art is no video stream."""
    stream = container.streams.best(stream_type)
    if stream is None or stream.codec_context is None:
        return None
    if stream.disposition & type(stream.disposition).attached_pic:
        return None
    stream.codec_context.thread_count = 1  # Cells are decoded in parallel instead.
    return stream
