"""The train command as a function."""

import signal
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from bspmpi.cluster import join
from bspmpi.cluster.signals import Stop
from bspmpi.errors import UsageError
from bspmpi.options import start_up_timeout
from bspmpi.training.results import Callback, Result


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
        from bspmpi.training.run import run  # It needs MPI, which `join` has checked for.

        try:
            return run(cluster, config, {"model": model, **options}, callbacks, stop)
        except SystemExit as error:
            if cluster.size > 1:  # It skips the hook for exceptions, so peers would wait.
                cluster.watchdog.fail(error)
            raise
