"""TensorRT optimization profiles, derived from the bucket shapes that a stage receives."""

from collections.abc import Mapping
from dataclasses import dataclass

from mmedge.runtime.backends.bucket_limits import GPU_BUCKET_LIMIT
from mmedge.runtime.bundle.manifest import StageEntry
from mmedge.runtime.bundle.spec import Recipe
from mmedge.runtime.preprocessing import frames, tfidf

_TYPICAL_TOKENS = 128
_TYPICAL_HEAD_ROWS = 256  # The default --batch-size.
_SELF_TEST_ROWS = 2

type AxisSizes = Mapping[str, int]


@dataclass(frozen=True)
class Profile:
    """The size of each dynamic axis that the builder tunes for, and its maximum. Minimums are 1."""

    optimum: AxisSizes
    maximum: AxisSizes

    def contains(self, sizes: AxisSizes) -> bool:
        return all(sizes[axis] <= limit for axis, limit in self.maximum.items())


def list_profiles(entry: StageEntry, recipe: Recipe | None = None) -> list[Profile]:
    """The first profile is for a single row. A shape uses the first profile that contains it.

    `recipe` produces the stage's inputs, if it is the first stage of a branch. A bucket of longer
    sequences has fewer rows, so each doubling of the length gets a profile with a lower row limit:
    64 clips of 30 seconds would give a large Whisper a tensor of more than 2**31 elements.
    """
    limits = entry.limits
    if not limits:
        return [Profile({}, {})]
    if recipe is None:
        optimum = {axis: min(limit, _TYPICAL_HEAD_ROWS) for axis, limit in limits.items()}
        single_row = dict.fromkeys(limits, 1)
        return [Profile(single_row, single_row), Profile(optimum, limits)]
    length_axis = next((axis for axis in limits if axis != "batch"), None)
    max_length, step_tokens = limits.get(length_axis or "", 1), _count_step_tokens(recipe)

    def make_profile(row_count: int, typical_length: int, length_limit: int) -> Profile:
        typical_rows = min(row_count, GPU_BUCKET_LIMIT.get_max_rows(typical_length * step_tokens))
        optimum, maximum = {"batch": typical_rows}, {"batch": row_count}
        if length_axis:
            optimum[length_axis], maximum[length_axis] = typical_length, length_limit
        return Profile(optimum, maximum)

    typical_length = min(max_length, max(1, int(_TYPICAL_TOKENS / step_tokens)))
    profiles, lower, upper = [make_profile(1, typical_length, max_length)], 0, 2 * typical_length
    while lower < max_length:
        upper = min(upper, max_length)
        row_count = max(_SELF_TEST_ROWS, GPU_BUCKET_LIMIT.get_max_rows((lower + 1) * step_tokens))
        profiles.append(make_profile(row_count, upper if lower else typical_length, upper))
        lower, upper = upper, 2 * upper
    return profiles


def _count_step_tokens(recipe: Recipe) -> float:
    """The number of tokens that one step of the length axis adds toward a bucket's limit."""
    match recipe.kind:
        case "image" | "video":
            return recipe.patch_count
        case "audio" | "signal":
            return 1 / frames.FRAMES_PER_TOKEN
        case "terms":
            return 1 / tfidf.TERMS_PER_TOKEN
        case _:
            return 1
