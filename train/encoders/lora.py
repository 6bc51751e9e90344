"""Low-rank adapters (LoRA), which fold into the weights once training ends."""

import torch
from torch import Tensor, nn


class LoRALinear(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.linear = linear
        self.adapter_in = nn.Parameter(torch.randn(linear.in_features, rank))
        self.adapter_in.data /= (3 * linear.in_features) ** 0.5
        self.adapter_out = nn.Parameter(torch.zeros(rank, linear.out_features))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y: Tensor = self.linear(rows)
        y.addmm_(rows @ self.adapter_in, self.adapter_out.to(y.dtype))
        return y.view(*x.shape[:-1], -1)

    def fold_adapter(self) -> nn.Linear:
        weight = self.linear.weight + (self.adapter_in @ self.adapter_out).T
        self.linear.weight = nn.Parameter(weight.detach().contiguous(), requires_grad=False)
        return self.linear


def add_adapters(layers: nn.Module, rank: int) -> None:
    for parent in list(layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoRALinear(child, rank))


def fold_adapters(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, LoRALinear):
                setattr(parent, name, child.fold_adapter())
