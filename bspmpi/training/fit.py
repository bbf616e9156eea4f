"""The train command as a function, and what it gives to callbacks and to its caller."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bspmpi.cluster import running
from bspmpi.cluster.memory import collecting_rarely
from bspmpi.errors import UsageError
from bspmpi.options import start_up_timeout

_STOPPED_EARLY = 75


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
    rank: int
    _weights: Callable[[], tuple[Any, Any]] = field(repr=False)

    @property
    def params(self) -> Any:
        """Where the ranks' weights differ, reading this or `state` makes them exchange."""
        return self._weights()[0]

    @property
    def state(self) -> Any:
        return self._weights()[1]


Callback = Callable[[Progress], Any]
"""Returns True, on any rank, to finish the run."""


def fit(
    model: Any = None,
    *,
    config: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Result:
    """Trains `model`: a name as on the command line, a `build` function or a `Model`.

    The options are the command's, as in `fit("resnet50", batch_size=128)`.
    """
    with (
        running(start_up_timeout(config, options)) as (cluster, stop),
        collecting_rarely() as on_ready,
    ):
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise UsageError("callbacks must be a list of functions, each of one bspmpi.Progress.")
        from bspmpi.commands.train import train  # It needs MPI, which `running` has checked for.

        return train(cluster, config, {"model": model, **options}, callbacks, stop, on_ready)


def command(_cluster: object, given: Mapping[str, Any]) -> int:
    """`python -m bspmpi.train`. It gives the exit status."""
    return 0 if fit(**given).finished else _STOPPED_EARLY
