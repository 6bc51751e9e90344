"""The views, by their --view name, in training order."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mmedge.runtime.bundle.spec import Branch
from mmedge.train.data.dataset import Dataset
from mmedge.train.methods.branches import BranchLayout
from mmedge.train.methods.gfun.settings import GFunSettings, ViewName
from mmedge.train.methods.gfun.views.aligned import AlignedView, build_aligned_branches
from mmedge.train.methods.gfun.views.encoder import (
    EncoderView,
    build_image_branches,
    build_text_branches,
)
from mmedge.train.methods.gfun.views.protocol import View
from mmedge.train.methods.gfun.views.tfidf import TfidfView, build_tfidf_branches
from mmedge.train.methods.gfun.views.word_class import WordClassView, build_word_class_branches


@dataclass(frozen=True)
class ViewEntry:
    view_class: type[View]
    # Fits the recipes and saves their files. It returns no branch if `requirement` is not met.
    build_branches: Callable[[Dataset, GFunSettings, Path], BranchLayout]
    requirement: str
    is_opt_in: bool = False  # If the settings enable it, an unmet requirement is an error.


_VARIED_TEXT = "text with different labels in one language, and a term in five training rows"

VIEWS: dict[ViewName, ViewEntry] = {
    "text": ViewEntry(EncoderView, build_text_branches, "a text column"),
    "image": ViewEntry(EncoderView, build_image_branches, "an image column"),
    "tfidf": ViewEntry(TfidfView, build_tfidf_branches, _VARIED_TEXT),
    "word-class": ViewEntry(WordClassView, build_word_class_branches, _VARIED_TEXT),
    "aligned": ViewEntry(AlignedView, build_aligned_branches, "a text column", is_opt_in=True),
}


def get_view_class(branch: Branch) -> type[View]:
    """A branch's modality is "VIEW" or "VIEW: COLUMN". Video belongs to the image view."""
    view_name = branch.modality.partition(":")[0].replace("video", "image")
    return next(entry.view_class for name, entry in VIEWS.items() if name == view_name)
