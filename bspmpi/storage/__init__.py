"""The run folder and what it holds: checkpoints, records and event files."""
