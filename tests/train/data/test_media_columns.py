import io
import re

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.media.signal_decoding import parse_signal_cell
from mmedge.runtime.row_warnings import format_warnings
from mmedge.runtime.tables.table_reader import ReadOptions, open_table
from mmedge.train.data.column_roles import ColumnRoles
from mmedge.train.data.dataset import read_dataset
from mmedge.train.data.media_fitting import fit_audio_recipe, fit_signal_recipe
from mmedge.train.data.media_inference import infer_media_kind
from tests.support.birds import synthesize_tone, write_video
from tests.support.media_files import encode_image, encode_with_ffmpeg, prepare_cells

OUT_OF_RANGE = "column 'c': far outside the training range"


def read_column(cells, media_root=None, **roles):
    rows = [{"c": cell, "x": i % 7 / 3, "y": i % 2} for i, cell in enumerate(cells)]
    table = open_table(rows, ReadOptions(media_root=media_root), ())
    return read_dataset(table, ColumnRoles("y", **roles), seed=0)


def compute_warnings(recipe, arrays):
    cells = [parse_signal_cell(array, None) for array in arrays]
    return format_warnings(prepare_cells(recipe, *cells).warnings)


def test_kind_follows_the_content_of_a_file_or_bytes_and_not_the_suffix(tmp_path):
    black, white = (Image.new("RGB", (16, 16), color) for color in ("black", "white"))
    pillow_heif.encode("RGB", black.size, black.tobytes(), heic := io.BytesIO())
    tone = synthesize_tone(500, 0.1)
    contents = {
        "photo.heic": ("image", heic.getvalue()),
        "0a1b2c": ("image", encode_image(black)),
        "still.webp": ("image", encode_image(black, "WEBP")),
        "moving.webp": ("video", encode_image(black, "WEBP", save_all=True, append_images=[white])),
        "clip.ts": ("video", write_video(tmp_path / "a.ts", [np.asarray(black)] * 9).read_bytes()),
        "memo.m4a": ("audio", encode_with_ffmpeg(tone, 8000, "ipod", "aac")),
        "memo.webm": ("audio", encode_with_ffmpeg(tone, 8000, "webm", "libopus")),
    }
    for name, (kind, content) in contents.items():
        (tmp_path / name).write_bytes(content)
        assert infer_media_kind([name], tmp_path) == infer_media_kind([content], tmp_path) == kind
    assert infer_media_kind(["still.webp", "still.webp", "moving.webp"], tmp_path) == "image"
    assert infer_media_kind(["photo.heic", "clip.ts"], tmp_path) == "video"
    assert infer_media_kind(["missing.m4a"], tmp_path) == "audio"


def test_random_bytes_and_names_of_few_source_files_are_not_media(tmp_path):
    rng = np.random.default_rng(0)
    assert infer_media_kind([rng.bytes(512) for _ in range(10)], tmp_path) is None
    (tmp_path / "north.csv").touch()
    assert infer_media_kind(["north.csv"] * 20, tmp_path) is None


@pytest.mark.parametrize("suffix", [".xyz", "", ".cr3", ".m4a"])
def test_column_of_unreadable_files_stops_training_by_name(suffix, tmp_path):
    names = [f"scan{i}{suffix}" for i in range(20)]
    for name in names:
        (tmp_path / name).write_bytes(b"unknown format")
    with pytest.raises(MmedgeError, match=rf"column 'c': .*{re.escape(names[0])}"):
        read_column(names, tmp_path)
    assert [
        column.name for column in read_column(names, tmp_path, kinds=[("c", None)]).columns
    ] == ["x"]


def test_audio_length_covers_training_clips_of_over_30_seconds():
    rng = np.random.default_rng(0)
    dataset = read_column([(rng.uniform(-1, 1, 1000 * (i + 30)), 1000) for i in range(12)])
    recipe = fit_audio_recipe(dataset, "c", has_custom_encoder=False)
    assert not prepare_cells(recipe, dataset.rows.columns["c"][-1]).warnings


def test_series_length_covers_a_long_tail_and_a_longer_series_is_warned():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=9000 if i % 10 == 0 else 60) for i in range(40)]
    recipe = fit_signal_recipe(read_column(arrays), "c", has_custom_encoder=False)
    new_arrays = [rng.normal(size=length) for length in (60, 9500, 30_000)]
    assert compute_warnings(recipe, new_arrays) == {2: "column 'c': truncated"}


@pytest.mark.parametrize("shape", [(40,), (30, 2)], ids=["vector", "series"])
@pytest.mark.parametrize("degrees_of_freedom", [3, 100], ids=["heavy-tailed", "normal"])
def test_signal_in_another_unit_is_warned_and_ordinary_ones_are_not(shape, degrees_of_freedom):
    arrays = np.random.default_rng(0).standard_t(degrees_of_freedom, (500, *shape))
    recipe = fit_signal_recipe(read_column(arrays[:200]), "c", has_custom_encoder=False)
    assert len(compute_warnings(recipe, arrays[200:])) < 3
    array = arrays[-1]
    one_channel_scaled = array * np.append(np.ones(shape[-1] - 1), 1e4)
    new_arrays = [1000 * array, None, array, array / 1000, array + 273, one_channel_scaled]
    assert compute_warnings(recipe, new_arrays) == dict.fromkeys([0, 3, 4, 5], OUT_OF_RANGE)
