"""The ranks of the job, the nodes they are on, and waits that leave the core to others."""

import atexit
import functools
import importlib.metadata
import os
import platform
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
from numpy.typing import NDArray

from bspmpi.cluster.launcher import unname_mpichs_memory
from bspmpi.cluster.watchdog import Watchdog
from bspmpi.errors import JobError, UsageError

T = TypeVar("T")

# MPI waits by spinning. Ours yield the core for this long, and then sleep.
_BRIEF_SECONDS = 0.0005
_LONGEST_SLEEP_SECONDS = 0.002

_PACKAGES = ("bspmpi", "jax", "jaxlib", "flax", "optax", "numpy", "h5py", "mpi4py")
_LEAVING = -1


class Cluster:
    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self.comm.rank, self.comm.size
        self.node = MPI.Intracomm(self.comm.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank))
        places = self.comm.allgather((socket.gethostname(), self.node.size * (self.node.rank == 0)))
        self.hosts: list[str] = [host for host, _ in places]
        self.node_sizes: list[int] = [size for _, size in places if size]
        self.unhurried = False  # while a wait would take the core from a step that is computing
        self.watchdog = Watchdog(self.hosts, len(self.node_sizes))

    def wait(self, requests: Sequence[MPI.Request], brief: float = _BRIEF_SECONDS) -> None:
        started = time.perf_counter()
        while not MPI.Request.Testall(requests):
            waited = time.perf_counter() - started
            if self.unhurried:
                time.sleep(_LONGEST_SLEEP_SECONDS)
            elif waited < brief:
                os.sched_yield()
            else:
                time.sleep(min(waited / 32, _LONGEST_SLEEP_SECONDS))

    def barrier(self, comm: MPI.Intracomm | None = None) -> None:
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([(comm or self.comm).Ibarrier()])

    def leave(self) -> None:
        if not MPI.Is_finalized():
            self.barrier()

    def all_gather(self, value: T, comm: MPI.Intracomm | None = None) -> list[T]:
        with self._met(comm) as objects:
            return list(objects.allgather(value))

    def broadcast(self, value: T, comm: MPI.Intracomm | None = None, root: int = 0) -> T:
        """The root's value, of any size."""
        with self._met(comm) as objects:
            return cast(T, objects.bcast(value, root))

    def any(self, flag: bool) -> bool:
        flags = np.array([flag], np.int32)
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([self.comm.Iallreduce(MPI.IN_PLACE, flags, MPI.MAX)])
        return bool(flags[0])

    def gather(self, row: NDArray[np.float64]) -> NDArray[np.float64]:
        """On rank 0, every rank's row. The others get just their own."""
        rows = np.tile(row, (1 if self.rank else self.size, 1))
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([self.comm.Igather(row, None if self.rank else rows)])
        return rows

    def total(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Each value's sum over the ranks, with the same bits on all of them."""
        flat = np.concatenate([np.ravel(value) for value in values.values()], dtype=np.float64)
        summed = np.empty_like(flat)
        with self.watchdog.waiting_for("the other ranks"):
            self.wait([self.comm.Ireduce(flat, summed)])
            self.wait([self.comm.Ibcast(summed)])
        parts = np.split(summed, np.cumsum([np.size(value) for value in values.values()]))
        pairs = zip(values.items(), parts, strict=False)
        return {name: part.reshape(np.shape(value)) for (name, value), part in pairs}

    def first_to_differ(self, value: object) -> int | None:
        """The lowest rank whose value is not rank 0's."""
        differs = value != self.broadcast(value)
        return self.all_gather(differs).index(True) if self.any(differs) else None

    def hand_over(self, value: T, sender: int, receiver: int) -> T:
        """The sender's value on the receiver. Other ranks need not call, and keep their own."""
        objects = pkl5.Intracomm(self.comm)
        with self.watchdog.waiting_for("the other ranks"):
            if self.rank == sender != receiver:
                objects.send(value, receiver)
            if self.rank == receiver != sender:
                return cast(T, objects.recv(source=sender))
        return value

    def from_first(self, work: Callable[[], T], comm: MPI.Intracomm | None = None) -> T:
        """Runs `work` on the first rank alone. All ranks get its result, or its refusal."""
        outcome: T | JobError | None = None
        if (comm or self.comm).rank == 0:
            try:
                outcome = work()
            except JobError as error:
                outcome = error
        outcome = self.broadcast(outcome, comm)
        if isinstance(outcome, JobError):
            raise outcome
        return cast(T, outcome)

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Each node's first rank runs the block; then the others do, and find its caches warm."""
        if self.node.rank != 0:
            self.barrier(self.node)
        yield
        if self.node.rank == 0:
            self.barrier(self.node)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text + "\n", end="", flush=True)  # One write, which a launcher tags once.

    @contextmanager
    def _met(self, comm: MPI.Intracomm | None) -> Iterator[pkl5.Intracomm]:
        self.barrier(comm)  # What follows blocks, and would spin until the last rank came.
        with self.watchdog.waiting_for("the other ranks"):
            yield pkl5.Intracomm(comm or self.comm)


@functools.cache
def world() -> Cluster:
    cluster = Cluster()
    unname_mpichs_memory()
    if cluster.size > 1:
        # Left alone, a rank that raised would wait in MPI_Finalize for peers that wait for it.
        sys.excepthook = lambda _kind, error, _trace: cluster.watchdog.fail(error)
    return cluster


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
