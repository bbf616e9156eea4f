"""`ar`: the MPI library's own all-reduce, in buckets small enough to stay in cache."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from mpi4py import MPI

from bspmpi.exchanger.transports.layout import Array
from bspmpi.exchanger.transports.mpi import MpiTransport, Steps


class AllReduce(MpiTransport):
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
