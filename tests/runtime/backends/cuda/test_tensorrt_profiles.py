import numpy as np
import pytest

from mmedge.runtime.backends.bucket_limits import GPU_BUCKET_LIMIT
from mmedge.runtime.backends.cuda.tensorrt_profiles import list_profiles
from mmedge.runtime.bundle.manifest import StageEntry
from mmedge.runtime.preprocessing import frames, text, tfidf
from mmedge.runtime.preprocessing.audio import AudioRecipe
from mmedge.runtime.preprocessing.buckets import round_up_row_count
from mmedge.runtime.preprocessing.image import ImageRecipe

WHISPER = AudioRecipe.model_construct(max_frames=3000)


def get_profiles(recipe, **limits):
    entry = StageEntry.model_construct(limits={"batch": GPU_BUCKET_LIMIT.max_rows, **limits})
    return list_profiles(entry, recipe)


def make_text_buckets(lengths):
    return text._build_buckets([[1] * length for length in lengths], GPU_BUCKET_LIMIT, 4096)


def make_audio_buckets(lengths):
    return frames._build_buckets(
        [np.zeros((length, 1)) for length in lengths], GPU_BUCKET_LIMIT, True, 3000
    )


def make_term_buckets(lengths):
    ids = {"ids": np.zeros((len(lengths), tfidf.MAX_TERMS), bool)}
    return tfidf._build_buckets(
        ids, np.array(lengths) - 1, np.arange(len(lengths)), GPU_BUCKET_LIMIT
    )


@pytest.mark.parametrize(
    ("recipe", "axis", "limit", "make_buckets"),
    [
        (text.TextRecipe.model_construct(), "length", 4096, make_text_buckets),
        (WHISPER, "steps", 3016, make_audio_buckets),
        (tfidf.TermsRecipe.model_construct(), "terms", tfidf.MAX_TERMS, make_term_buckets),
    ],
)
def test_every_real_bucket_is_in_a_profile(recipe, axis, limit, make_buckets):
    profiles, rng = get_profiles(recipe, **{axis: limit}), np.random.default_rng(0)
    for max_length in [1, limit - 16, *rng.integers(1, limit - 16, 60)]:
        lengths = sorted(
            [max_length, *rng.integers(max_length // 2 + 1, max_length + 1, 70)], reverse=True
        )
        for bucket in make_buckets(lengths):
            row_count, length = next(iter(bucket.values())).shape[:2]
            sizes = {"batch": round_up_row_count(row_count), axis: length}
            assert any(profile.contains(sizes) for profile in profiles), sizes
    assert all(profile.contains(profile.optimum) for profile in profiles)
    assert profiles[0].maximum == {"batch": 1, axis: limit}


def test_no_profile_gives_a_large_whisper_a_tensor_of_2_to_the_31_elements():
    def count_scores(sizes):
        return sizes["batch"] * 20 * (sizes["steps"] // 2 + 8) ** 2

    assert count_scores({"batch": 64, "steps": 3016}) > 2**31
    profiles = get_profiles(WHISPER, steps=3016)
    assert max(count_scores(profile.maximum) for profile in profiles) < 2**31


@pytest.mark.parametrize(("size", "row_count"), [(224, 64), (448, 16), (4480, 2)])
def test_an_image_profile_has_the_batch_size_of_its_bucket_or_of_the_self_test(size, row_count):
    profiles = get_profiles(ImageRecipe(column="c", size=size, patch=14, resample=2))
    assert [profile.maximum["batch"] for profile in profiles] == [1, row_count]
