"""The base of the MPI transports: payloads go bucket by bucket, a few in flight at a time."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from mpi4py import MPI

from bspmpi.exchanger.link import Operation
from bspmpi.exchanger.transports.base import Program, Transport
from bspmpi.exchanger.transports.cut_program import CutProgram, Mover
from bspmpi.exchanger.transports.layout import Array, Layout, Pool, aligned_bytes, raw

Steps = Iterator[Sequence[MPI.Request]]

# MPI moves data only while it is polled, so a transfer is watched longer than a barrier.
TRANSFER_BRIEF_SECONDS = 0.003
_private = Pool(aligned_bytes)


class MpiTransport(Transport):
    """A new transport defines `sum`, and gets the rest from here."""

    bucket_bytes: ClassVar[int] = 4 << 20
    in_flight: ClassVar[int] = 2

    @abstractmethod
    def sum(self, comm: MPI.Intracomm, source: Array, result: Array, scratch: Array) -> Steps:
        """Leaves in `result` the sum over `comm` of `source`, with the same bits on all ranks.

        A generator: it yields MPI requests, and goes on once they are complete. It must yield
        equally often on every rank. The arrays are flat, and float32, float64 or bfloat16;
        `scratch` is longer than `source` by at least the number of ranks.
        """

    def trace(self, function: Callable[..., Any], *args: Any, donate: bool = False) -> Program:
        return CutProgram(self, self._prepare, function, args, donate)

    def prepare_sum(self, layout: Layout, slot: int) -> Mover:
        return self._bucketed(layout, _private.take(slot, layout), self._sum)

    def scratch_for(self, result: Array) -> list[Array]:
        length = min(result.size, self.bucket_bytes // result.itemsize) + self.cluster.size
        return [np.empty(length, result.dtype) for _ in range(self.in_flight)]

    def drive(self, jobs: Iterable[Callable[[Array], Steps]], scratches: Sequence[Array]) -> None:
        """Advances the jobs in turn. All ranks keep the same order, so messages need no tags."""
        waiting = iter(jobs)
        running: deque[tuple[Steps, Sequence[MPI.Request], Array]] = deque(
            (iter(()), (), scratch) for scratch in scratches
        )
        while running:
            steps, requests, scratch = running.popleft()
            self.cluster.wait(requests, TRANSFER_BRIEF_SECONDS)
            if (following := next(steps, None)) is not None:
                running.append((steps, following, scratch))
            elif job := next(waiting, None):
                running.appendleft((job(scratch), (), scratch))

    def _prepare(self, operation: Operation, layout: Layout, slot: int) -> Mover:
        if operation == "sum":
            return self.prepare_sum(layout, slot)
        if operation == "permute":
            return self._bucketed(layout, _private.take(slot, layout), self._permute)
        ranks = self.cluster.size
        rows = _private.take(slot, layout, ranks).reshape(ranks, layout.size)
        return self._bucketed(layout, rows, self._all_gather, self.bucket_bytes // ranks)

    def _bucketed(
        self, layout: Layout, result: Array, move: Callable[..., Steps], bucket_bytes: int = 0
    ) -> Mover:
        buckets = [
            (block, inside, result[..., span])
            for block, inside, span in layout.buckets(bucket_bytes or self.bucket_bytes)
        ]
        scratches, leaves = self.scratch_for(result), layout.leaves(result)

        def run(sent: Sequence[Array], offset: int) -> list[Array]:
            blocks = layout.blocks(sent)
            self.drive(
                (
                    partial(move, blocks[block][inside], target, offset=offset)
                    for block, inside, target in buckets
                ),
                scratches,
            )
            return leaves

        return run

    def _sum(self, source: Array, result: Array, scratch: Array, offset: int) -> Steps:
        return self.sum(self.cluster.comm, source, result, scratch)

    def _all_gather(self, source: Array, result: Array, scratch: Array, offset: int) -> Steps:
        gathered = scratch[: result.size]
        yield [self.cluster.comm.Iallgather(raw(source), raw(gathered))]
        result[...] = gathered.reshape(result.shape)

    def _permute(self, source: Array, result: Array, scratch: Array, offset: int) -> Steps:
        comm = self.cluster.comm
        yield [
            comm.Irecv(raw(result), (comm.rank - offset) % comm.size),
            comm.Isend(raw(source), (comm.rank + offset) % comm.size),
        ]
