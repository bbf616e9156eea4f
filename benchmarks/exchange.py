"""Averaging ResNet-50's 102 MB of gradients: each transport beside gloo and MPI_Allreduce.

    mpirun -n 2 python benchmarks/exchange.py [SPEC...]

Ours are timed as the trainer uses them, from JAX arrays until compiled code has read the mean.
The peers get their best case: one flat buffer, summed in place, with no division and no copy.
MPI_Allreduce is timed twice: plain, and then with the allocator settings that bspmpi makes.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

from bspmpi.cluster import join

DEFAULT_SPECS = ["auto", "ar", "ring", "asa", "ps", "auto16"]
ROUNDS = 15
WEIGHTS = 25_557_032


def main():
    cluster = join()
    import torch
    from mpi4py import MPI
    from torch_ddp import join as join_gloo

    from bspmpi.cluster.devices import claim_devices
    from bspmpi.exchanger.strategy import parse_exchange
    from bspmpi.exchanger.timing import Payload, Probe, interleaved
    from bspmpi.models.resnet import ResNet

    flat = np.zeros(WEIGHTS, "f4")
    flat[:] = 0  # Touched, and its sum stays finite.

    def allreduce():
        cluster.comm.Allreduce(MPI.IN_PLACE, flat)

    plain = np.median(interleaved(cluster, [allreduce], ROUNDS))
    claim_devices(cluster)
    strategies = {
        name: parse_exchange(name).open(cluster) for name in sys.argv[1:] or DEFAULT_SPECS
    }
    network, image = ResNet((3, 4, 6, 3), 1000), np.zeros((1, 32, 32, 3), "f4")
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), image, train=False))
    payload = Payload(cluster, shapes["params"], seed=0)

    with TemporaryDirectory() as folder:
        join_gloo(Path(cluster.broadcast(folder), "rendezvous"))
        actions = {
            "gloo all_reduce": lambda: torch.distributed.all_reduce(torch.from_numpy(flat)),
            "MPI_Allreduce, tuned allocator": allreduce,
            **{name: Probe(strategy, payload) for name, strategy in strategies.items()},
        }
        medians = np.median(interleaved(cluster, list(actions.values()), ROUNDS), axis=1)
        torch.distributed.destroy_process_group()

    cluster.say(f"| {cluster.size} ranks | ms | times gloo's speed | times plain MPI's |")
    cluster.say("|---|---|---|---|")
    for name, ms in [("MPI_Allreduce, plain", plain), *zip(actions, medians, strict=True)]:
        cluster.say(f"| {name} | {ms:.1f} | {medians[0] / ms:.2f} | {plain / ms:.2f} |")


if __name__ == "__main__":
    main()
