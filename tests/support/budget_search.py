"""Patches that fit the budget search to tiny encoders."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from mmedge.export.budget import candidates, distillation
from mmedge.export.budget.candidate_builder import LoadedBranch
from mmedge.export.budget.candidates import CandidatePool
from mmedge.export.budget.cascade import teacher
from mmedge.export.budget.split_sampling import read_split_samples
from mmedge.runtime.bundle.data_splits import DataSplits
from mmedge.runtime.evaluation.row_selection import RowSelection, get_label_column
from mmedge.runtime.tables.table_reader import ReadOptions
from mmedge.train.checkpoint import read_checkpoint_metadata


def read_samples(checkpoint, table):
    """The rows of each split that a search would use."""
    spec, splits = read_checkpoint_metadata(checkpoint).spec, DataSplits.load(checkpoint)
    selection = RowSelection(splits, spec, table, ReadOptions(), get_label_column(spec))
    return read_split_samples(checkpoint, spec, selection)


@contextmanager
def reuse_traces():
    """Trace each checkpoint's unpruned branches once, for all of its searches."""
    build_branch, branches = candidates.build_unpruned_branch, {}

    def build_or_reuse(builder, source):
        key = builder.spec.identity, source.name
        if key not in branches:
            branches[key] = build_branch(builder, source)
        return replace(branches[key], variants={})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "build_unpruned_branch", build_or_reuse)
        yield


@contextmanager
def use_short_head_refit():
    """Less training than a real model needs. Unlike a time limit, this is deterministic."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teacher, "_REFIT_STEPS", 15)
        patch.setattr(teacher, "_REFIT_BATCH_SIZE", 64)
        yield


@contextmanager
def use_short_distillation():
    """One student per encoder, for a few epochs."""
    list_configs = candidates.list_pruning_configs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distillation, "_MAX_EPOCHS", 4)
        patch.setattr(candidates, "list_pruning_configs", lambda *args: list_configs(*args)[:1])
        yield


@contextmanager
def use_synthetic_costs():
    """Tiny encoders take no measurable time, so each gets a cost from its depth and image size."""
    original_init = CandidatePool.__init__

    def measure_cost(self, branch, rows):
        layer_count = sum(name.endswith(".up") for name, _ in self.encoder.stage.named_modules())
        speedup = 2 if self.manifest.get_precision("cpu") == "int8" else 1
        cost = layer_count * getattr(branch.recipe, "size", 8) ** 2 / speedup
        return self.encode_rows(branch, rows), cost

    def init_with_exact_cost(self, *args):
        original_init(self, *args)
        self.exact_cost = 4 * (32**2 + 8**2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoadedBranch, "measure_cost", measure_cost)
        patch.setattr(CandidatePool, "__init__", init_with_exact_cost)
        yield
