"""What a model predicts: decision rules and metrics."""
