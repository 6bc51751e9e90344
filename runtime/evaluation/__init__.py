"""Scoring a model on labeled rows."""
