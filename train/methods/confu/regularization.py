"""Chooses ConFu's regularization on the validation rows.

The dropout that a small table needs prevents learning what only a pair of modalities determines.
So the first model has none, and a regularized one is trained only if the first overfits.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mmedge.train.methods.confu.contrastive import ContrastiveTask
from mmedge.train.methods.confu.settings import ConFuSettings
from mmedge.train.trainer.loop import (
    EpochRecord,
    FitConfig,
    find_best_epoch,
    fit_model,
    get_trained_weights,
)

log = logging.getLogger(__name__)

_OVERFIT_LOSS_RATIO = 1.02  # The last validation loss over the lowest.
_PLATEAU_EPOCHS = 2


@dataclass(frozen=True)
class Regularization:
    name: str
    # Without dropout, a faster neck collapses to the few features that tell one batch's rows apart.
    neck_lr_multiplier: float = 0.1
    neck_dropout: float = 0.0
    modality_dropout: float = 0.0
    has_bilinear_terms: bool = True
    detaches_pairwise_terms: bool = False


UNREGULARIZED = Regularization("unregularized")
# Modality dropout teaches a fusion which input is more reliable, if either identifies a row.
DROPOUT = Regularization(
    "dropout",
    neck_lr_multiplier=1.0,
    neck_dropout=0.3,
    modality_dropout=0.2,
    has_bilinear_terms=False,
)
# If no modality predicts another, the pairwise terms can only make the encoders memorize rows.
STOP_GRADIENT = Regularization("stop-gradient", detaches_pairwise_terms=True)


def is_overfitting(history: Sequence[EpochRecord]) -> bool:
    return history[-1].val_loss > _OVERFIT_LOSS_RATIO * min(epoch.val_loss for epoch in history)


def has_plateaued(history: Sequence[EpochRecord], score_tolerance: float) -> bool:
    scores = [epoch.val_score for epoch in history]
    earlier, recent = scores[:-_PLATEAU_EPOCHS], scores[-_PLATEAU_EPOCHS:]
    return bool(earlier) and max(recent) <= max(earlier) + score_tolerance


def fit_best_candidate(
    task: ContrastiveTask,
    settings: ConFuSettings,
    lr_multipliers: Mapping[str, float],
    resume_directory: Path,
) -> list[EpochRecord]:
    """Train `task.model`. The history has every candidate's epochs, the selected one's last."""
    model, initial_weights = task.model, get_trained_weights(task.model)
    # Retrieval directions that cannot be learned only add noise to the mean recall. The tolerance
    # is about two standard errors.
    tolerance = 0.1 / task.count_distinct_validation_rows() ** 0.5
    config = FitConfig(settings, lr_multipliers, score_tolerance=tolerance)

    def fit_candidate(candidate: Regularization, config: FitConfig) -> list[EpochRecord]:
        model.load_state_dict(initial_weights, strict=False)
        model.set_dropout(candidate.neck_dropout, candidate.modality_dropout)
        if not candidate.has_bilinear_terms:
            model.zero_bilinear_terms()
        task.detaches_pairwise_terms = candidate.detaches_pairwise_terms
        neck_multipliers = dict.fromkeys(model.list_neck_parameters(), candidate.neck_lr_multiplier)
        config = replace(
            config, phase=candidate.name, lr_multipliers={**lr_multipliers, **neck_multipliers}
        )
        return fit_model(model, task, config, resume_directory)

    def get_score(history: Sequence[EpochRecord]) -> float:
        return history[find_best_epoch(history, tolerance)].val_score

    def should_stop(history: Sequence[EpochRecord]) -> bool:
        return settings.regularize and has_plateaued(history, tolerance) and is_overfitting(history)

    baseline = fit_candidate(UNREGULARIZED, replace(config, should_stop=should_stop))
    if not (settings.regularize and is_overfitting(baseline)):
        return baseline
    needs_fusion = settings.fusion_weight and task.is_at_chance(task.pairwise_directions)
    candidate = STOP_GRADIENT if needs_fusion else DROPOUT
    log.info(f"The validation loss is rising. Training again with {candidate.name}.")
    regularized = fit_candidate(candidate, config)
    # A tie selects the regularized model, since the baseline is known to overfit.
    if get_score(regularized) >= get_score(baseline) - tolerance:
        return baseline + regularized
    log.info(f"The validation {task.metric} is higher without {candidate.name}.")
    return regularized + fit_candidate(UNREGULARIZED, config)
