"""`ring`: reduce-scatter, then all-gather, each rank talking only to its two neighbours."""

import numpy as np
from mpi4py import MPI

from bspmpi.exchanger.transports.layout import Array, raw, split_evenly
from bspmpi.exchanger.transports.mpi import MpiTransport, Steps


class Ring(MpiTransport):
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
