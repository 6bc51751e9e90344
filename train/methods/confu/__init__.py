"""ConFu: three modalities and their fused pairs, aligned in one embedding space."""
