"""Recognizing a model's training table, and finding each of its rows."""
