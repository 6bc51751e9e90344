"""Checks of the stages whose code or weights are outside the checkpoint."""
