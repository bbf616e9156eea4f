"""Gives each rank its device and its threads, before JAX starts."""

import functools
import os
import sys
from dataclasses import dataclass

import jax
from jax._src import xla_bridge

from bspmpi.cluster import allocator, cores, gpus
from bspmpi.cluster.world import Cluster
from bspmpi.errors import UsageError
from bspmpi.units import counted


@dataclass(frozen=True)
class Devices:
    gpus: int  # in use, over the whole job
    unusable_gpus: bool  # there are some, but JAX has no CUDA support
    threads: int  # this rank's
    core_advice: str = ""  # on idle or contested cores, on the first node that has any

    def __str__(self) -> str:
        if self.gpus:
            return counted(self.gpus, "GPU")
        hint = " (to use the GPUs, install the cuda extra)" if self.unusable_gpus else ""
        return f"CPU, {counted(self.threads, 'thread')} a rank{hint}"


@functools.cache
def claim_devices(cluster: Cluster) -> Devices:
    masks = cluster.all_gather(cores.allowed_cores(), cluster.node)
    share = cores.fair_share(cores.allowed_cores(), masks, cores.cpu_quota())
    threads = int(os.environ.setdefault("PJRT_NPROC", str(share)))

    visible = gpus.visible_gpus()
    usable = visible if gpus.jax_has_cuda() else []
    # Where the scheduler shows each rank just its own GPU, this is that one.
    index = cluster.node.rank % len(usable) if usable else None
    taken = cluster.all_gather(None if index is None else usable[index])
    if None in taken and any(taken):
        raise UsageError(
            f"rank {taken.index(None)} has no GPU, but other ranks do. Give every rank one, or "
            "set JAX_PLATFORMS=cpu."
        )
    # JAX fixes its devices and threads when it first computes.
    too_late = cluster.node.size > 1 and xla_bridge.backends_are_initialized()
    advice = "JAX computed before bspmpi.Exchanger or bspmpi.fit was called"
    if too_late and len(usable) > 1:
        raise UsageError(f"{advice}, so every rank has the same GPU. Make JAX arrays afterwards.")
    if too_late and not usable and cluster.rank == 0:
        print(f"note: {advice}, so the ranks compete for all the cores.", file=sys.stderr)
    if index is None:
        allocator.keep_freed_memory()
        # Handing each call to another thread only adds a wake-up.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        each = cluster.all_gather(threads, cluster.node)
        advice = cores.advice(masks, each, cores.offered_cores(masks))
        if advice and len(cluster.node_sizes) > 1:
            advice = f"on {cluster.hosts[cluster.rank]}, {advice}"
        return Devices(
            0, bool(visible), threads, next(filter(None, cluster.all_gather(advice)), "")
        )

    jax.config.update("jax_platforms", "cuda,cpu")  # A GPU that fails is an error, not a CPU run.
    jax.config.update("jax_cuda_visible_devices", str(index))
    if taken.count(usable[index]) > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return Devices(len(set(taken)), False, threads)
