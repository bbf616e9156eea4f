"""What makes traced code fast: the fast forms, mixed precision, XLA's options and the cache."""
