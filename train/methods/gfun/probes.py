"""Cross-validated linear models on a view's precomputed features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mmedge.runtime.arrays import Array
from mmedge.train.data.batches import sample_shuffled_batches
from mmedge.train.methods.gfun.context import StackingContext
from mmedge.train.methods.gfun.folds import FINAL_FOLD, Folds

PROBE_CPU_SECONDS = 5.0  # Approximate: the default schedule has a nearly constant step count.

_MODEL_COUNT = FINAL_FOLD + 1
_FEATURE_NORM = 10.0  # Of a standardized feature vector. It sets AdamW's effective step size.
# The precision of a Gaussian prior on the weights, relative to the loss summed over unique inputs.
_PRIOR_PRECISION = 0.2 * _FEATURE_NORM**2
_MAX_SAMPLE_SIZE = 20_000
_CHUNK_SIZE = 4096


class FoldProbes(nn.Module):
    """Each fold's linear probe and the final one, trained jointly. It is its own training task."""

    metric = "log-likelihood"

    def __init__(
        self, features: Array, index: Array, training_rows: Array, folds: Folds, batch_size: int
    ) -> None:
        """The features of table row `r` are `features[index[r]]`."""
        super().__init__()
        self.features, self.index, self.training_rows = features, index, training_rows
        self.folds, self.batch_size = folds, batch_size
        unique_inputs = np.unique(index[training_rows])
        sample = features[_subsample(unique_inputs)].astype(np.float32)
        std = np.hypot(sample.std(0), 0.1 * sample.std(0).mean()) + 1e-6
        self.mean = torch.tensor(sample.mean(0))
        self.gain = torch.tensor(_FEATURE_NORM / std / len(std) ** 0.5)
        self.l2_penalty = _PRIOR_PRECISION / len(unique_inputs)
        width = len(folds.prior)
        self.weight = nn.Parameter(torch.zeros(len(std), _MODEL_COUNT, width))
        self.bias = nn.Parameter(torch.zeros(_MODEL_COUNT, width))

    def forward(self, rows: Array) -> Tensor:
        """Relative logits of shape [rows, models, width]."""
        x = (torch.tensor(self.features[self.index[rows]]).float() - self.mean) * self.gain
        return torch.einsum("rf,fmc->rmc", x, self.weight) + self.bias

    def sample_epoch(self, rng: np.random.Generator) -> Sequence[Array]:
        return sample_shuffled_batches(self.training_rows, self.batch_size, rng)

    def prepare_batch(self, rows: Array, rng: np.random.Generator) -> Array:
        return rows

    def compute_loss(self, batch: Array) -> Tensor:
        logits = (self(batch) + self.folds.prior).flatten(0, 1)
        targets = self.folds.targets[batch].repeat(_MODEL_COUNT, axis=0)
        is_training = torch.tensor(self.folds.fold_ids[batch][:, None] != np.arange(_MODEL_COUNT))
        losses = self.folds.loss.compute_row_losses(logits, targets) * is_training.flatten()
        return losses.mean() + self.l2_penalty / 2 * self.weight.square().sum() / _MODEL_COUNT

    def validate(self) -> tuple[float, float]:
        """The prior prevents overfitting, so the best epoch has the lowest training loss."""
        chunks = split_into_chunks(_subsample(self.training_rows))
        loss = float(np.mean([self.compute_loss(chunk).item() for chunk in chunks]))
        return -loss, loss

    @torch.no_grad()
    def predict_out_of_fold(self, rows: Array) -> Array:
        """Each row's logits from the model that was not fitted on it."""
        return np.concatenate(
            [
                self(chunk).numpy()[np.arange(len(chunk)), self.folds.fold_ids[chunk]]
                for chunk in split_into_chunks(rows)
            ]
        )

    def get_final_weights(self) -> tuple[Array, Array]:
        """The final model's weight and bias, with the standardization folded in."""
        weight = self.weight.detach()[:, FINAL_FOLD] * self.gain[:, None]
        return weight.numpy(), (self.bias.detach()[FINAL_FOLD] - self.mean @ weight).numpy()


def fit_probes(
    features: Array, index: Array, training_rows: Array, context: StackingContext, phase: str
) -> FoldProbes:
    batch_size = context.linear_settings.batch_size
    probes = FoldProbes(features, index, training_rows, context.folds, batch_size)
    context.fit_linear_module(probes, probes, phase)
    return probes


def split_into_chunks(rows: Array) -> list[Array]:
    return np.array_split(rows, 1 + len(rows) // _CHUNK_SIZE)


def _subsample(indices: Array) -> Array:
    return indices[:: 1 + len(indices) // _MAX_SAMPLE_SIZE]
