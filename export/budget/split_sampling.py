"""Reading the training table into one row sample per split."""

from pathlib import Path

import numpy as np

from mmedge.export.budget.objective import select_objective
from mmedge.export.budget.row_sample import RowSample
from mmedge.runtime.bundle.data_splits import TRAIN
from mmedge.runtime.bundle.spec import ModelSpec
from mmedge.runtime.errors import MmedgeError
from mmedge.runtime.evaluation.row_selection import RowSelection
from mmedge.runtime.tables.row_batch import concat_row_batches, select_rows
from mmedge.train.checkpoint import GROUPS_FILE


def read_split_samples(
    checkpoint_directory: Path, spec: ModelSpec, selection: RowSelection
) -> dict[int, RowSample]:
    """`selection` must include the label column, if the model has one."""
    groups_path = checkpoint_directory / GROUPS_FILE
    if not groups_path.is_file():
        raise MmedgeError(f"--max-drop needs {groups_path}, which is missing. Train again.")
    groups = np.load(groups_path)[selection.training_table_indices]
    strata = spec.label.compute_strata(selection.labels) if spec.label else selection.labels
    objective = select_objective(spec)
    shuffled = np.random.default_rng(0).permutation(len(groups))
    shuffled = shuffled[objective.get_usable_row_mask(selection.labels)[shuffled]]
    indices_by_split = {
        split: shuffled[selection.splits[shuffled] == split][:max_rows]
        for split, max_rows in objective.max_rows_by_split.items()
    }
    if not len(indices_by_split[TRAIN]):
        raise MmedgeError(
            "--max-drop refits on the checkpoint's training rows, and the table has none "
            "of them. Pass the training table, with its labels and media, as --data."
        )
    row_mask = np.zeros(len(groups), bool)
    row_mask[np.concatenate(list(indices_by_split.values()))] = True
    batch = concat_row_batches(list(selection.iter_batches(row_mask)))
    batch_indices = row_mask.cumsum() - 1
    return {
        split: RowSample(
            select_rows(batch, batch_indices[row_indices].tolist()),
            selection.labels[row_indices],
            strata[row_indices],
            groups[row_indices],
        )
        for split, row_indices in indices_by_split.items()
    }
