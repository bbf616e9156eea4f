"""Keeps the ranks in step: a rule says what is exchanged, and a transport how."""
