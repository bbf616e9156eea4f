"""Adds up what the ranks report of each step, while they go on stepping."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from mpi4py import MPI

from bspmpi.cluster.ranks import Cluster
from bspmpi.exchanger.transports.base import Clock
from bspmpi.training.step import REQUESTS, Report

# How far a rank may run ahead of the slowest, who must catch up before the job can stop.
_LONGEST_LEAD_SECONDS, _LONGEST_LEAD_STEPS = 3.0, 256


class Stepped(NamedTuple):
    step: int
    report: Report
    bytes_sent: float  # since the run began
    times: Any = None  # at an epoch's end, each rank's row from its `TimeSplit`

    @property
    def requests(self) -> set[str]:
        return {name for name, share in zip(REQUESTS, self.report.shares, strict=False) if share}

    @property
    def has_fault(self) -> bool:
        return bool(self.report.shares[-1])


class _Entry(NamedTuple):
    own: Stepped
    totals: Any  # views of the buffer that the request fills
    request: MPI.Request
    posted: float


class Tally:
    """All ranks add the same steps, and get their totals in the same order."""

    def __init__(self, cluster: Cluster, clock: Clock) -> None:
        self._cluster, self._clock = cluster, clock
        self._comm = cluster.side_channel("tally").comm
        self._entries: deque[_Entry] = deque()

    def add(self, own: Stepped, shared: Any) -> None:
        """`own` comes back as it is, with the sum over the ranks of each array in `shared`."""
        leaves, structure = jax.tree.flatten(shared)
        request, start = MPI.REQUEST_NULL, 0
        if leaves:
            flat = np.concatenate([np.ravel(leaf) for leaf in leaves], dtype=np.float64)
            request = self._comm.Iallreduce(MPI.IN_PLACE, flat)
            for index, leaf in enumerate(leaves):
                leaves[index] = flat[start : start + leaf.size].reshape(leaf.shape)
                start += leaf.size
        totals = jax.tree.unflatten(structure, leaves)
        self._entries.append(_Entry(own, totals, request, time.perf_counter()))

    def arrived(self, needed: int) -> Iterator[tuple[Stepped, Any]]:
        """The steps that all ranks have added. It waits for those up to `needed`."""
        while self._entries:
            oldest = self._entries[0]
            if oldest.request and not oldest.request.Test():
                now = time.perf_counter()
                leads_far = (
                    len(self._entries) > _LONGEST_LEAD_STEPS
                    or now - oldest.posted > _LONGEST_LEAD_SECONDS
                )
                if oldest.own.step > needed and not leads_far:
                    return
                with self._cluster.watchdog.waiting_for("the other ranks"):
                    self._cluster.wait([oldest.request])
                self._clock.wait += time.perf_counter() - now
            self._entries.popleft()
            yield oldest.own, oldest.totals

    def close(self) -> None:
        self._cluster.abandon([entry.request for entry in self._entries if entry.request])
        self._entries.clear()
