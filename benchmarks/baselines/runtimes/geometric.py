"""PyTorch Geometric's layers, for the paper stack and as the compressor's test oracle."""

import torch

# torch-geometric 2.8.1 applies torch.jit.script to two dataclasses, and torch 2.16 removed it.
torch.jit.script = getattr(torch.jit, "script", lambda target: target)

from torch_geometric.nn import EdgePooling, GATv2Conv  # noqa: E402

__all__ = ["EdgePooling", "GATv2Conv"]
