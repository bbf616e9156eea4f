"""The names of a run folder's records, and reading those that grow a line at a time."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

CONFIG, METRICS, TIMES = "config.toml", "metrics.jsonl", "times.jsonl"
UNSPLIT = "compute, wait and exchange"  # where all three are inside one compiled program
TIME_PARTS = ("load", "compute", "wait", "exchange", UNSPLIT)
WHEN = ("split", "step", "epoch", "seconds", "samples")

Line = dict[str, Any]


def read_lines(path: Path) -> Iterator[Line]:
    """Passes over a line that is still being written, and any that a user has added."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def read_metrics(folder: Path) -> list[Line]:
    return [
        line
        for line in read_lines(folder / METRICS)
        if line.get("split") in ("train", "val")
        and all(isinstance(line.get(name), int | float) for name in WHEN[1:])
    ]


def figures(line: Line) -> dict[str, float]:
    """A line's metrics and its rate, less those that were not finite."""
    return {k: x for k, x in line.items() if k not in WHEN and isinstance(x, int | float)}
