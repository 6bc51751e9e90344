import io
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import transformers

from mmedge.runtime.errors import CellError
from mmedge.runtime.media.audio_decoding import parse_audio_cell, read_audio
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.runtime.row_warnings import format_warnings
from tests.support.birds import encode_audio, synthesize_tone
from tests.support.media_files import encode_with_ffmpeg, prepare_cells

AUDIO_RECIPE = AudioRecipe(column="c", rate=8000, mels=40, highest=3600, decades=6, max_frames=300)
TONE = synthesize_tone(700)
INT16_TONE = (TONE * 32768).astype(np.int16)
ID3_TAG = b"ID3\3\0\0\0\0\1\0" + bytes(128)


def encode_float_wav(samples):
    soundfile.write(file := io.BytesIO(), samples, 8000, "FLOAT", format="WAV")
    return file.getvalue()


def synthesize_chirp(rate, seconds=2):
    """No two parts of it are alike, so a delay or a dropout is a large error."""
    times = np.arange(seconds * rate) / rate
    return 0.4 * np.sin(2 * np.pi * (200 + 150 * times) * times) * np.sin(np.pi * times / seconds)


def read_samples(cell, rate=None):
    return read_audio(parse_audio_cell(cell, Path()), rate, 30)[0]


def test_log_mel_frames_match_whisper():
    samples = synthesize_tone(700, 1.003, 16000).astype(np.float32)
    recipe = AudioRecipe(column="c", rate=16000, mels=80, highest=8000, decades=8, max_frames=3000)
    frames, warnings = recipe.compute_log_mel(parse_audio_cell((samples, 16000), Path()))
    expected = (
        transformers.WhisperFeatureExtractor()(samples, sampling_rate=16000).input_features[0].T
    )
    assert len(frames) == 101 and not warnings
    np.testing.assert_allclose(frames, expected[:101], atol=2e-3)


@pytest.mark.parametrize(
    ("kind", "rate", "channels", "tolerance"),
    [
        ("WAV", 44100, 2, 0.002),
        ("FLAC", 11025, 6, 0.002),
        ("OGG", 48000, 2, 0.03),
        ("MP3", 44100, 1, 0.03),
    ],
)
def test_frames_are_independent_of_format_sample_rate_and_channel_count(
    kind, rate, channels, tolerance
):
    samples = synthesize_tone(700, rate=rate)[:, None] * (
        np.linspace(0.5, 1.5, channels) if channels > 1 else 1
    )
    actual, expected = (
        AUDIO_RECIPE.compute_log_mel(cell)[0]
        for cell in (encode_audio(samples, rate, kind), encode_audio(synthesize_tone(700)))
    )
    assert actual.shape == expected.shape and np.abs(actual - expected).mean() < tolerance


def test_in_memory_samples_match_their_file():
    stereo = np.stack([synthesize_tone(700)] * 2)
    expected = AUDIO_RECIPE.compute_log_mel(encode_audio(synthesize_tone(700)))[0]
    int16_samples = (synthesize_tone(700) * 32768).astype(np.int16)
    for cell in ((stereo, 8000), (stereo.T, 8000), {"array": int16_samples, "sampling_rate": 8000}):
        np.testing.assert_allclose(
            AUDIO_RECIPE.compute_log_mel(parse_audio_cell(cell, Path()))[0], expected, atol=0.01
        )
    with pytest.raises(CellError, match="have no sample rate"):
        parse_audio_cell(synthesize_tone(700), Path())


def test_edge_case_clips_give_finite_frames_or_a_row_error(tmp_path):
    valid_cells = [
        encode_audio(np.zeros(800)),
        encode_audio(np.ones(1) / 2),
        parse_audio_cell((np.full(99, 1.5), 8000), tmp_path),
    ]
    invalid_cells = [
        encode_audio(np.zeros(0), file_format="WAV"),
        b"RIFFxxxx",
        encode_audio(synthesize_tone(700))[:60],
        tmp_path / "no.wav",
        tmp_path,
    ]
    invalid_cells.append(encode_float_wav(np.full(99, np.nan)))
    actual = prepare_cells(AUDIO_RECIPE, *valid_cells, None, *invalid_cells)
    assert all(np.isfinite(bucket["frames"]).all() for bucket in actual.buckets)
    assert (actual.index > 0).tolist() == [True] * 3 + [False] * 7
    assert sorted(actual.errors) == list(range(4, 10)) and "has no samples" in actual.errors[4]


