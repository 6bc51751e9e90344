"""Inference over a whole table: streamed, resumable, or distributed on Ray."""
