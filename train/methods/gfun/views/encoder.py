"""The text and image views: a pretrained encoder, frozen or fine-tuned, under a linear layer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.buckets import PreparedBranch
from mmedge.runtime.preprocessing.image import VIDEO_FRAME_COUNT, ImageRecipe
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.train.data.batches import BatchLoader, get_input_mask
from mmedge.train.data.dataset import Dataset
from mmedge.train.encoders.factory import EncoderSources, FeatureExtractor
from mmedge.train.encoders.pretrained import get_lr_multipliers
from mmedge.train.methods.branches import (
    BranchLayout,
    BranchSource,
    build_media_sources,
    build_text_sources,
    get_pretrained_encoders,
)
from mmedge.train.methods.gfun.context import StackingContext
from mmedge.train.methods.gfun.probes import PROBE_CPU_SECONDS, fit_probes
from mmedge.train.methods.gfun.settings import GFunSettings
from mmedge.train.methods.gfun.views.protocol import build_view_branch
from mmedge.train.stage import CPU, Stage, compute_branch_vectors
from mmedge.train.tasks import TaskLoss
from mmedge.train.trainer.feature_cache import cache_features
from mmedge.train.trainer.loop import FitConfig
from mmedge.train.trainer.supervised import SupervisedTask

_CORE_FLOPS = 5e10  # Typical FP32 matrix multiplication throughput of one CPU core.
_TYPICAL_EPOCH_COUNT = 10  # Without --epochs, the training loop chooses between 3 and 30.


def build_text_branches(dataset: Dataset, settings: GFunSettings, directory: Path) -> BranchLayout:
    """One branch for all text columns."""
    return _build_branches(dataset, list(build_text_sources(dataset, settings, directory)))


def build_image_branches(dataset: Dataset, settings: GFunSettings, directory: Path) -> BranchLayout:
    """One branch for each image or video column."""
    return _build_branches(dataset, list(build_media_sources(dataset, settings)))


def _build_branches(dataset: Dataset, sources: Sequence[BranchSource]) -> BranchLayout:
    branches = [
        build_view_branch(
            dataset, source.name, source.modality, source.recipe, [f"{source.name}_encoder"]
        )
        for source in sources
    ]
    return branches, get_pretrained_encoders(sources)


class LinearClassifier(Stage):
    outputs = ("vector",)

    def __init__(self, feature_count: int, loss: TaskLoss) -> None:
        super().__init__()
        self.loss = loss
        self.inputs = {"features": ("batch",)}
        self.linear = nn.Linear(feature_count, loss.task.output_width)

    def forward(self, features: Tensor) -> tuple[Tensor]:
        return (self.loss.to_outputs(self.linear(features)),)


class EncoderView:
    _logits: Array  # Set by `fit`: calibrated, for the held-out rows in `prediction_mask`.

    @staticmethod
    def build_stages(
        branch: Branch, loss: TaskLoss, settings: GFunSettings, sources: EncoderSources
    ) -> Sequence[Stage]:
        encoder = FeatureExtractor(branch, sources).requires_grad_(settings.fine_tune)
        return encoder, LinearClassifier(encoder.width, loss)

    def __init__(self, branch: Branch, stages: Sequence[Stage], context: StackingContext) -> None:
        encoder, classifier = stages
        assert isinstance(encoder, FeatureExtractor) and isinstance(classifier, LinearClassifier)
        self.branch, self.context = branch, context
        self.encoder, self.linear = encoder, classifier.linear
        # An encoder is fine-tuned once, on all training rows.
        self.is_cross_validated = not context.settings.fine_tune
        folds = context.folds
        is_present = get_input_mask(context.run.dataset.rows, branch.recipe.input_columns)
        self.training_rows = folds.training_rows[is_present[folds.training_rows]]
        self.prediction_mask = is_present[folds.held_out_rows]
        if not self.is_cross_validated:
            self.prediction_mask &= folds.is_validation
        self.held_out_rows = folds.held_out_rows[self.prediction_mask]

    def estimate_cost(self) -> float:
        """Assumes that no input is repeated, and that each text has `max_tokens` tokens."""
        recipe, settings = self.branch.recipe, self.context.settings
        assert isinstance(recipe, TextRecipe | ImageRecipe)
        if isinstance(recipe, TextRecipe):
            token_count = recipe.max_tokens
        else:
            token_count = recipe.patch_count * (VIDEO_FRAME_COUNT if recipe.kind == "video" else 1)
        layers = (module for module in self.encoder.modules() if isinstance(module, nn.Linear))
        weight_count = sum(layer.weight.numel() for layer in layers)
        seconds_per_row = 2 * weight_count * token_count / _CORE_FLOPS
        if settings.fine_tune:  # A backward pass costs two forward passes.
            passes_per_epoch = 3 * len(self.training_rows) + len(self.held_out_rows)
            return (settings.epochs or _TYPICAL_EPOCH_COUNT) * passes_per_epoch * seconds_per_row
        row_count = len(np.union1d(self.training_rows, self.held_out_rows))
        return row_count * seconds_per_row + PROBE_CPU_SECONDS

    def fit(self) -> None:
        self._require_rows(self.training_rows, "training")
        if self.context.settings.fine_tune:
            self._require_rows(self.held_out_rows, "validation")
            self._logits = self._fine_tune_encoder()
        else:
            self._logits = self._fit_linear_probe()

    def predict_out_of_fold(self) -> Array:
        posteriors = np.full((len(self.prediction_mask), self.branch.width), np.nan, np.float32)
        posteriors[self.prediction_mask] = self.context.folds.to_outputs(self._logits)
        return posteriors

    def _require_rows(self, rows: Array, split_name: str) -> None:
        if not len(rows):
            raise MmedgeError(
                f"No {split_name} row has an input for the {self.branch.modality} view. "
                "Change the split, or --ignore the view's column."
            )

    def _fit_linear_probe(self) -> Array:
        context, rows = self.context, np.union1d(self.training_rows, self.held_out_rows)
        features, index = cache_features(self.encoder, self.branch, rows, context.run)
        probes = fit_probes(features, index, self.training_rows, context, self.branch.name)
        logits = probes.predict_out_of_fold(self.held_out_rows)
        weight, bias = probes.get_final_weights()
        scale, shift = context.folds.fit_calibration(logits, self.held_out_rows)
        self.linear.load_state_dict(
            {"weight": torch.tensor((weight * scale).T), "bias": torch.tensor(bias * scale + shift)}
        )
        calibrated_logits: Array = logits * scale + shift
        return calibrated_logits

    def _fine_tune_encoder(self) -> Array:
        context, run, settings = self.context, self.context.run, self.context.settings
        model = _FineTuningModel(self.branch.name, self.encoder, self.linear)
        batches = BatchLoader(run.dataset.rows, [self.branch], run.checkpoint_directory)
        splits = self.training_rows.tolist(), self.held_out_rows.tolist()
        task = SupervisedTask(
            model, context.folds.loss, batches, context.folds.targets, splits, settings.batch_size
        )
        lr_multipliers = get_lr_multipliers(self.encoder, "features")
        schedule = FitConfig(settings, lr_multipliers, self.branch.name)
        context.fit_module(model.to(run.device), task, schedule)
        logits, scale, shift = task.calibrate()
        model.to(CPU)
        with torch.no_grad():
            self.linear.weight.mul_(scale[..., None])
            self.linear.bias.mul_(scale).add_(shift)
        return (logits * scale + shift).numpy()


class _FineTuningModel(nn.Module):
    """Maps a batch to logits. Every row must have the branch's input."""

    def __init__(self, branch_name: str, encoder: FeatureExtractor, linear: nn.Linear) -> None:
        super().__init__()
        self.branch_name, self.features, self.linear = branch_name, encoder, linear

    def forward(self, batch: Mapping[str, PreparedBranch]) -> Tensor:
        prepared, device = batch[self.branch_name], self.linear.weight.device
        features = compute_branch_vectors([self.features], prepared.buckets, device)
        with torch.autocast(device.type, enabled=False):
            logits: Tensor = self.linear(features)
        return logits[torch.tensor(prepared.index - 1, device=device)]
