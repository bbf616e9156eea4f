"""The train command as a function, and what it gives to callbacks and to its caller."""

import signal
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bspmpi.cluster import join
from bspmpi.cluster.signals import Stop
from bspmpi.errors import UsageError
from bspmpi.options import start_up_timeout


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
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UsageError("callbacks must be a list of functions, each of one bspmpi.Progress.")
    with closing(Stop()) as stop:
        cluster = join(start_up_timeout(config, options))
        stop.catch(signal.SIGTERM, signal.SIGUSR1)  # Ctrl-C ends start-up, with nothing to lose.
        from bspmpi.commands.train import train  # It needs MPI, which `join` has checked for.

        try:
            return train(cluster, config, {"model": model, **options}, callbacks, stop)
        except SystemExit as error:
            if cluster.size > 1:  # It skips the hook for exceptions, so peers would wait.
                cluster.watchdog.fail(error)
            raise
