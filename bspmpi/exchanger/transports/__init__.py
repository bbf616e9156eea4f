"""Transports say how bytes get from rank to rank. `auto` picks one for the job's layout."""

from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.memory import NoRoom
from bspmpi.cluster.ranks import Cluster
from bspmpi.exchanger.buffers import Layout
from bspmpi.exchanger.executor import Mover
from bspmpi.exchanger.link import Operation
from bspmpi.exchanger.transports.base import Transport
from bspmpi.exchanger.transports.mpi import AllReduce, AllToAllSumAllGather, ParameterServer, Ring
from bspmpi.exchanger.transports.shm import SharedMemory
from bspmpi.exchanger.transports.xla import Nccl, Xla


class Automatic(SharedMemory):
    """Is `shm` where ranks share a node, until /dev/shm turns out to be too small."""

    _has_room = True

    @classmethod
    def open(cls, cluster: Cluster, name: str, wire_bits: int) -> Transport:
        if claim_devices(cluster).gpus == cluster.size:
            return Nccl(cluster, "nccl", wire_bits)
        if len(cluster.node_sizes) == cluster.size > 1:
            return Ring(cluster, "ring", wire_bits)
        return cls(cluster, "shm", wire_bits)

    def prepare(self, operation: Operation, layout: Layout, slot: int) -> Mover:
        try:
            return super().prepare(operation, layout, slot)
        except NoRoom as shortage:
            self.cluster.say(f"note: {shortage.finding}, so auto uses ring.")
            self._has_room, self.name = False, "ring"
            return super().prepare(operation, layout, slot)

    def _shares(self, operation: Operation) -> bool:
        return self._has_room and super()._shares(operation)


TRANSPORTS: dict[str, type[Transport]] = {
    "ar": AllReduce,
    "ring": Ring,
    "asa": AllToAllSumAllGather,
    "ps": ParameterServer,
    "shm": SharedMemory,
    "nccl": Nccl,
    "xla": Xla,
    "auto": Automatic,
}
