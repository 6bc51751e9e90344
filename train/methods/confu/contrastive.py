"""Contrastive alignment as a task for the training loop."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mmedge.runtime.arrays import Array, Arrays
from mmedge.runtime.bundle.data_splits import TRAIN, VAL
from mmedge.runtime.bundle.spec import TEMPERATURE, Embedding
from mmedge.runtime.evaluation.retrieval_metrics import (
    MISSING_RANK,
    RetrievalDirection,
    compute_ranks_by_direction,
    compute_recalls,
    list_retrieval_directions,
)
from mmedge.runtime.preprocessing.buckets import PreparedBranch
from mmedge.runtime.system.threads import prefetch_items
from mmedge.train.data.batches import BatchLoader, sample_shuffled_batches
from mmedge.train.methods.confu.model import ConFu
from mmedge.train.stage import compute_head_input
from mmedge.train.trainer.run import TrainingRun

_MAX_VALIDATION_ROWS = 2000
_MASKED_LOGIT = -60.0  # Negligible beside -1 / TEMPERATURE. `exp` is slow if it underflows.
_MIN_CHANCE_RANK = 0.45  # A rank over the gallery's size has a mean of 0.5 by chance.

# Row indices, and inputs by branch.
type ContrastiveBatch = tuple[Array, dict[str, PreparedBranch]]


def info_nce(a: Tensor, b: Tensor, a_keys: Tensor, b_keys: Tensor) -> Tensor:
    """Symmetric InfoNCE. All targets with the same key as a row's target count as positives."""
    similarities = a @ b.T / TEMPERATURE

    def compute_directed_loss(logits: Tensor, target_keys: Tensor) -> Tensor:
        positive_logits = torch.where(target_keys[:, None] == target_keys, logits, _MASKED_LOGIT)
        return (logits.logsumexp(1) - positive_logits.logsumexp(1)).mean()

    a_to_b = compute_directed_loss(similarities, b_keys)
    return (a_to_b + compute_directed_loss(similarities.T, a_keys)) / 2


