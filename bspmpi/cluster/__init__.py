"""The job as a set of processes: MPI, nodes, devices, compiling and failing together."""

import signal
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from bspmpi.cluster.children import refuse_in_loader, refusing_recursion
from bspmpi.cluster.launcher import DEFAULT_STALL_TIMEOUT, start_mpi, start_up_deadline
from bspmpi.cluster.signals import Stop, guarded_output

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster


def join(timeout: float | None = None) -> "Cluster":
    """This process's place in the job. The first call starts MPI, and waits for all ranks."""
    refuse_in_loader()
    with start_up_deadline(timeout or DEFAULT_STALL_TIMEOUT) as phases:
        start_mpi()
        phases.append("the ranks' first meeting, after MPI_Init")
        from bspmpi.cluster.ranks import world

        cluster = world()
    cluster.watchdog.stall_timeout = timeout or cluster.watchdog.stall_timeout
    return cluster


@contextmanager
def running(timeout: float | None = None) -> Iterator[tuple["Cluster", Stop]]:
    """Wraps one run on every rank: an exception on any rank is raised on all of them.

    Signals, and output that can no longer be written, ask the `Stop` to save and stop.
    """
    with refusing_recursion(), closing(Stop()) as stop, guarded_output(stop.output_failed):
        cluster = join(timeout)
        # Ctrl-C ends start-up, with nothing to lose.
        stop.catch(signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
        cluster.watchdog.at("start-up", 0)
        with cluster.failing_together():
            yield cluster, stop
