"""`nccl`: the `xla` transport with a GPU a rank, where XLA's collectives are NCCL's."""

from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.world import Cluster
from bspmpi.errors import Unavailable
from bspmpi.exchanger.transports.xla import Xla
from bspmpi.units import counted


class Nccl(Xla):
    def __init__(self, cluster: Cluster, name: str, wire_bits: int) -> None:
        devices = claim_devices(cluster)
        if devices.gpus < cluster.size:
            found = counted(devices.gpus, "GPU") if devices.gpus else "no GPU"
            hint = " Install the cuda extra, so that JAX sees the GPUs." * devices.unusable_gpus
            raise Unavailable(
                f"nccl needs a GPU for each rank, and found {found} for "
                f"{counted(cluster.size, 'rank')}.{hint} Use --exchange auto, shm, ring or ar, "
                "or xla for the same compiled path on CPUs."
            )
        super().__init__(cluster, name, wire_bits)
