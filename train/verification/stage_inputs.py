"""Generated inputs for the stages that run a pretrained encoder or a custom module."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmedge.runtime.arrays import Arrays
from mmedge.runtime.bundle.spec import Branch
from mmedge.runtime.preprocessing.buckets import SINGLE_BUCKET
from mmedge.runtime.tables.columns import ColumnSpec
from mmedge.runtime.tables.row_parsing import iter_parsed_batches
from mmedge.runtime.tables.table_reader import TableReader
from mmedge.train.encoders.pretrained import find_pretrained_encoders
from mmedge.train.stage import Network

_MAX_ATTEMPT_COUNT = 32


@dataclass(frozen=True)
class StageInputGenerator:
    network: Network
    columns: Sequence[ColumnSpec]
    checkpoint_directory: Path  # With the preprocessing files.

    def list_stage_names(self) -> list[str]:
        """List the first stages of branches, and the embedding stages, that have such a module."""
        names = [branch.stages[0] for branch in self.network.branches]
        names += [embedding.stage for embedding in self.network.embeddings if embedding.stage]
        return [
            name
            for name in names
            if (stage := self.network.stages[name]).has_opaque_module
            or any(find_pretrained_encoders(stage))
        ]

    def generate_inputs(self, stage_name: str, row_count: int) -> Arrays:
        rng, inputs = np.random.default_rng(row_count), {}
        for branch in self.network.branches:
            if branch.stages[0] == stage_name:
                return self._generate_bucket(branch, rng, row_count)
            vectors = rng.standard_normal((row_count, branch.width), np.float32)
            inputs[f"{branch.name}_vectors"] = vectors
            inputs[f"{branch.name}_index"] = np.arange(1, row_count + 1, dtype=np.int32)
        return {name: inputs[name] for name in self.network.stages[stage_name].inputs}

    def _generate_bucket(self, branch: Branch, rng: np.random.Generator, row_count: int) -> Arrays:
        """Retries, because duplicates are merged and unpadded inputs are split by length."""
        preprocessor = branch.recipe.load_preprocessor(self.checkpoint_directory)
        columns = [column for column in self.columns if column.name in branch.recipe.input_columns]
        for _ in range(_MAX_ATTEMPT_COUNT):
            cells = preprocessor.generate_cells(rng, row_count)
            rows = [{name: cells[name][i] for name in cells} for i in range(row_count)]
            _, batch = next(iter_parsed_batches(TableReader(rows), columns, row_count))
            bucket = preprocessor.prepare_inputs(batch, SINGLE_BUCKET).buckets[0]
            if all(len(array) == row_count for array in bucket.values()):
                break
        return bucket
