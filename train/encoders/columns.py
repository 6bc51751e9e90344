"""The encoder of number, date and category columns."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.runtime.preprocessing.categories import FIRST_VALUE_CODE, UNKNOWN_CODE
from mmedge.runtime.preprocessing.tabular import NUMERIC_FEATURE_COUNT, TabularRecipe

_COLUMN_WIDTH = 64
_CATEGORY_DROPOUT = 0.05
_QUANTILE_SAMPLE_SIZE = 32


class TabularEncoder(nn.Module):
    """One node per column: an MLP layer for a number or a date, an embedding for a category.

    With more than `max_node_count` columns, each node is a sum of several. MAGNUM's compressor
    takes quadratic time in the node count, and its graph has a step for every two nodes.
    """

    output_dim = _COLUMN_WIDTH

    def __init__(
        self, recipe: TabularRecipe, input_names: Sequence[str], max_node_count: int | None = None
    ) -> None:
        super().__init__()
        self.input_names, self.column_count = input_names, len(recipe.input_columns)
        self.node_count = min(self.column_count, max_node_count or self.column_count)
        if number_count := len(recipe.scales):
            weight = torch.randn(number_count, NUMERIC_FEATURE_COUNT, _COLUMN_WIDTH) * 0.3
            # Each ReLU starts with a large slope, and with its breakpoint at a random quantile.
            weight[:, 0] *= 10
            weight[:, 1] = -weight[:, 0] * torch.rand(number_count, _COLUMN_WIDTH)
            self.weight = nn.Parameter(weight)
            self.bias = nn.Parameter(torch.randn(number_count, _COLUMN_WIDTH) * 0.3)
        if recipe.vocabularies:
            sizes = torch.tensor([len(v.values) + FIRST_VALUE_CODE for v in recipe.vocabularies])
            self.offsets = nn.Buffer((sizes.cumsum(0) - sizes).int(), persistent=False)
            # A column's embeddings start near one center, and separate only if the loss requires.
            centers = torch.randn(len(sizes), _COLUMN_WIDTH).repeat_interleave(sizes, 0) * 0.5
            self.embeddings = nn.Parameter(centers + torch.randn_like(centers) * 0.1)
        if self.node_count < self.column_count:
            self.node_bias = nn.Parameter(-self._estimate_node_means(recipe))

    def forward(self, *inputs: Tensor) -> Tensor:
        hidden = self._encode_columns(dict(zip(self.input_names, inputs, strict=True)))
        if self.node_count == self.column_count:
            return hidden
        return self._merge_columns(hidden) + self.node_bias

    def _encode_columns(self, inputs_by_name: Mapping[str, Tensor]) -> Tensor:
        nodes = []
        if (numbers := inputs_by_name.get("numbers")) is not None:
            with torch.autocast(numbers.device.type, enabled=False):
                hidden = (numbers.transpose(0, 1) @ self.weight).transpose(0, 1)
            nodes.append(F.relu(hidden + self.bias))
        if (codes := inputs_by_name.get("categories")) is not None:
            if self.training:  # So that a value unseen in training has a trained embedding.
                is_dropped = torch.rand(codes.shape, device=codes.device) < _CATEGORY_DROPOUT
                codes = torch.where(is_dropped, UNKNOWN_CODE, codes)
            nodes.append(F.embedding(codes + self.offsets, self.embeddings))
        return torch.cat(nodes, dim=1)

    def _merge_columns(self, hidden: Tensor) -> Tensor:
        """Column i joins node i % node_count. The scale preserves the variance."""
        hidden = F.pad(hidden, (0, 0, 0, -self.column_count % self.node_count))
        group_size = math.ceil(self.column_count / self.node_count)
        groups = torch.unflatten(hidden, 1, (group_size, self.node_count))
        return groups.sum(1) / math.sqrt(group_size)

    @torch.no_grad()
    def _estimate_node_means(self, recipe: TabularRecipe) -> Tensor:
        """Unless it is subtracted, the mean of a sum of many ReLUs dwarfs its variation."""
        numbers = torch.zeros(_QUANTILE_SAMPLE_SIZE, len(recipe.scales), NUMERIC_FEATURE_COUNT)
        numbers[..., 0], numbers[..., 1] = torch.linspace(0, 1, len(numbers))[:, None], 1
        codes = torch.full((len(numbers), len(recipe.vocabularies)), UNKNOWN_CODE)
        inputs = {"numbers": numbers, "categories": codes}
        hidden = self._encode_columns({name: inputs[name] for name in self.input_names})
        return self._merge_columns(hidden).mean(0)