@pytest.mark.parametrize(
    ("container", "codec", "layout", "tolerance"),
    [
        ("mp3", "libmp3lame", "mono", 0.03),
        ("ipod", "aac", "stereo", 0.03),
        ("3gp", "aac", "mono", 0.03),
        ("webm", "libopus", "stereo", 0.03),
        ("ogg", "libopus", "mono", 0.03),
        ("caf", "alac", "stereo", 1e-4),
        ("aiff", "pcm_s16be", "mono", 1e-4),
        ("wav", "pcm_s16le", "stereo", 1e-4),
        ("wav", "pcm_s24le", "5.1", 1e-4),
        ("wav", "pcm_u8", "mono", 0.01),
        ("wav", "pcm_mulaw", "mono", 0.01),
    ],
)
def test_decoded_samples_match_the_source_without_encoder_delay(
    container, codec, layout, tolerance
):
    expected = synthesize_chirp(48000)
    actual = read_samples(encode_with_ffmpeg(expected, 48000, container, codec, layout))
    assert 0 <= len(actual) - len(expected) < 1024  # AAC may pad its last frame.
    assert np.abs(actual[: len(expected)] - expected).max() < tolerance


def test_variable_bit_rate_mp3_without_a_length_header_is_read_to_its_end():
    # The noise makes the first frames large, so that they underestimate the duration.
    expected = np.append(np.random.default_rng(0).normal(0, 0.1, 8000), synthesize_chirp(32000, 3))
    soundfile.write(file := io.BytesIO(), expected, 32000, format="MP3", bitrate_mode="VARIABLE")
    np.testing.assert_allclose(read_samples(file.getvalue())[9000:], expected[9000:], atol=0.04)
    actual = read_samples(file.getvalue().replace(b"Xing", bytes(4), 1))
    delay = 1152 + 1105  # The header's own frame, and LAME's delay, are then unknown.
    np.testing.assert_allclose(
        actual[delay : delay + len(expected)][9000:], expected[9000:], atol=0.04
    )


def test_file_that_was_written_to_a_pipe_has_no_length_and_is_read_to_its_end():
    flac, wav = (bytearray(encode_audio(INT16_TONE, file_format=name)) for name in ("FLAC", "WAV"))
    flac[22:26] = bytes(4)  # STREAMINFO's sample count.
    unknown_length = wav[:4] + b"\xff" * 4 + wav[8:40] + b"\xff" * 4 + wav[44:]
    for content in (flac, ID3_TAG + flac, unknown_length, wav[:40] + bytes(4) + wav[44:]):
        np.testing.assert_array_equal(read_samples(content), INT16_TONE / 32768)


def test_concatenated_mp3_files_are_read_across_their_tags_and_sample_rates():
    first, second = (
        encode_with_ffmpeg(synthesize_chirp(rate, 1), rate, "mp3", "libmp3lame", write_xing="0")
        for rate in (32000, 16000)
    )
    samples = read_samples(first + ID3_TAG + second, 8000)
    expected_energy = 2 * np.square(synthesize_chirp(8000, 1)).sum()
    assert 2 < len(samples) / 8000 < 2.3
    assert np.square(samples).sum() == pytest.approx(expected_energy, rel=0.15)


def test_flac_that_ends_before_its_declared_length_is_an_error():
    content = encode_audio(synthesize_chirp(8000))
    with pytest.raises(CellError, match=r"of its 2\.00 seconds are readable"):
        read_samples(content[: len(content) // 2])


@pytest.mark.parametrize(
    "samples",
    [
        TONE.tolist(),
        TONE[None, None],
        INT16_TONE.astype(">i2"),
        INT16_TONE.astype(np.int32) << 16,
        pd.Series(INT16_TONE),
    ],
    ids=["list", "batch", "big-endian", "int32", "series"],
)
def test_samples_are_scaled_by_their_dtype(samples):
    np.testing.assert_allclose(read_samples((samples, 8000)), TONE, atol=1e-4)


@pytest.mark.parametrize(
    "cell",
    [
        (INT16_TONE.astype(np.float32), 8000),
        ((INT16_TONE // 2000).astype(np.float64), 8000),
        (INT16_TONE.astype(np.int32), 8000),
        (INT16_TONE.astype(np.int32) * 255, 8000),
        (INT16_TONE.tolist(), 8000),
        {"array": INT16_TONE * 0.9, "sampling_rate": 8000},
        encode_float_wav(INT16_TONE.astype(np.float32)),
    ],
    ids=["float", "quiet-float", "int32", "24-bit", "list", "dict", "file"],
)
def test_samples_on_another_scale_are_an_error_that_names_the_range(cell):
    with pytest.raises(CellError, match="-1 to 1"):
        read_samples(cell)


def test_long_clip_is_truncated_without_a_full_read_and_each_of_its_rows_is_warned():
    long_clip, exact_clip = (encode_audio(np.zeros(n, np.int16)) for n in (8000 * 300, 24_100))
    actual = prepare_cells(AUDIO_RECIPE, exact_clip, long_clip, None, long_clip)
    tracemalloc.start()
    read_audio(long_clip, 8000, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert actual.buckets[0]["lengths"].tolist() == [300, 300] and peak < 1e6
    assert format_warnings(actual.warnings) == dict.fromkeys([1, 3], "column 'c': truncated")
