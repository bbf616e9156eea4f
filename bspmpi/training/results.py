"""What `fit` gives to callbacks, and to its caller."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    """The same on every rank, but for `rank`."""

    params: Any = field(repr=False)
    state: Any = field(repr=False)
    step: int
    finished: bool  # False if a signal or the time limit stopped the run
    validation: dict[str, float]  # the last one's metrics
    out: Path
    rank: int


@dataclass(frozen=True)
class Progress:
    """What a callback gets, on every rank, for each line of metrics.jsonl."""

    split: str
    step: int
    metrics: dict[str, Any]  # the whole line
    params: Any = field(repr=False)
    state: Any = field(repr=False)
    rank: int


Callback = Callable[[Progress], Any]
"""Returns True, on any rank, to finish the run."""
