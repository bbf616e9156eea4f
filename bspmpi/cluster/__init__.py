"""The job as a set of processes: MPI, nodes, devices, compiling and failing together."""

from typing import TYPE_CHECKING

from bspmpi.cluster.launcher import start_mpi

if TYPE_CHECKING:
    from bspmpi.cluster.world import Cluster


def join() -> "Cluster":
    """This process's place in the job. The first call starts MPI."""
    start_mpi()
    from bspmpi.cluster.world import world

    return world()
