"""The train command as a function."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bspmpi.cluster import join


@dataclass(frozen=True)
class Result:
    """The same on every rank."""

    params: Any
    state: Any
    step: int
    finished: bool  # False if a signal stopped the run early
    validation: dict[str, float]  # the last one's metrics
    out: Path


def fit(model: Any = None, *, config: str | Path | None = None, **options: Any) -> Result:
    """Trains `model`: a name as on the command line, a `build` function or a `Model`.

    The options are the command's, as in `fit("resnet50", batch_size=128)`.
    """
    cluster = join()
    from bspmpi.training.run import run  # It needs MPI, which `join` has checked for.

    return run(cluster, config, {"model": model, **options})
