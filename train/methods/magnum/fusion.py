"""MAGNUM's high level: gated fusion and the output layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmedge.train.stage import Stage, get_head_input_axes
from mmedge.train.tasks import TaskLoss


class FusionHead(Stage):
    def __init__(self, branch_names: Sequence[str], width: int, loss: TaskLoss) -> None:
        super().__init__()
        self.loss, self.outputs = loss, (loss.task.output_name,)
        self.inputs = get_head_input_axes(branch_names)
        branch_count = len(branch_names)
        self.missing = nn.Parameter(torch.zeros(branch_count, 1, width))
        self.features = nn.ModuleList(nn.Linear(width, width) for _ in branch_names)
        self.gates = nn.Linear(branch_count * width, branch_count * width)
        self.classifier = nn.Linear(width, loss.task.output_width)
        self.scale = nn.Buffer(torch.ones(loss.scale_shape))  # Calibration, set when training ends.
        self.shift = nn.Buffer(torch.zeros(loss.task.output_width))

    def fuse_branches(self, *inputs: Tensor) -> Tensor:
        """`inputs` are each branch's vectors and then its index."""
        vectors = [
            F.embedding(inputs[2 * i + 1], torch.cat([self.missing[i], inputs[2 * i]]))
            for i in range(len(self.features))
        ]
        gates = torch.sigmoid(self.gates(torch.cat(vectors, dim=1)))
        features = torch.cat(
            [linear(x) for linear, x in zip(self.features, vectors, strict=True)], dim=1
        )
        return torch.unflatten(torch.tanh(features) * gates, 1, (len(vectors), -1)).sum(1)

    def compute_logits(self, *inputs: Tensor) -> Tensor:
        """Return the uncalibrated, relative logits."""
        logits: Tensor = self.classifier(self.fuse_branches(*inputs))
        return logits

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        return (self.loss.to_outputs(self.compute_logits(*inputs) * self.scale + self.shift),)


class FusedEmbedding(Stage):
    """Outputs the fused vector, which is the classifier's input."""

    outputs = ("embedding",)

    def __init__(self, head: FusionHead) -> None:
        super().__init__()
        self.inputs, self.head = head.inputs, head

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        return (self.head.fuse_branches(*inputs),)
