"""Training MM-gFun: each view separately, then the meta-classifier on out-of-fold posteriors."""

import logging
import math
from pathlib import Path

import numpy as np

from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.dataset import Dataset
from mmedge.train.encoders.custom_modules import CustomModules
from mmedge.train.encoders.loading import PinnedModel
from mmedge.train.methods.branches import BranchLayout, check_class_count
from mmedge.train.methods.gfun.context import StackingContext
from mmedge.train.methods.gfun.folds import build_folds
from mmedge.train.methods.gfun.model import GFun
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.gfun.stacking import fit_meta_classifier
from mmedge.train.methods.gfun.views.registry import VIEWS, get_view_class
from mmedge.train.trainer.loop import EpochRecord
from mmedge.train.trainer.run import TrainingRun

log = logging.getLogger(__name__)


def build_branches(
    dataset: Dataset,
    settings: GFunSettings,
    checkpoint_directory: Path,
    custom_modules: CustomModules,
) -> BranchLayout:
    """The branches of each enabled view that the table supports."""
    check_class_count(dataset, "MM-gFun")
    if custom_modules.encoders or settings.audio_encoder:
        raise MmedgeError("MM-gFun supports neither --audio-encoder nor custom `encoders`.")
    branches: list[Branch] = []
    encoders: dict[str, PinnedModel] = {}
    for name, entry in VIEWS.items():
        if not settings.is_view_enabled(name):
            continue
        view_branches, view_encoders = entry.build_branches(dataset, settings, checkpoint_directory)
        if not view_branches and (name in settings.view or entry.is_opt_in):
            raise MmedgeError(f"The view {name} needs {entry.requirement}. Omit that view.")
        branches += view_branches
        encoders |= view_encoders
    return branches, encoders


def train_network(
    model: GFun, settings: GFunSettings, run: TrainingRun
) -> tuple[PredictionTask, list[EpochRecord]]:
    context = StackingContext(run, settings, build_folds(run.dataset, settings.seed))
    label, view_count = run.dataset.require_label(), len(model.branches)
    shape = len(context.folds.held_out_rows), view_count, label.output_width
    posteriors, is_cross_validated = np.empty(shape, np.float32), True
    for view_index, branch in enumerate(model.branches):
        stages = [model.stages[name] for name in branch.stages]
        view = get_view_class(branch)(branch, stages, context)
        log.info(
            f"Training the {branch.modality} view ({view_index + 1} of {view_count}). "
            f"Estimated CPU time: {math.ceil(view.estimate_cost()):,} s."
        )
        view.fit()
        posteriors[:, view_index] = view.predict_out_of_fold()
        is_cross_validated &= view.is_cross_validated
    log.info("Training the meta-classifier.")
    return fit_meta_classifier(model, posteriors, context, is_cross_validated), context.history
