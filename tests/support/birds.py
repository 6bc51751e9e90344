"""Synthetic birds. The photo encodes a color, the call a pitch, and the name depends on both."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from PIL import Image

BIRD_NAMES = ["dog", "gate", "gift", "door"]  # All in the tiny tokenizer's vocabulary.
COLORS = [(200, 40, 40), (40, 40, 200)]


def synthesize_tone(frequency, seconds=0.4, rate=8000, seed=0):
    times = np.arange(round(seconds * rate)) / rate
    background_frequencies = np.random.default_rng(seed).uniform(100, 3000, (12, 1))
    background = 0.01 * np.sin(2 * np.pi * background_frequencies * times).sum(axis=0)
    envelope = np.sin(np.pi * times / seconds) ** 2
    return (0.3 * np.sin(2 * np.pi * frequency * times) + background) * envelope


def encode_audio(samples, rate=8000, file_format="FLAC"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=file_format)
    return file.getvalue()


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_video(path, frames, codec="mpeg4"):
    import av  # The GPU tests' environment lacks it.

    with av.open(path, "w") as container:
        size = dict(zip(("height", "width"), frames[0].shape, strict=False))
        stream = container.add_stream(codec, 25, options={"g": "12", "bf": "2"}, **size)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def generate_birds(row_count, seed):
    rng, rows = np.random.default_rng(seed), []
    for row_index in range(row_count):
        color, pitch = rng.integers(2, size=2).tolist()
        pixels = (COLORS[color] + rng.integers(-40, 40, (16, 16, 3))).astype(np.uint8)
        frequency = rng.uniform(400, 600) * (1 + 2 * pitch)
        wing_signal = rng.normal(size=(rng.integers(20, 70), 2)) + np.array([3 * pitch, 50])
        rows.append(
            {
                "photo": encode_png(pixels),
                "call": encode_audio(
                    synthesize_tone(frequency, rng.uniform(0.15, 0.4), seed=row_index)
                ),
                "name": BIRD_NAMES[2 * color + pitch],
                "wings": wing_signal.tolist(),
                "size": (rng.normal(size=3) + 4 * color).tolist(),
                "kind": 2 * color + pitch,
                "part": ["train", "val", "test"][row_index % 3],
            }
        )
    return rows


def write_birds(path, row_count, seed):
    pq.write_table(pa.Table.from_pylist(generate_birds(row_count, seed)), path)
    return path
