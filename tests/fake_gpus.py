"""A stand-in for NVIDIA's driver. As a script, it is the `bspmpi` command on such a machine."""

import ctypes
import json
import os
import sys

from bspmpi import cli
from bspmpi.cluster import gpus


class Driver:
    def __init__(self, cards, status=0):
        self.cards, self.status = cards, status

    def cuInit(self, flags):
        return self.status or (0 if self.cards else 100)

    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.cards)
        return 0

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.value = self.cards[device.value].encode()


def install(patch, cards=None, status=0, has_plugin=True):
    """With no `cards`, the driver's library is missing."""
    real = ctypes.CDLL

    def load(name, *rest, **named):
        if name != "libcuda.so.1":
            return real(name, *rest, **named)
        if cards is None:
            raise OSError("libcuda.so.1: cannot open shared object file")
        return Driver(cards, status)

    patch(ctypes, "CDLL", load)
    patch(gpus, "jax_has_cuda", lambda: has_plugin)


def show_claim():
    import jax

    from bspmpi.cluster import devices, join

    cluster = join()
    os.environ.pop("PJRT_NPROC", None)  # An earlier test's `fit` may have set it.
    devices.allowed_cores = lambda: set(range(12))
    devices.cpu_quota = lambda: 12
    claimed = devices.claim_devices(cluster)
    own = [jax.config.values["jax_cuda_visible_devices"], claimed.gpus, claimed.loaders]
    own.append(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
    cluster.say(json.dumps(cluster.all_gather(own)))


if __name__ == "__main__":
    from jax._src import hardware_utils, xla_bridge

    # JAX itself sees no card and no plug-in, even on a machine that has them.
    hardware_utils.has_visible_nvidia_gpu = lambda: False
    xla_bridge.discover_pjrt_plugins = lambda: None
    machines = json.loads(sys.argv.pop(1))
    install(setattr, **machines[int(os.environ.get("PMI_RANK", 0)) % len(machines)])
    sys.exit(show_claim() if sys.argv[1] == "claim" else cli.main())
