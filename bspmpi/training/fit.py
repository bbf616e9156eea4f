"""The train command as a function."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bspmpi.cluster import running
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
    with running(start_up_timeout(config, options)) as (cluster, stop):
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise UsageError("callbacks must be a list of functions, each of one bspmpi.Progress.")
        from bspmpi.training.run import run  # It needs MPI, which `running` has checked for.

        return run(cluster, config, {"model": model, **options}, callbacks, stop)
