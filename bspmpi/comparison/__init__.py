"""The compare command: measuring strategies, and showing the result."""
