"""End-to-end training of MAGNUM."""

from dataclasses import replace
from pathlib import Path

from mmedge.runtime.bundle.data_splits import TRAIN, VAL
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.batches import BatchLoader
from mmedge.train.data.dataset import Dataset
from mmedge.train.data.recipe_fitting import fit_tabular_recipe
from mmedge.train.encoders.custom_modules import CustomModules
from mmedge.train.encoders.pretrained import get_lr_multipliers
from mmedge.train.methods.branches import (
    BranchLayout,
    build_media_sources,
    build_text_sources,
    get_pretrained_encoders,
)
from mmedge.train.methods.magnum.interactions import ColumnInteractions
from mmedge.train.methods.magnum.model import Magnum, create_branch
from mmedge.train.methods.magnum.settings import MagnumSettings
from mmedge.train.trainer.loop import EpochRecord, FitConfig, fit_model
from mmedge.train.trainer.run import TrainingRun
from mmedge.train.trainer.supervised import SupervisedTask

_INTERACTION_LR_MULTIPLIER = 4.0
_INTERACTION_STEP_COUNT = 4000  # Where no other modality makes the steps expensive.


def build_branches(
    data: Dataset, settings: MagnumSettings, directory: Path, custom_modules: CustomModules
) -> BranchLayout:
    """Build one branch for all text, one per media column, and one for the other columns."""
    sources = [*build_text_sources(data, settings, directory), *build_media_sources(data, settings)]
    branches = [create_branch(source.name, source.modality, source.recipe) for source in sources]
    if tabular := fit_tabular_recipe(data, data.columns):
        branches.append(create_branch("tabular", "tabular", tabular))
    return branches, get_pretrained_encoders(sources)


def train_network(
    model: Magnum, settings: MagnumSettings, run: TrainingRun
) -> tuple[PredictionTask, list[EpochRecord]]:
    data, model = run.dataset, model.to(run.device)
    task = SupervisedTask(
        model,
        model.head.loss,
        BatchLoader(data.rows, model.branches, run.checkpoint_directory),
        data.targets,
        (data.get_split_indices(TRAIN), data.get_split_indices(VAL)),
        settings.batch_size,
        settings.modality_dropout,
    )
    history = fit_model(model, task, _prepare_fit(model, task, settings), run.resume_directory)
    logits, scale, shift = task.calibrate()
    model.head.scale.copy_(scale)
    model.head.shift.copy_(shift)
    calibrated_logits = logits * scale + shift
    task.warn_if_uninformative(calibrated_logits)
    return task.fit_decision_rule(calibrated_logits)[0], history


def _prepare_fit(model: Magnum, task: SupervisedTask, settings: MagnumSettings) -> FitConfig:
    prompt_scale = settings.prompt_learning_rate / settings.learning_rate
    lr_multipliers = get_lr_multipliers(model, prompt_scale=prompt_scale)
    config = FitConfig(settings, lr_multipliers, score_tolerance=task.compute_score_tolerance())
    for prefix, module in model.named_modules():
        if isinstance(module, ColumnInteractions):
            module.fit_frequencies(len(task.train_rows))
            multipliers = {
                name: _INTERACTION_LR_MULTIPLIER for name, _ in module.named_parameters(prefix)
            }
            config = replace(config, lr_multipliers=lr_multipliers | multipliers)
            if len(model.branches) == 1:
                config = replace(config, default_step_count=_INTERACTION_STEP_COUNT)
    return config
