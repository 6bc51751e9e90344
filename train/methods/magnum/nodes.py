"""MAGNUM's low level: each modality's inputs become nodes of one width."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mmedge.runtime.preprocessing.tabular import TabularRecipe
from mmedge.train.encoders.columns import TabularEncoder
from mmedge.train.methods.magnum.interactions import ColumnInteractions
from mmedge.train.stage import Stage


class NodeStage(Stage):
    """An encoder, the projection, and the compressor's two linear maps of the nodes."""

    outputs = ("nodes", "logits", "values")

    def __init__(
        self, encoder: nn.Module, inputs: Mapping[str, tuple[str, ...]], width: int
    ) -> None:
        super().__init__()
        self.inputs, self.encoder = inputs, encoder
        self.project = nn.Linear(getattr(encoder, "output_dim"), width)  # noqa: B009
        self.score = nn.Linear(width, 1, bias=False)
        self.transform = nn.Linear(width, width, bias=False)
        self.interactions: ColumnInteractions | None = None

    def add_interactions(self, recipe: TabularRecipe) -> None:
        assert isinstance(self.encoder, TabularEncoder)
        self.interactions = ColumnInteractions(
            len(recipe.scales), self.encoder.node_count, *self.project.weight.shape[::-1]
        )

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.encoder(*inputs)
        with torch.autocast(hidden.device.type, enabled=False):  # Rounding changes the matching.
            nodes = self.project(hidden.float())
            if self.interactions:
                numbers = dict(zip(self.inputs, inputs, strict=True)).get("numbers")
                nodes = nodes + self.interactions(hidden.float(), numbers)[:, None]
            # TensorRT would merge two matrix products of `nodes`, then split them with 3 kernels.
            return nodes, (nodes * self.score.weight[0]).sum(-1), self.transform(nodes)
