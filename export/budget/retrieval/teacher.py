"""The checkpoint's embeddings as a distillation target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmedge.export.budget.branch_outputs import BranchOutputs, HeadInput
from mmedge.export.budget.row_sample import RowSample
from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.bundle.spec import TEMPERATURE, Embedding
from mmedge.train.stage import Stage


@dataclass(frozen=True)
class EmbeddingTeacher:
    """The loss is the cosine distance of every embedding that depends on the student."""

    stages: Mapping[str, Stage]
    embeddings: Sequence[Embedding]
    rows: RowSample
    branch_outputs: Mapping[str, BranchOutputs]

    refits_head = False

    def sample_drop_masks(self, row_count: int, rng: np.random.Generator) -> Arrays:
        return {name: np.zeros(row_count, bool) for name in self.branch_outputs}

    def compute_student_loss(
        self, branch_name: str, student_output: HeadInput, row_indices: Array, drop_masks: Arrays
    ) -> Tensor:
        teacher_inputs = {
            name: outputs.gather_rows(row_indices) for name, outputs in self.branch_outputs.items()
        }
        student_inputs = teacher_inputs | {branch_name: student_output}
        distances = []
        for embedding in self.embeddings:
            if branch_name in embedding.branches:
                student_vectors = self._run_embedding(embedding, student_inputs)
                teacher_vectors = self._run_embedding(embedding, teacher_inputs)
                distances.append(1 - (student_vectors * teacher_vectors).sum(1).mean())
        return torch.stack(distances).mean() / TEMPERATURE

    def _run_embedding(self, embedding: Embedding, inputs: Mapping[str, HeadInput]) -> Tensor:
        arguments = (tensor for name in embedding.branches for tensor in inputs[name])
        vectors: Tensor = self.stages[str(embedding.stage)](*arguments)[0]
        return vectors
