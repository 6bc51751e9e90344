"""Exporting a checkpoint as a verified bundle."""
