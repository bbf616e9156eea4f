"""`asa`: all-to-all, sum, all-gather. Two hops, whatever the number of ranks."""

import numpy as np
from mpi4py import MPI

from bspmpi.exchanger.transports.layout import Array, raw, split_evenly
from bspmpi.exchanger.transports.mpi import MpiTransport, Steps


class AllToAllSumAllGather(MpiTransport):
    def sum(self, comm: MPI.Intracomm, source: Array, result: Array, scratch: Array) -> Steps:
        spans = split_evenly(slice(0, source.size), comm.size)
        peers = [(comm.rank + hop) % comm.size for hop in range(1, comm.size)]
        total = result[spans[comm.rank]]
        rows = scratch[: total.size * len(peers)].reshape(len(peers), total.size)

        # By hand, not MPI_Alltoall, which would also copy a rank's own share.
        yield [
            *(comm.Irecv(raw(row), peer) for row, peer in zip(rows, peers, strict=True)),
            *(comm.Isend(raw(source[spans[peer]]), peer) for peer in peers),
        ]
        partial_sum = source[spans[comm.rank]]
        for row in rows:
            partial_sum = np.add(partial_sum, row, out=total)
        yield [
            *(comm.Irecv(raw(result[spans[peer]]), peer) for peer in peers),
            *(comm.Isend(raw(total), peer) for peer in peers),
        ]
