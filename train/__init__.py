"""Encoders, methods, the training loop and checkpoints."""
