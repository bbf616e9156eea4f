"""`ps`: rank 0 takes in every rank's values, and sends each the sum. The baseline."""

import numpy as np
from mpi4py import MPI

from bspmpi.exchanger.link import Operation
from bspmpi.exchanger.transports.layout import Array, raw
from bspmpi.exchanger.transports.mpi import MpiTransport, Steps


class ParameterServer(MpiTransport):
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
