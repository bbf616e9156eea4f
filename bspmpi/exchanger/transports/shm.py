"""`shm`: a node's ranks add their values into one shared buffer, which JAX then reads in place.

Between nodes, a few ranks of each send that sum round a ring.
"""

import functools
from collections.abc import Sequence

import numpy as np

from bspmpi.cluster.memory import shared_bytes
from bspmpi.cluster.ranks import Cluster
from bspmpi.exchanger.buffers import (
    Array,
    Layout,
    Pool,
    aligned_bytes,
    split_evenly,
    split_within,
)
from bspmpi.exchanger.executor import Mover
from bspmpi.exchanger.link import Operation
from bspmpi.exchanger.transports.mpi import TRANSFER_BRIEF_SECONDS, Ring

# What a rank adds before it hands over to its neighbour, who finds it still in cache.
_SHARE_BYTES = 1 << 20
_SMALL_BYTES = 1 << 20  # from all of a node's ranks together
_TOKEN = np.empty(0, np.uint8)

Share = list[tuple[int, slice, Array]]


class SharedMemory(Ring):
    def prepare(self, operation: Operation, layout: Layout, slot: int) -> Mover:
        if not self._shares(operation):
            return super().prepare(operation, layout, slot)
        if operation == "all_gather":
            return self._prepare_all_gather(layout, slot)
        add, rank = self._prepare_sum(layout, slot), self.cluster.rank
        if operation == "sum":
            return add
        return lambda sent, offset: [total[rank, ...] for total in add(sent, offset)]

    def bytes_sent(self, operation: Operation, payload: int) -> float:
        if not self._shares(operation):
            return super().bytes_sent(operation, payload)
        # All of it goes into the node's buffer, and a lane's share round the ring.
        sizes = self.cluster.node_sizes
        return payload * (1 + 2 * (1 - 1 / len(sizes)) / min(sizes))

    def _shares(self, operation: Operation) -> bool:
        """Whether the operation goes through shared memory."""
        return operation == "sum" or (operation != "permute" and len(self.cluster.node_sizes) == 1)

    def _prepare_all_gather(self, layout: Layout, slot: int) -> Mover:
        node = self.cluster.node
        result = self.cluster.cached(_pool).take(slot, layout, node.size)
        targets, leaves = layout.stacked(result, node.size)

        def run(sent: Sequence[Array], offset: int) -> list[Array]:
            for target, block in zip(targets, layout.blocks(sent), strict=True):
                target[node.rank] = block
            self.cluster.wait([node.Ibarrier()], TRANSFER_BRIEF_SECONDS)
            return leaves

        return run

    def _prepare_sum(self, layout: Layout, slot: int) -> Mover:
        cluster, node = self.cluster, self.cluster.node
        if node.size == cluster.size and layout.nbytes * node.size <= _SMALL_BYTES:
            return self._prepare_small_sum(layout, slot)
        result = cluster.cached(_pool).take(slot, layout)
        leaves, whole = layout.leaves(result), slice(0, layout.size)

        # In each round the shares go once round the node, starting at different ranks.
        rounds = []
        for span in split_within(whole, node.size * _SHARE_BYTES // result.itemsize):
            shares = split_evenly(span, node.size)
            rounds.append(
                [
                    [(block, inside, result[part]) for block, inside, part in layout.parts(share)]
                    for share in shares[node.rank :] + shares[: node.rank]
                ]
            )

        nodes, lanes, lane = len(cluster.node_sizes), min(cluster.node_sizes), cluster.channel.lane
        buckets = split_within(whole, self.bucket_bytes // result.itemsize)
        across = [
            functools.partial(self.sum, lane, result[span], result[span])
            for span in (buckets[node.rank :: lanes] if lane else ())
        ]
        scratches = self.scratch_for(result.size, result.dtype) if across else []

        def run(sent: Sequence[Array], offset: int) -> list[Array]:
            blocks = layout.blocks(sent)
            for shares in rounds:
                self._add_round(blocks, shares)
            cluster.wait([node.Ibarrier()], TRANSFER_BRIEF_SECONDS)
            if nodes > 1:
                self.drive(across, scratches)
                cluster.wait([node.Ibarrier()])
            return leaves

        return run

    def _prepare_small_sum(self, layout: Layout, slot: int) -> Mover:
        """Each rank adds up all the values itself, since meeting costs more than adding."""
        node, whole = self.cluster.node, slice(0, layout.size)
        pool = self.cluster.cached(_pool)
        rows = pool.take(slot, layout, node.size).reshape(node.size, layout.size)
        own = [
            (block, inside, rows[node.rank, part]) for block, inside, part in layout.parts(whole)
        ]
        result = aligned_bytes(layout.nbytes).view(layout.result_type)
        leaves = layout.leaves(result)

        def run(sent: Sequence[Array], offset: int) -> list[Array]:
            self._add_round(layout.blocks(sent), [own])
            self.cluster.wait([node.Ibarrier()], TRANSFER_BRIEF_SECONDS)
            np.add.reduce(rows, out=result)
            return leaves

        return run

    def _add_round(self, blocks: list[Array], shares: list[Share]) -> None:
        node = self.cluster.node
        for turn, share in enumerate(shares):
            if turn:
                handover = [
                    node.Isend(_TOKEN, (node.rank - 1) % node.size),
                    node.Irecv(_TOKEN, (node.rank + 1) % node.size),
                ]
                self.cluster.wait(handover, TRANSFER_BRIEF_SECONDS)
            for block, inside, total in share:
                if turn:
                    total += blocks[block][inside].astype(total.dtype, copy=False)
                else:
                    total[...] = blocks[block][inside]


def _pool(cluster: Cluster) -> Pool:
    return Pool(functools.partial(shared_bytes, cluster))
