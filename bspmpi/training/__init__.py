"""The trainer: it owns the loop, and knows a loss, not a network."""