class ContrastiveTask:
    metric = "mean Recall@1"

    def __init__(
        self,
        model: ConFu,
        run: TrainingRun,
        cached_features: Mapping[str, tuple[Array, Array]],
        fusion_weight: float,
        batch_size: int,
    ) -> None:
        """`cached_features` has the result of `cache_features` for each frozen encoder's branch."""
        dataset, self.device = run.dataset, run.device
        self.model, self.cached_features, self.batch_size = model, cached_features, batch_size
        uncached = [branch for branch in model.branches if branch.name not in cached_features]
        self.batches = BatchLoader(dataset.rows, uncached, run.checkpoint_directory)
        self.training_rows = np.array(dataset.get_split_indices(TRAIN))
        validation_rows = np.random.default_rng(0).permutation(dataset.get_split_indices(VAL))
        self.validation_rows = validation_rows[:_MAX_VALIDATION_ROWS]
        cell_ids = {
            branch.name: np.unique(hashes, return_inverse=True)[1]
            for branch, hashes in zip(model.branches, dataset.splits.cells.T, strict=True)
        }
        self.input_keys = {
            embedding.name: np.ravel_multi_index(
                [cell_ids[name] for name in embedding.branches],
                [dataset.rows.row_count] * len(embedding.branches),
            )
            for embedding in model.embeddings
        }
        self.fusion_weight = fusion_weight
        # Each pair of modalities once, and each fused pair against the third modality.
        directions = list_retrieval_directions(model.embeddings)
        self.fused_directions = [d for d in directions if len(d.query.branches) == 2]
        self.pairwise_directions = [
            d for d in directions if len(d.query.branches) == 1 and d.query.name < d.target.name
        ]
        self.detaches_pairwise_terms = False  # Whether they train only the projections.

    def count_distinct_validation_rows(self) -> int:
        keys = np.column_stack([keys[self.validation_rows] for keys in self.input_keys.values()])
        return len(np.unique(keys, axis=0))

    def sample_epoch(self, rng: np.random.Generator) -> Sequence[Array]:
        return sample_shuffled_batches(self.training_rows, self.batch_size, rng)

    def prepare_batch(
        self, rows: Array, rng: np.random.Generator | None = None
    ) -> ContrastiveBatch:
        inputs = self.batches.prepare_batch(rows)
        for name, (features, index) in self.cached_features.items():
            is_present = index[rows] >= 0
            bucket = {"features": features[index[rows][is_present]].astype(np.float32)}
            inputs[name] = PreparedBranch(
                is_present.cumsum(dtype=np.int32) * is_present, [bucket] if is_present.any() else []
            )
        return rows, inputs

    def compute_loss(self, batch: ContrastiveBatch) -> Tensor:
        rows, inputs = batch
        branch_outputs = self._run_branches(inputs)
        embeddings = pairwise_embeddings = self._run_embeddings(
            self.model.embeddings, branch_outputs
        )
        if self.detaches_pairwise_terms:
            pairwise_embeddings = self._run_embeddings(
                [direction.target for direction in self.fused_directions],
                {name: tensor.detach() for name, tensor in branch_outputs.items()},
            )
        return self._compute_loss(rows, pairwise_embeddings, embeddings, self._get_masks(inputs))

    def validate(self) -> tuple[float, float]:
        embeddings = self.embed_rows(self.validation_rows)
        top1_recalls = [
            recall
            for ranks in self._compute_validation_ranks(embeddings).values()
            if (recall := compute_recalls(ranks)["r1"]) is not None
        ]
        masks = {name: ~np.isnan(array[:, 0]) for name, array in embeddings.items()}
        tensors = {
            name: torch.tensor(array, device=self.device) for name, array in embeddings.items()
        }
        loss = self._compute_loss(self.validation_rows, tensors, tensors, masks)
        return float(np.mean(top1_recalls or 0.0)), loss.item()

    def is_at_chance(self, directions: Sequence[RetrievalDirection]) -> bool:
        """Whether these directions rank the validation rows' targets no better than chance."""
        ranks_by_direction = self._compute_validation_ranks(self.embed_rows(self.validation_rows))
        relative_ranks = []
        for direction in directions:
            ranks = ranks_by_direction[str(direction)]
            is_ranked = ranks != MISSING_RANK
            target_keys = self.input_keys[direction.target.name][self.validation_rows[is_ranked]]
            if (gallery_size := len(np.unique(target_keys))) > 1:
                relative_ranks.append(ranks[is_ranked].mean() / (gallery_size - 1))
        return bool(relative_ranks and np.mean(relative_ranks) > _MIN_CHANCE_RANK)

    def _compute_validation_ranks(self, embeddings: Arrays) -> dict[str, Array]:
        input_keys = {name: keys[self.validation_rows] for name, keys in self.input_keys.items()}
        return compute_ranks_by_direction(self.model.embeddings, embeddings, input_keys)

    @torch.no_grad()
    def embed_rows(self, rows: Array) -> Arrays:
        """Each embedding by name, with NaN for a row that lacks one of its inputs."""
        chunks = np.array_split(rows, 1 + len(rows) // self.batch_size)
        batches = prefetch_items(map(self.prepare_batch, chunks))
        results = [
            (
                self._run_embeddings(self.model.embeddings, self._run_branches(inputs)),
                self._get_masks(inputs),
            )
            for _, inputs in batches
        ]
        return {
            name: np.concatenate(
                [
                    np.where(masks[name][:, None], embeddings[name].cpu().numpy(), np.nan)
                    for embeddings, masks in results
                ]
            )
            for name in self.input_keys
        }

    def _run_branches(self, inputs: Mapping[str, PreparedBranch]) -> dict[str, Tensor]:
        branch_outputs = dict[str, Tensor]()
        for branch in self.model.branches:
            first_stage = 1 if branch.name in self.cached_features else 0
            stages = [self.model.stages[name] for name in branch.stages[first_stage:]]
            vectors, index = compute_head_input(
                stages, inputs[branch.name], branch.width, self.device
            )
            branch_outputs |= {f"{branch.name}_vectors": vectors, f"{branch.name}_index": index}
        return branch_outputs

    def _run_embeddings(
        self, embeddings: Sequence[Embedding], branch_outputs: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        return {
            embedding.name: self.model.stages[str(embedding.stage)].run(branch_outputs)["embedding"]
            for embedding in embeddings
        }

    def _get_masks(self, inputs: Mapping[str, PreparedBranch]) -> Arrays:
        """By embedding name, a mask of the rows that have all of its inputs."""
        return {
            embedding.name: np.all([inputs[name].index for name in embedding.branches], 0)
            for embedding in self.model.embeddings
        }

    def _compute_loss(
        self,
        rows: Array,
        pairwise_embeddings: Mapping[str, Tensor],
        fused_embeddings: Mapping[str, Tensor],
        masks: Arrays,
    ) -> Tensor:
        total = torch.zeros((), device=self.device, requires_grad=True)
        for directions, embeddings, weight in (
            (self.pairwise_directions, pairwise_embeddings, 1 - self.fusion_weight),
            (self.fused_directions, fused_embeddings, self.fusion_weight),
        ):
            for direction in directions if weight else ():
                names = direction.query.name, direction.target.name
                if (is_paired := masks[names[0]] & masks[names[1]]).any():
                    vectors = (embeddings[name][np.flatnonzero(is_paired)] for name in names)
                    keys = (
                        torch.tensor(self.input_keys[name][rows[is_paired]], device=self.device)
                        for name in names
                    )
                    with torch.autocast(self.device.type, enabled=False):
                        total = total + weight / len(directions) * info_nce(*vectors, *keys)
        return total
