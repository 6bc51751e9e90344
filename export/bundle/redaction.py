"""Removing from a checkpoint's metadata what a bundle must not disclose."""

import logging
from dataclasses import replace

from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.preprocessing.tabular import TabularRecipe
from mmedge.runtime.preprocessing.tfidf import TermsRecipe
from mmedge.train.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def redact_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint with the same outputs, whose category values are hashed."""
    metadata, branches = checkpoint.metadata, checkpoint.metadata.spec.branches
    if metadata.format_version == 1 and any(
        isinstance(branch.recipe, TabularRecipe | TermsRecipe) for branch in branches
    ):
        log.warning(
            "This checkpoint of 0.1.0 needs values of single training rows, which the bundle "
            "keeps: exact quantiles, and hashes of rare categories and words. Train again for a "
            "bundle without them."
        )
    spec = metadata.spec.model_copy(update={"branches": list(map(_redact_branch, branches))})
    return replace(checkpoint, metadata=metadata.model_copy(update={"spec": spec}))


def _redact_branch(branch: Branch) -> Branch:
    if not isinstance(recipe := branch.recipe, TabularRecipe):
        return branch
    vocabularies = [vocabulary.redact() for vocabulary in recipe.vocabularies]
    recipe = recipe.model_copy(update={"vocabularies": vocabularies})
    return branch.model_copy(update={"recipe": recipe})
