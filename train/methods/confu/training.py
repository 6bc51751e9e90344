"""Training ConFu: contrastive alignment, then linear probes if the table has a label."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from mmedge.runtime.arrays import Array
from mmedge.runtime.bundle.data_splits import TEST, TRAIN, VAL
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.evaluation.linear_probes import fit_logistic_regression
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tasks.protocol import PredictionTask
from mmedge.train.data.batches import BatchLoader, get_input_mask
from mmedge.train.data.dataset import Dataset
from mmedge.train.data.recipe_fitting import fit_tabular_recipe
from mmedge.train.encoders.custom_modules import CustomModules
from mmedge.train.encoders.factory import FeatureExtractor
from mmedge.train.encoders.pretrained import get_lr_multipliers
from mmedge.train.methods.branches import (
    BranchLayout,
    BranchSource,
    build_media_sources,
    build_text_sources,
    check_class_count,
    get_pretrained_encoders,
)
from mmedge.train.methods.confu.contrastive import ContrastiveTask
from mmedge.train.methods.confu.model import (
    EMBEDDING_DIM,
    NECK_DIM,
    PATTERN_COUNT,
    ConFu,
    LinearProbeHead,
    Neck,
)
from mmedge.train.methods.confu.regularization import fit_best_candidate
from mmedge.train.methods.confu.settings import ConFuSettings
from mmedge.train.stage import CPU, HEAD, compute_branch_vectors
from mmedge.train.tasks import create_task_loss
from mmedge.train.trainer.feature_cache import cache_features
from mmedge.train.trainer.loop import EpochRecord
from mmedge.train.trainer.run import TrainingRun

log = logging.getLogger(__name__)

MODALITY_COUNT = 3
_PRETRAINED_LR_MULTIPLIER = 0.05
_MAX_SAMPLE_SIZE = 20_000  # Rows for feature statistics, and for fitting a probe.
_FINE_TUNING_SAMPLE_SIZE = 512  # Smaller, since these rows are encoded only for the statistics.


def validate_columns(columns: Sequence[ColumnSpec]) -> None:
    if len(columns) != MODALITY_COUNT:
        listing = ", ".join(f"{column.name!r} ({column.kind})" for column in columns) or "none"
        raise MmedgeError(
            f"ConFu needs exactly three modalities, one column each, and has {len(columns)}: "
            f"{listing}. Name the three with --text, --image, --audio, --video, --signal, --number "
            "or --category."
        )
    names = [column.name for column in columns]
    if collisions := {f"{first}+{second}" for first in names for second in names} & set(names):
        raise MmedgeError(
            f"The column {collisions.pop()!r} has the name of a fused pair. Rename it."
        )


def build_branches(
    dataset: Dataset,
    settings: ConFuSettings,
    checkpoint_directory: Path,
    custom_modules: CustomModules,
) -> BranchLayout:
    """One branch for each column, in column order."""
    check_class_count(dataset, "ConFu")
    if settings.own_fusions and not settings.fusion_weight:
        raise MmedgeError("With --fusion-weight 0 no fusion is trained. Omit `fusions`.")
    sources = [
        *build_text_sources(dataset, settings, checkpoint_directory, concatenate=False),
        *build_media_sources(dataset, settings),
    ]
    for column_index, column in enumerate(dataset.columns):
        if recipe := fit_tabular_recipe(dataset, [column]):
            sources.append(BranchSource(f"tabular{column_index}", column.name, recipe, None))
    branches = []
    for column in dataset.columns:
        (source,) = (source for source in sources if source.recipe.input_columns == [column.name])
        name, custom_encoder = source.name, custom_modules.get_encoder(column.name)
        branches.append(
            Branch(
                name=name,
                modality=column.name,
                recipe=source.recipe,
                stages=[f"{name}_encoder", *[f"{name}_neck"] * (custom_encoder is None)],
                width=getattr(custom_encoder, "output_dim", NECK_DIM),
            )
        )
    return branches, get_pretrained_encoders(sources)


def train_network(
    model: ConFu, settings: ConFuSettings, run: TrainingRun
) -> tuple[PredictionTask | None, list[EpochRecord]]:
    dataset, cached_features, lr_multipliers = run.dataset, {}, dict[str, float]()
    for branch in model.branches:
        if branch.recipe.kind == "tabular":
            _standardize_tabular_branch(model, branch, run)
        if not branch.has_encoder or len(branch.stages) == 1:
            continue
        encoder, neck = (model.stages[name] for name in branch.stages)
        assert isinstance(encoder, FeatureExtractor) and isinstance(neck, Neck)
        is_present = get_input_mask(dataset.rows, branch.recipe.input_columns)
        training_rows = np.flatnonzero(is_present & (dataset.splits.parts == TRAIN))
        if not len(training_rows):
            raise MmedgeError(
                f"No training row has a value in the column {branch.modality!r}. Change the split."
            )
        if settings.fine_tune:
            sample_rows = training_rows[:: 1 + len(training_rows) // _FINE_TUNING_SAMPLE_SIZE]
            features, index = cache_features(encoder, branch, sample_rows, run)
            lr_multipliers |= get_lr_multipliers(
                encoder, branch.stages[0], _PRETRAINED_LR_MULTIPLIER
            )
        else:
            sample_rows = training_rows[:: 1 + len(training_rows) // _MAX_SAMPLE_SIZE]
            rows = np.flatnonzero(is_present & (dataset.splits.parts != TEST))
            features, index = cache_features(encoder, branch, rows, run)
            cached_features[branch.name] = features, index
        _fit_standardization(neck, features[index[sample_rows]])
    task = ContrastiveTask(
        model.to(run.device), run, cached_features, settings.fusion_weight, settings.batch_size
    )
    history = fit_best_candidate(task, settings, lr_multipliers, run.resume_directory)
    if task.is_at_chance(task.pairwise_directions) and task.is_at_chance(task.fused_directions):
        log.warning(
            "Retrieval is no better than chance on the validation rows. Check that each row's "
            "three cells belong together, or add rows."
        )
    if dataset.label is None:
        return None, history
    log.info("Fitting a classifier for each subset of the modalities.")
    return _fit_probes(model, task, dataset), history


@torch.no_grad()
def _standardize_tabular_branch(model: ConFu, branch: Branch, run: TrainingRun) -> None:
    """A category's embeddings start nearly equal, and a fusion could not tell them apart."""
    encoder, neck = (model.stages[name] for name in branch.stages)
    assert isinstance(neck, Neck)
    rows = np.array(run.dataset.get_split_indices(TRAIN))
    batches = BatchLoader(run.dataset.rows, [branch], run.checkpoint_directory)
    prepared = batches.prepare_batch(rows[:: 1 + len(rows) // _MAX_SAMPLE_SIZE])[branch.name]
    if prepared.buckets:
        features = compute_branch_vectors([encoder.eval()], prepared.buckets, CPU)
        _fit_standardization(neck, features.numpy())


def _fit_standardization(neck: Neck, features: Array) -> None:
    """Without centering, most of the neck's dropout noise would come from the mean feature."""
    sample = torch.tensor(features).float()
    neck.centre.copy_(sample.mean(0))
    neck.gain.fill_(1 / max(float(sample.var(0, correction=0).mean().sqrt()), 1e-2))


def _fit_probes(model: ConFu, task: ContrastiveTask, dataset: Dataset) -> PredictionTask:
    """Fit one calibrated logistic regression for each pattern of present modalities.

    The decision rule is fitted on the last pattern that has rows, which is the most complete.
    """
    label = dataset.require_label()
    loss, class_count = create_task_loss(label), label.output_width

    def embed_split(split: int) -> tuple[Array, Array]:
        """Embeddings of shape [rows, embeddings, width], and labels."""
        rows = np.random.default_rng(0).permutation(dataset.get_split_indices(split))
        rows = rows[dataset.targets[rows] >= 0][:_MAX_SAMPLE_SIZE]
        embeddings = task.embed_rows(rows)
        stacked = np.stack([embeddings[embedding.name] for embedding in model.embeddings], 1)
        return stacked, dataset.targets[rows]

    training_split, validation_split = embed_split(TRAIN), embed_split(VAL)
    prior = loss.compute_prior(training_split[1])
    weight = np.zeros(
        (len(model.embeddings), EMBEDDING_DIM, PATTERN_COUNT, class_count), np.float32
    )
    bias = np.tile(prior.numpy(), (PATTERN_COUNT, 1))
    for pattern in range(1, PATTERN_COUNT):
        names = {branch.name for bit, branch in enumerate(model.branches) if pattern >> bit & 1}
        mask = np.array([names.issuperset(embedding.branches) for embedding in model.embeddings])
        features, labels = _select_complete_rows(*training_split, mask)
        if not len(labels):
            continue
        # The last row is the intercept.
        coefficients = fit_logistic_regression(features, labels, class_count)
        coefficients[-1] -= bias[0]
        features, labels = _select_complete_rows(*validation_split, mask)
        logits = torch.tensor(features @ coefficients[:-1] + coefficients[-1])
        scale, shift = loss.fit_calibration(logits, labels, prior)
        probabilities = loss.to_outputs(logits * scale + shift).numpy()
        label = label.fit_decision_rule(probabilities, labels, training_split[1])
        weight[mask, :, pattern] = float(scale) * coefficients[:-1].reshape(
            -1, EMBEDDING_DIM, class_count
        )
        bias[pattern] = float(scale) * coefficients[-1] + shift.numpy()
    head = model.stages[HEAD]
    assert isinstance(head, LinearProbeHead)
    head.weight.copy_(torch.tensor(weight).reshape(head.weight.shape))
    head.bias.copy_(torch.tensor(bias).flatten())
    return label


def _select_complete_rows(embeddings: Array, labels: Array, mask: Array) -> tuple[Array, Array]:
    """The embeddings in `mask`, concatenated, and the labels, of the rows that have all of them."""
    features = embeddings[:, mask].reshape(len(embeddings), mask.sum() * EMBEDDING_DIM)
    is_complete = ~np.isnan(features).any(axis=1)
    return features[is_complete], labels[is_complete]
