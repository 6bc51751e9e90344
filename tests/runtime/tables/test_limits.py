"""Input that exceeds a limit is rejected, in a process with limited memory and CPU time."""

import gzip
import io
import json
import os
import resource
import struct
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import mmedge
from mmedge.runtime.errors import CellError
from mmedge.runtime.media.signal_decoding import read_signal
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.runtime.preprocessing.image import ImageRecipe
from tests.support.birds import encode_audio, encode_png, synthesize_tone, write_video

HEADER = "photo,note,weight_kg,depot,posted"
IMAGE_RECIPE = ImageRecipe(column="a", size=16, patch=8, resample=0)


def run_with_limits(*arguments):
    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)

    thread_limits = dict.fromkeys(
        ("MMEDGE_THREADS", "RAYON_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "2"
    )
    command, env = [sys.executable, *map(str, arguments)], os.environ | thread_limits
    process = subprocess.run(
        command, preexec_fn=set_limits, capture_output=True, text=True, env=env
    )
    assert "Traceback" not in process.stderr
    return process


def write_huge_gzip(path, prefix, repeated_bytes):
    """Write a gzip file that decompresses to at least 1 GiB."""
    path.write_bytes(gzip.compress(prefix) + gzip.compress(repeated_bytes * (1 << 22)) * 256)


def write_oversized_workbook(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("xl/sharedStrings.xml", "w") as member,
    ):
        member.write(bytes(1 << 26))


@pytest.mark.parametrize(
    ("name", "write_table", "message"),
    [
        (
            "line.csv.gz",
            lambda path: write_huge_gzip(path, f"{HEADER}\n".encode(), b"a"),
            "67,108,864 char",
        ),
        (
            "line.jsonl.gz",
            lambda path: write_huge_gzip(path, b'{"note": "', b"a"),
            "67,108,864 char",
        ),
        (
            "cell.csv.gz",
            lambda path: write_huge_gzip(path, f'{HEADER}\n,"'.encode(), b"abc\n"),
            "16,777,216",
        ),
        ("wide.csv", lambda path: path.write_text(HEADER + ",x" * 500_000), "limit is 16,384"),
        ("deep.jsonl", lambda path: path.write_text('{"note": ' + "[" * 10**6), "is not JSON"),
        ("packed.xlsx", write_oversized_workbook, "decompresses to 67 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_table_over_a_limit_is_rejected(name, write_table, message, bundle, tmp_path):
    write_table(tmp_path / name)
    process = run_with_limits("-m", "mmedge", "predict", bundle, tmp_path / name)
    assert process.returncode == 1 and message in process.stderr


def test_cell_over_a_limit_fails_only_its_row(bundle, tmp_path):
    content = bytearray(encode_png(np.zeros((1, 1, 3), np.uint8)))
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    Image.new("L", (12_000, 9_000)).save(tmp_path / "phone.jpg")
    (tmp_path / "scan.dcm").write_bytes(bytes(128) + b"DICM")
    os.mkfifo(tmp_path / "pipe.png")
    cases = [
        ("huge.png,,,,", "exceeds limit"),
        ("pipe.png,,,,", "is not a regular file"),
        ("scan.dcm,,,,", "is DICOM"),
        (f",,{'1' * 10**7},,", "is not a number"),
        (f",,,,{'1 ' * 10**6}", "is not a date"),
        (f"phone.jpg,{'dog ' * 4 * 10**6},,,", None),
    ]
    (tmp_path / "t.csv").write_text("\n".join([HEADER, *(line for line, _ in cases)]))
    process = run_with_limits(
        "-m", "mmedge", "predict", bundle, tmp_path / "t.csv", "-o", tmp_path / "o.jsonl"
    )
    assert process.returncode == 3 and "Warning:" not in process.stderr
    for (_, message), line in zip(cases, (tmp_path / "o.jsonl").open(), strict=True):
        error = json.loads(line)["error"]
        assert message in error and len(error) < 400 if message else error is None


def test_long_audio_is_truncated_and_long_video_and_signals_are_rejected(tmp_path):
    size = 2 << 30  # 37 hours, in a sparse file.
    format_chunk = struct.pack("<IHHIIHH", 16, 1, 1, 8000, 16000, 2, 16)
    with (tmp_path / "long.wav").open("wb") as file:
        file.write(
            b"RIFF%sWAVEfmt %sdata%s"
            % (struct.pack("<I", size + 36), format_chunk, struct.pack("<I", size))
        )
        file.truncate(size + 44)
    with av.open(tmp_path / "long.mkv", "w") as container:
        stream = container.add_stream("mpeg4", 1, width=16, height=16)
        for second in (0, 13 * 3600):
            frame = av.VideoFrame(16, 16, "yuv420p")
            frame.pts = second
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    np.lib.format.open_memmap(tmp_path / "long.npy", "w+", np.float32, (1 << 29,))
    script = Path(__file__).with_name("read_oversized_media.py")
    samples, video, signal = run_with_limits(script, tmp_path).stdout.splitlines()
    assert samples == "240000" and "13.0 hours" in video and "limit is 16,777,216" in signal


@pytest.mark.parametrize(
    ("make_rows", "message"),
    [
        (lambda: [{"x": i * 0.5, "y": f"c{i // 2}"} for i in range(20_004)], "at most 10,000"),
        (
            lambda: [{f"x{j}": i * 0.3 for j in range(1025)} | {"y": i % 2} for i in range(12)],
            "limit is 1,024",
        ),
    ],
)
def test_too_many_classes_or_columns_fail_before_training(make_rows, message, tmp_path):
    with pytest.raises(mmedge.MmedgeError, match=message):
        mmedge.train_model(make_rows(), tmp_path / "c", label="y")


@pytest.mark.filterwarnings("ignore")
def test_corrupt_media_gives_finite_arrays_or_a_cell_error(tmp_path):
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)

    def save_to_bytes(save):
        save(file := io.BytesIO())
        return file.getvalue()

    exif = Image.Exif()
    exif[274] = 6
    audio_recipe = AudioRecipe(
        column="a", rate=8000, mels=8, highest=4000, decades=8, max_frames=50
    )
    video_recipe = IMAGE_RECIPE.model_copy(update={"kind": "video"})
    cases = [
        (
            IMAGE_RECIPE.decode_image,
            save_to_bytes(
                lambda file, kind=kind: Image.fromarray(pixels).save(file, kind, exif=exif)
            ),
        )
        for kind in ("PNG", "JPEG", "TIFF", "WEBP", "GIF", "BMP")
    ]
    cases += [
        (
            lambda content: audio_recipe.compute_log_mel(content)[0],
            encode_audio(synthesize_tone(500), file_format=kind),
        )
        for kind in ("WAV", "FLAC")
    ]
    cases.append(
        (video_recipe._decode_video, write_video(tmp_path / "a.mp4", [pixels] * 9).read_bytes())
    )
    cases.append(
        (
            lambda content: np.nan_to_num(read_signal(content)),
            save_to_bytes(lambda file: np.save(file, pixels)),
        )
    )
    for decode, content in cases:
        error_count = 0
        for _ in range(60):
            corrupt = np.frombuffer(content, np.uint8).copy()
            corrupt[rng.integers(min(200, len(content)), size=3)] = rng.integers(256, size=3)
            try:
                length = rng.choice([len(content), rng.integers(1, len(content))])
                assert np.isfinite(decode(corrupt[:length].tobytes())).all()
            except CellError:
                error_count += 1
        assert error_count
