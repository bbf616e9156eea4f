"""Using a trained model: the `evaluate` and `predict` commands."""
