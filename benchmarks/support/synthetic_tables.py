"""Synthetic tables of kinds that nothing was tuned to, and a bundle for each.

The models see few rows for one epoch: they are for timing, and cost what trained ones would.
"""

import io
import time
from dataclasses import dataclass, field

import av
import numpy as np
import pandas
import soundfile
from PIL import Image

from benchmarks.support.public_data import WORK_DIRECTORY, Experiment, read_reviews

_MEDIA_DIRECTORY = WORK_DIRECTORY / "media"
_DISTINCT_CONTENT_COUNT = 8  # A random suffix makes each file unique.


def generate_documents(row_count):
    """About 20,000 characters each."""
    texts = read_reviews()["Review Text"].to_numpy()
    return [" ".join(sample) for sample in np.random.default_rng(0).choice(texts, (row_count, 65))]


def write_media_files(suffix, row_count, generate_content):
    _MEDIA_DIRECTORY.mkdir(parents=True, exist_ok=True)
    paths = [_MEDIA_DIRECTORY / f"{i}{suffix}" for i in range(row_count)]
    for i, path in enumerate(paths):
        if not path.exists():
            rng = np.random.default_rng(i)
            content = (
                generate_content(rng)
                if i < _DISTINCT_CONTENT_COUNT
                else paths[i % _DISTINCT_CONTENT_COUNT].read_bytes()
            )
            path.write_bytes(content + rng.bytes(4))
    return [*map(str, paths)]


def generate_pixels(rng, width, height):
    smooth = Image.fromarray(rng.integers(30, 225, (60, 80, 3), np.uint8))
    noise = rng.integers(12, size=(height, width, 1), dtype=np.uint8)
    return np.asarray(smooth.resize((width, height), Image.Resampling.BICUBIC)) + noise


def generate_jpeg(rng):
    Image.fromarray(generate_pixels(rng, 4000, 3000)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def generate_flac(rng):
    """One minute of stereo."""
    samples = np.cumsum(rng.normal(0, 1e-3, (60 * 44100, 2)), axis=0) % 0.5
    soundfile.write(file := io.BytesIO(), samples, 44100, format="FLAC")
    return file.getvalue()


def generate_mp4(rng):
    """Ten seconds at 720p."""
    scene = generate_pixels(rng, 1530, 720)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        options = {"preset": "ultrafast", "g": "50"}
        stream = container.add_stream("libx264", 25, options=options, width=1280, height=720)
        for offset in range(250):
            frame = av.VideoFrame.from_ndarray(scene[:, offset : offset + 1280].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def generate_columns(row_count, number_count, category_count):
    rng = np.random.default_rng(0)
    number_columns = {f"n{i}": rng.normal(size=row_count).round(4) for i in range(number_count)}
    return number_columns | {
        f"c{i}": rng.choice(list("abcdefgh"), row_count) for i in range(category_count)
    }


def generate_signal(rng):
    np.save(file := io.BytesIO(), rng.normal(size=(5000, 12)).astype(np.float32))
    return file.getvalue()


@dataclass(frozen=True)
class SyntheticCase:
    generate: object  # Maps a row count to columns.
    max_rows: int
    options: dict = field(default_factory=dict)
    training_rows: int = 48
    classes: int = 2

    def generate_frame(self, row_count):
        return pandas.DataFrame(self.generate(row_count))

    def build_bundle(self, name):
        """With the seconds that training and export took, if they ran now."""
        table = self.generate_frame(self.training_rows).assign(
            y=np.arange(self.training_rows) % self.classes
        )
        table["part"] = np.where(np.arange(len(table)) < 0.7 * len(table), "train", "val")
        run = Experiment(name, table, {"label": "y", "split": "part", "epochs": 1} | self.options)
        start_time, _ = time.perf_counter(), run.get_checkpoint()
        trained_time, bundle = time.perf_counter(), run.get_bundle(target="cpu", verify_rows=16)
        return bundle, {
            "train_s": trained_time - start_time,
            "export_s": time.perf_counter() - trained_time,
        }


CASES = {
    "documents": SyntheticCase(lambda n: {"text": generate_documents(n)}, 1000),
    "photos": SyntheticCase(lambda n: {"photo": write_media_files(".jpg", n, generate_jpeg)}, 200),
    "films": SyntheticCase(
        lambda n: {"film": write_media_files(".mp4", n, generate_mp4)}, 32, {"image_size": 98}, 12
    ),
    "columns": SyntheticCase(lambda n: generate_columns(n, 150, 50), 4000, training_rows=100),
    "classes": SyntheticCase(
        lambda n: generate_columns(n, 8, 4), 20_000, training_rows=3000, classes=1000
    ),
    "twenty": SyntheticCase(
        lambda n: generate_columns(n, 8, 4), 100_000, training_rows=200, classes=20
    ),
    "gfun-documents": SyntheticCase(
        lambda n: {"text": generate_documents(n), "lang": ["en"] * n},
        1000,
        {"model": "gfun", "language": "lang", "view": ["tfidf", "word-class"]},
    ),
    "confu-audio": SyntheticCase(
        lambda n: (
            {
                "clip": write_media_files(".flac", n, generate_flac),
                "ecg": write_media_files(".npy", n, generate_signal),
            }
            | generate_columns(n, 0, 1)
        ),
        200,
        {"model": "confu", "audio": "clip", "signal": "ecg", "category": "c0", "batch_size": 8},
        24,
    ),
}
