"""The job as a set of processes: MPI, nodes, devices, compiling and failing together."""

from typing import TYPE_CHECKING

from bspmpi.cluster.launcher import DEFAULT_STALL_TIMEOUT, start_mpi, start_up_deadline

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster


def join(timeout: float | None = None) -> "Cluster":
    """This process's place in the job. The first call starts MPI, and waits for all ranks."""
    with start_up_deadline(timeout or DEFAULT_STALL_TIMEOUT) as phases:
        start_mpi()
        phases.append("the ranks' first meeting, after MPI_Init")
        from bspmpi.cluster.ranks import world

        cluster = world()
    cluster.watchdog.stall_timeout = timeout or cluster.watchdog.stall_timeout
    return cluster
