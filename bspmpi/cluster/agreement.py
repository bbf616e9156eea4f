"""Refuses a job whose ranks were not started alike."""

import importlib.metadata
import platform
from collections.abc import Mapping
from typing import Any

from mpi4py import MPI

from bspmpi.cluster.world import Cluster
from bspmpi.errors import UsageError

_PACKAGES = ("bspmpi", "jax", "jaxlib", "flax", "optax", "numpy", "h5py", "mpi4py")


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"Python": platform.python_version(), **found}


def require_same(
    cluster: Cluster, facts: Mapping[str, Any], cure: str, comm: MPI.Intracomm | None = None
) -> None:
    """Within `comm`, if one is given. Either way, all ranks call this, and all raise."""
    first_rank, first = cluster.broadcast((cluster.rank, dict(facts)), comm)
    name = next((name for name in {**first, **facts} if first.get(name) != facts.get(name)), None)
    if not cluster.any(name is not None):
        return
    sides = ((first_rank, first), (cluster.rank, facts))
    finding = name and f"{name} is " + ", but ".join(
        f"{side.get(name, 'not given')} on rank {rank} ({cluster.hosts[rank]})"
        for rank, side in sides
    )
    raise UsageError(f"the ranks differ: {next(filter(None, cluster.all_gather(finding)))}. {cure}")
