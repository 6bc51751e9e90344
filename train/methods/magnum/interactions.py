"""An MLP across a row's columns, whose output is added to each of their nodes.

The compressor only sums nodes, so columns first meet in the head's single layer. That separates
classes, but cannot fit a surface such as a price by latitude and longitude.
"""

import math

import torch
from torch import Tensor, nn

_FREQUENCY_COUNT = 16
_AMPLITUDE_DECAY = 0.5  # As a power of the frequency, so that coarse structure is learned first.
_FEATURES_PER_COLUMN = 8


class ColumnInteractions(nn.Module):
    def __init__(self, number_count: int, node_count: int, node_width: int, width: int) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(torch.ones(_FREQUENCY_COUNT))  # In radians per unit of rank.
        shape = number_count, 2 * _FREQUENCY_COUNT, _FEATURES_PER_COLUMN
        self.periodic_weight = nn.Parameter(torch.randn(shape) / _FREQUENCY_COUNT**0.5)
        self.reduce_nodes = nn.Linear(node_width, _FEATURES_PER_COLUMN)
        input_width = (node_count + number_count) * _FEATURES_PER_COLUMN + number_count
        self.mlp = nn.Sequential(
            nn.Linear(input_width, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )

    def fit_frequencies(self, row_count: int) -> None:
        """More training rows resolve finer structure."""
        exponent = math.log10(2 * math.sqrt(row_count))
        self.frequencies.copy_(torch.logspace(0, exponent, _FREQUENCY_COUNT))

    def forward(self, hidden: Tensor, numbers: Tensor | None) -> Tensor:
        """From [B, nodes, node_width] and [B, numbers, features] to [B, width]."""
        features = [self.reduce_nodes(hidden).flatten(1)]
        if numbers is not None:
            ranks, is_present = numbers[..., :1], numbers[..., 1:2]
            angles, amplitudes = ranks * self.frequencies, self.frequencies**-_AMPLITUDE_DECAY
            waves = torch.cat([angles.sin() * amplitudes, angles.cos() * amplitudes], -1)
            periodic = (waves.transpose(0, 1) @ self.periodic_weight).transpose(0, 1)
            # Ranks compress the tails, in which a regression's target keeps changing.
            logits = ((0.005 + ranks) / (1.005 - ranks)).log()
            features.append((torch.cat([periodic, logits], -1) * is_present).flatten(1))
        context: Tensor = self.mlp(torch.cat(features, 1))
        return context
