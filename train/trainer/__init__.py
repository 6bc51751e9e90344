"""The training loop that all methods share, with its optimizer and checkpointed state."""
