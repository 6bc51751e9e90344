"""Run by test_limits.py under resource limits. Prints one line for each oversized media file."""

import sys
from pathlib import Path

from mmedge.runtime.errors import CellError
from mmedge.runtime.media.audio_decoding import read_audio
from mmedge.runtime.media.signal_decoding import read_signal
from mmedge.runtime.media.video_decoding import read_video_frames

directory = Path(sys.argv[1])
print(len(read_audio(directory / "long.wav", None, 30)[0]))
for decode in (
    lambda: [*read_video_frames(directory / "long.mkv", 8)],
    lambda: read_signal(directory / "long.npy"),
):
    try:
        decode()
    except CellError as error:
        print(error)
