"""Encoders: pretrained transformers with learnable prompts, and small trainable networks."""
