"""The residual stream of a transformer: all that differs between FP32 and 16-bit forward passes."""

from torch import Tensor, nn


class ResidualStream:
    """The running sum [B, T, C] of one forward pass. Differentiable and exportable."""

    def __init__(self, residual: Tensor, is_pre_norm: bool) -> None:
        self.residual, self.is_pre_norm = residual, is_pre_norm

    def normalize(self, norm: nn.Module | None) -> Tensor:
        """Return the first block's input."""
        normalized: Tensor = self.residual if norm is None else norm(self.residual)
        return normalized

    def truncate(self, length: int) -> None:
        self.residual = self.residual[:, :length]

    def add(self, update: Tensor) -> Tensor:
        self.residual = self.residual + update
        return self.residual

    def add_norm(self, update: Tensor, norm: nn.Module) -> Tensor:
        """Add `update`, and return the normalized sum. Post-norm streams continue from that."""
        normalized: Tensor = norm(self.add(update))
        if not self.is_pre_norm:
            self.residual = normalized
        return normalized
