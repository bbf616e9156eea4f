"""Transports: how bytes get from rank to rank."""

from bspmpi.exchanger.transports.ar import AllReduce
from bspmpi.exchanger.transports.asa import AllToAllSumAllGather
from bspmpi.exchanger.transports.auto import Automatic
from bspmpi.exchanger.transports.base import Transport
from bspmpi.exchanger.transports.nccl import Nccl
from bspmpi.exchanger.transports.ps import ParameterServer
from bspmpi.exchanger.transports.ring import Ring
from bspmpi.exchanger.transports.shm import SharedMemory
from bspmpi.exchanger.transports.xla import Xla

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
