"""Gives each rank its GPU or its share of the cores, before JAX starts."""

import ctypes
import functools
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from bspmpi.cluster import jax_private
from bspmpi.cluster.launcher import launcher_name
from bspmpi.cluster.memory import keep_freed_memory
from bspmpi.errors import UsageError
from bspmpi.text import counted

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster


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
def claim_devices(cluster: "Cluster") -> Devices:
    masks = cluster.all_gather(allowed_cores(), cluster.node)
    share = fair_share(allowed_cores(), masks, cpu_quota())
    threads = int(os.environ.setdefault("PJRT_NPROC", str(share)))

    visible = visible_gpus()
    usable = visible if jax_has_cuda() else []
    # Where the scheduler shows each rank just its own GPU, this is that one.
    index = cluster.node.rank % len(usable) if usable else None
    taken = cluster.all_gather(None if index is None else usable[index])
    if None in taken and any(taken):
        raise UsageError(
            f"rank {taken.index(None)} has no GPU, but other ranks do. Give every rank one, or "
            "set JAX_PLATFORMS=cpu."
        )
    too_late = cluster.node.size > 1 and jax_private.has_computed()
    advice = "JAX computed before bspmpi.Exchanger or bspmpi.fit was called"
    if too_late and len(usable) > 1:
        raise UsageError(f"{advice}, so every rank has the same GPU. Make JAX arrays afterwards.")
    if too_late and not usable and cluster.rank == 0:
        print(f"note: {advice}, so the ranks compete for all the cores.", file=sys.stderr)
    if index is None:
        keep_freed_memory()
        # Handing each call to another thread only adds a wake-up.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        each = cluster.all_gather(threads, cluster.node)
        advice = core_advice(masks, each, offered_cores(masks))
        if advice and len(cluster.node_sizes) > 1:
            advice = f"on {cluster.hosts[cluster.rank]}, {advice}"
        advice = next(filter(None, cluster.all_gather(advice)), "")
        return Devices(0, bool(visible), threads, advice)

    jax.config.update("jax_platforms", "cuda,cpu")  # A GPU that fails is an error, not a CPU run.
    jax.config.update("jax_cuda_visible_devices", str(index))
    if taken.count(usable[index]) > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return Devices(len(set(taken)), False, threads)


def visible_gpus() -> list[bytes]:
    """An identity for each GPU that this process can see, in CUDA's order."""
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms and platforms.split(",")[0] not in ("cuda", "gpu"):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    identities = []
    for index in range(count.value):
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetUuid_v2(uuid, device)
        identities.append(uuid.raw)
    return identities


def jax_has_cuda() -> bool:
    return any("cuda" in plugin.name for plugin in entry_points(group="jax_plugins"))


def fair_share(mine: set[int], masks: Sequence[set[int]], quota: float) -> int:
    """Each core is divided among the ranks that may run on it, and so is the node's quota."""
    claims = Counter(core for mask in masks for core in mask)
    share = min(sum(1 / claims[core] for core in mine), quota / len(masks))
    return max(1, math.floor(share + 1e-6))


def core_advice(masks: Sequence[set[int]], threads: Sequence[int], offered: float) -> str:
    """On a node's idle or contested cores. `offered` is how many the launcher could use."""
    ranks, busy, bound = len(masks), sum(threads), len(set[int]().union(*masks))
    cores = max(1, math.floor(offered + 1e-6))
    if bound < cores and (busy < cores or busy > bound):
        return f"the ranks are bound to {bound} of {cores} cores. Pass mpirun --bind-to none."
    if ranks > cores:
        return f"{ranks} ranks contest {counted(cores, 'core')}. -n {cores} a node would be faster."
    if busy > cores:
        return f"{busy} threads contest {counted(cores, 'core')}. Unset PJRT_NPROC and NPROC."
    if busy < cores:
        advice = "Unset PJRT_NPROC" if cores % ranks == 0 else f"Pass an -n that divides {cores}"
        return f"{cores - busy} of {cores} cores are idle. {advice}."
    return ""


def offered_cores(masks: Sequence[set[int]]) -> float:
    """The ranks' own, and those of the launcher that bound them; but a scheduler's are not ours."""
    launchers: set[int] = set()
    if launcher_name() and "SLURM_JOB_ID" not in os.environ:
        with suppress(OSError):
            launchers = os.sched_getaffinity(os.getppid())
    return min(len(launchers.union(*masks)), cpu_quota())


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0)


def cpu_quota(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """The tightest limit, in cores, that this process's control groups set."""
    limits = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (root / controllers / part for part in (own, *own.parents)):
            if (folder / files[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    limits.append(int(quota) / int(period))
    return min(limits)
