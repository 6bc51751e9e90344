"""The variants of a branch: unpruned or pruned, at each precision, on full or truncated text."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmedge.export.budget.branch_outputs import BranchOutputs, prepare_buckets
from mmedge.export.budget.candidate_builder import CandidateBuilder, LoadedBranch, TargetMachine
from mmedge.export.budget.distillation import BranchDistiller
from mmedge.export.budget.row_sample import RowSample
from mmedge.export.bundle.stage_writer import ExportableStage
from mmedge.runtime.backends.bucket_limits import HOST_BUCKET_LIMIT
from mmedge.runtime.bundle.manifest import Precision
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.bundle.verification import SelfTestError
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.preprocessing.text import TextRecipe
from mmedge.train.encoders.pruning import PruningConfig, prune_encoder

log = logging.getLogger(__name__)

_TRUNCATED_TOKEN_FRACTION = 0.65  # The fraction of all tokens that truncation keeps.
_LENGTH_SAMPLE_ROWS = 512


class VariantKey(NamedTuple):
    precision: Precision
    is_truncated: bool = False


@dataclass(frozen=True)
class BranchVariant:
    source_name: str  # The checkpoint branch that it replaces.
    branch: Branch
    stages: Sequence[ExportableStage]
    precision: Precision
    validation_outputs: BranchOutputs
    cost: float
    description: str


@dataclass(eq=False)
class CompiledBranch:
    """One set of weights for a branch, the checkpoint's or a student's, and its variants."""

    source: Branch
    branch: Branch
    stages: Sequence[ExportableStage]
    pruning: PruningConfig | None = None
    training_outputs: BranchOutputs | None = None
    variants: dict[VariantKey, BranchVariant] = field(default_factory=dict)

    def get_variant(self, key: VariantKey) -> BranchVariant:
        """Fall back to the untruncated variant, and then to the most precise one."""
        most_precise = list(self.variants.values())[-1]
        return self.variants.get(key) or self.variants.get(VariantKey(key.precision), most_precise)


def build_unpruned_branch(builder: CandidateBuilder, source: Branch) -> CompiledBranch:
    stages = [builder.checkpoint.stages[name] for name in source.stages]
    return CompiledBranch(source, source, builder.build_exportables(source, stages))


def distill_pruned_branch(
    builder: CandidateBuilder, distiller: BranchDistiller, pruning: PruningConfig, time_limit: float
) -> CompiledBranch:
    source = distiller.source
    encoder, *later_stages = (builder.checkpoint.stages[name] for name in source.stages)
    stages = [prune_encoder(encoder, pruning), *copy.deepcopy(later_stages)]
    branch = source.model_copy(update={"recipe": pruning.recipe})
    distiller.train_student(branch, stages, pruning, time_limit)
    return CompiledBranch(source, branch, builder.build_exportables(branch, stages), pruning)


def add_variants(
    compiled: CompiledBranch,
    builder: CandidateBuilder,
    machine: TargetMachine,
    precisions: Sequence[Precision],
    training: RowSample,
    validation: RowSample,
    needs_training_outputs: bool,
) -> None:
    """Fill `compiled.variants`, skipping the precisions that fail to export or verify."""
    branch = compiled.branch
    for precision in precisions:
        if precision == "int8":
            builder.set_calibration_inputs(branch, compiled.stages[0], training)
        try:
            with builder.load_branch(branch, compiled.stages, precision, machine) as loaded:
                truncated = None
                if not compiled.variants:  # Only the cheapest precision gets a truncated variant.
                    truncated = _truncate_text(branch, builder.checkpoint_directory, training)
                for variant_branch in filter(None, (truncated, branch)):
                    key = VariantKey(precision, is_truncated=variant_branch is truncated)
                    compiled.variants[key] = _measure_variant(
                        compiled, variant_branch, precision, loaded, validation
                    )
                if needs_training_outputs and compiled.training_outputs is None:
                    compiled.training_outputs = loaded.encode_rows(branch, training)
        except SelfTestError as error:
            log.info(f"Skipping {error.stage} in {precision}: its error exceeds the tolerance.")
        except MmedgeError as error:
            log.info(f"Skipping {branch.stages[0]} in {precision}. {error}")


def _measure_variant(
    compiled: CompiledBranch,
    branch: Branch,
    precision: Precision,
    loaded: LoadedBranch,
    rows: RowSample,
) -> BranchVariant:
    details = [compiled.pruning.description] if compiled.pruning else []
    if branch != compiled.branch and isinstance(branch.recipe, TextRecipe):
        details.append(f"{branch.recipe.max_tokens} tokens")
    description = branch.modality
    if branch.has_encoder:
        description += f" ({', '.join([*details, precision])})"
    outputs, cost = loaded.measure_cost(branch, rows)
    if branch.has_encoder and not loaded.machine.uses_flop_counts:
        log.info(f"  {description}: {1000 * cost:.2f} ms per row")
    return BranchVariant(
        compiled.source.name, branch, compiled.stages, precision, outputs, cost, description
    )


def _truncate_text(branch: Branch, checkpoint_directory: Path, rows: RowSample) -> Branch | None:
    """Return `branch` with the largest `max_tokens` that removes enough tokens, if one does."""
    recipe = branch.recipe
    if not isinstance(recipe, TextRecipe):
        return None
    sample = rows.take_distinct_inputs(branch, _LENGTH_SAMPLE_ROWS)
    buckets = prepare_buckets(branch, checkpoint_directory, sample, HOST_BUCKET_LIMIT)
    lengths = np.concatenate([np.zeros(1), *(bucket["lengths"] for bucket in buckets)])
    min_tokens = 16 * len(recipe.columns)
    for max_tokens in reversed(
        range(min_tokens, recipe.max_tokens, HOST_BUCKET_LIMIT.pad_multiple)
    ):
        if np.minimum(lengths, max_tokens).sum() <= _TRUNCATED_TOKEN_FRACTION * lengths.sum():
            return branch.model_copy(update={"recipe": recipe.shorten(max_tokens)})
    return None
