"""From a raw table to training data: column kinds, classes, splits, recipes and batches."""
