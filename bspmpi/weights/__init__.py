"""Weights outside a run: loading, exporting, and starting from them."""
