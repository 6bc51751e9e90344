"""A calibrated wrapper that runs the checkpoint's head on a subset of replacement branches."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmedge.runtime.arrays import Array
from mmedge.train.stage import Stage, get_head_input_axes
from mmedge.train.tasks import TaskLoss


class CalibratedHead(Stage):
    def __init__(self, inner: Stage, branch_names: Sequence[str | None], loss: TaskLoss) -> None:
        """`branch_names` replace `inner`'s branches, in order. None is missing in every row."""
        super().__init__()
        self.inner, self.branch_names, self.loss = inner, branch_names, loss
        self.inputs = get_head_input_axes([name for name in branch_names if name])
        self.outputs = inner.outputs
        self.scale = nn.Buffer(torch.ones(loss.scale_shape))
        self.shift = nn.Buffer(torch.zeros(loss.task.output_width))

    def forward(self, *inputs: Tensor) -> tuple[Tensor]:
        remaining, missing = iter(inputs), (inputs[0], inputs[1] * 0)
        pairs = [
            (next(remaining), next(remaining)) if name else missing for name in self.branch_names
        ]
        (outputs,) = self.inner(*(tensor for pair in pairs for tensor in pair))
        return (self.loss.to_outputs(self.loss.to_logits(outputs) * self.scale + self.shift),)

    def rename_branches(self, branch_names: Sequence[str | None]) -> "CalibratedHead":
        """Return a head that shares this one's weights and takes inputs under `branch_names`."""
        head = CalibratedHead(self.inner, branch_names, self.loss)
        head.scale, head.shift = self.scale, self.shift
        return head

    def fit_calibration(self, inputs: Sequence[Tensor], baseline: Array) -> Array:
        """Fit `scale` and `shift` to the checkpoint's outputs, and return the calibrated outputs.

        A fit to the labels would flatter the head on the very rows that then estimate its drop.
        """
        scale, shift = self.loss.match_outputs(self(*inputs)[0], torch.tensor(baseline))
        self.scale.copy_(scale)
        self.shift.copy_(shift)
        outputs: Array = self(*inputs)[0].numpy()
        return outputs
