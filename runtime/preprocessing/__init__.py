"""Preprocessing: the same code and fitted state turn cells into arrays in training and serving."""
