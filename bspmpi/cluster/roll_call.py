"""Checks, in microseconds, that all ranks are about to do the same thing."""

import atexit
import functools

import numpy as np
from mpi4py import MPI

from bspmpi.cluster.world import Cluster
from bspmpi.errors import JobError

_LEAVING = -1


class RollCall:
    """A rank that exits answers a last call, so that no peer is left waiting for it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._comm = cluster, cluster.comm.Dup()
        atexit.register(self._leave)

    def all_say(self, word: int) -> bool:
        with self._cluster.watchdog.waiting_for("the other ranks"):
            least, most, leaver = self._call(word)
        if least == _LEAVING:
            atexit.unregister(self._leave)  # That rank will answer no more calls.
            raise JobError(f"rank {leaver} has exited, but the others still exchange with it.")
        return least == most

    def _call(self, word: int) -> tuple[int, int, int]:
        answers = np.array([-word, word, self._cluster.rank if word == _LEAVING else -1])
        self._cluster.wait([self._comm.Iallreduce(MPI.IN_PLACE, answers, MPI.MAX)])
        return -int(answers[0]), int(answers[1]), int(answers[2])

    def _leave(self) -> None:
        if not MPI.Is_finalized():
            self._call(_LEAVING)


roll_call = functools.cache(RollCall)
