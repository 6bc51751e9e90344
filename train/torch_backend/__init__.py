"""Runs a checkpoint on PyTorch, on a CPU or through the CUDA executor."""
