"""The transports that sum over MPI. Payloads go bucket by bucket, a few in flight at a time."""

import functools
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
from mpi4py import MPI

from bspmpi.cluster.ranks import Cluster
from bspmpi.exchanger.buffers import Array, Layout, Pool, aligned_bytes, raw, split_evenly
from bspmpi.exchanger.executor import CutProgram, Mover
from bspmpi.exchanger.link import Operation
from bspmpi.exchanger.transports.base import Program, Transport

Steps = Iterator[Sequence[MPI.Request]]

# MPI moves data only while it is polled, so a transfer is watched longer than a barrier.
TRANSFER_BRIEF_SECONDS = 0.003


class MpiTransport(Transport):
    """A new transport defines `sum`, and gets the rest from here."""

    can_delay = True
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
        return CutProgram(self, self.prepare, function, args, donate)

    def prepare(self, operation: Operation, layout: Layout, slot: int) -> Mover:
        pool, ranks = self.cluster.cached(_pool), self.cluster.size
        if operation == "reduce_scatter":
            return self._prepare_reduce_scatter(layout, slot)
        if operation == "all_gather":
            result = pool.take(slot, layout, ranks)
            targets, leaves = layout.stacked(result, ranks)
            parts = layout.buckets(self.bucket_bytes // ranks)
            buckets = [(block, inside, targets[block][:, inside]) for block, inside, _ in parts]
        else:
            result = pool.take(slot, layout)
            leaves, parts = layout.leaves(result), layout.buckets(self.bucket_bytes)
            buckets = [(block, inside, result[span]) for block, inside, span in parts]
        move = {"sum": self._sum, "all_gather": self._all_gather, "permute": self._permute}
        scratches = self.scratch_for(result.size, layout.dtype)

        def run(sent: Sequence[Array], offset: int) -> list[Array]:
            blocks = layout.blocks(sent)
            self.drive(
                (
                    partial(move[operation], blocks[block][inside], target, offset=offset)
                    for block, inside, target in buckets
                ),
                scratches,
            )
            return leaves

        return run

    def scratch_for(self, size: int, dtype: np.dtype[Any]) -> list[Array]:
        length = min(size, self.bucket_bytes // dtype.itemsize) + self.cluster.size
        return [np.empty(length, dtype) for _ in range(self.in_flight)]

    def drive(self, jobs: Iterable[Callable[[Array], Steps]], scratches: Sequence[Array]) -> None:
        """Advances the jobs in turn. All ranks keep the same order, so messages need no tags."""
        waiting = iter(jobs)
        running: deque[tuple[Steps, Sequence[MPI.Request], Array]] = deque(
            (iter(()), (), scratch) for scratch in scratches
        )
        try:
            while running:
                steps, requests, scratch = running.popleft()
                self.cluster.wait(requests, TRANSFER_BRIEF_SECONDS)
                following = next(steps, None)
                if following is not None:
                    running.append((steps, following, scratch))
                elif job := next(waiting, None):
                    running.appendleft((job(scratch), (), scratch))
        finally:
            for _, requests, _ in running:
                self.cluster.abandon(requests)

    def _prepare_reduce_scatter(self, whole: Layout, slot: int) -> Mover:
        ranks, shapes = range(self.cluster.size), [shape[1:] for shape in whole.shapes]
        rows = [Layout(shapes, whole.dtype, whole.result_type) for _ in ranks]
        result = self.cluster.cached(_pool).take(slot, rows[0])
        leaves, parts = rows[0].leaves(result), rows[0].buckets(self.bucket_bytes // len(ranks))
        scratches = self.scratch_for(result.size * len(ranks), whole.dtype)

        def run(sent: Sequence[Array], offset: int) -> list[Array]:
            each = [rows[rank].blocks([leaf[rank, ...] for leaf in sent]) for rank in ranks]
            self.drive(
                (
                    partial(
                        _scattered, self.cluster.comm, [x[n][inside] for x in each], result[span]
                    )
                    for n, inside, span in parts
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


def _pool(_: Cluster) -> Pool:
    return Pool(aligned_bytes)


def _scattered(comm: MPI.Intracomm, shares: Sequence[Array], total: Array, scratch: Array) -> Steps:
    """Sends each rank its share, and adds up all the ranks' values of this rank's."""
    peers = [(comm.rank + hop) % comm.size for hop in range(1, comm.size)]
    rows = scratch[: total.size * len(peers)].reshape(len(peers), total.size)
    # By hand, not MPI_Alltoall, which would also copy a rank's own share.
    yield [
        *(comm.Irecv(raw(row), peer) for row, peer in zip(rows, peers, strict=True)),
        *(comm.Isend(raw(shares[peer]), peer) for peer in peers),
    ]
    partial_sum = shares[comm.rank].astype(total.dtype, copy=False)
    for row in rows:
        partial_sum = np.add(partial_sum, row.astype(total.dtype, copy=False), out=total)


class Ring(MpiTransport):
    """`ring`: reduce-scatter, then all-gather, each rank talking only to its two neighbours."""

    def sum(self, comm: MPI.Intracomm, source: Array, result: Array, scratch: Array) -> Steps:
        rank, ranks = comm.rank, comm.size
        spans = split_evenly(slice(0, source.size), ranks)

        def pass_on(outgoing: Array, incoming: Array) -> list[MPI.Request]:
            return [
                comm.Irecv(raw(incoming), (rank - 1) % ranks),
                comm.Isend(raw(outgoing), (rank + 1) % ranks),
            ]

        partial_sum = source[spans[rank]]
        for hop in range(1, ranks):
            span = spans[rank - hop]
            incoming = scratch[: span.stop - span.start]
            yield pass_on(partial_sum, incoming)
            partial_sum = np.add(incoming, source[span], out=result[span])
        for hop in range(ranks - 1):
            yield pass_on(result[spans[(rank + 1 - hop) % ranks]], result[spans[rank - hop]])


class AllToAllSumAllGather(MpiTransport):
    """`asa`: all-to-all, sum, all-gather. Two hops, whatever the number of ranks."""

    def sum(self, comm: MPI.Intracomm, source: Array, result: Array, scratch: Array) -> Steps:
        spans = split_evenly(slice(0, source.size), comm.size)
        peers = [(comm.rank + hop) % comm.size for hop in range(1, comm.size)]
        total = result[spans[comm.rank]]
        yield from _scattered(comm, [source[span] for span in spans], total, scratch)
        yield [
            *(comm.Irecv(raw(result[spans[peer]]), peer) for peer in peers),
            *(comm.Isend(raw(total), peer) for peer in peers),
        ]


class AllReduce(MpiTransport):
    """`ar`: the MPI library's own all-reduce, in buckets small enough to stay in cache."""

    bucket_bytes = 1 << 20

    def sum(self, comm: MPI.Intracomm, source: Array, result: Array, scratch: Array) -> Steps:
        if source.dtype == ml_dtypes.bfloat16:
            yield [comm.Iallreduce(source.view(np.uint16), result.view(np.uint16), _bfloat16_sum())]
        else:
            yield [comm.Iallreduce(source, result)]


@functools.cache
def _bfloat16_sum() -> MPI.Op:
    """MPI has no bfloat16 type."""

    def add(incoming: Any, total: Any, _: MPI.Datatype) -> None:
        into = np.frombuffer(total, ml_dtypes.bfloat16)
        into += np.frombuffer(incoming, ml_dtypes.bfloat16)

    return MPI.Op.Create(add, commute=True)


class ParameterServer(MpiTransport):
    """`ps`: rank 0 receives every rank's values, and sends each the sum. The baseline."""

    centralised = True

    def sum(self, comm: MPI.Intracomm, source: Array, result: Array, scratch: Array) -> Steps:
        workers = range(1, comm.size)
        if comm.rank != 0:
            for worker in workers:
                yield [comm.Isend(raw(source), 0)] if worker == comm.rank else []
            yield [comm.Irecv(raw(result), 0)]
            return
        incoming, partial_sum = scratch[: source.size], source
        for worker in workers:
            yield [comm.Irecv(raw(incoming), worker)]
            partial_sum = np.add(partial_sum, incoming, out=result)
        yield [comm.Isend(raw(result), worker) for worker in workers]

    def bytes_sent(self, operation: Operation, payload: int) -> float:
        if operation == "sum":
            return (self.cluster.size - 1) * payload
        return super().bytes_sent(operation, payload)
