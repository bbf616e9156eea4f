"""Gives each rank its GPU or its share of the cores, before JAX starts."""

import functools
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from bspmpi.cluster import gpus, jax_private
from bspmpi.cluster.launcher import launcher_name
from bspmpi.cluster.memory import keep_freed_memory
from bspmpi.errors import UsageError
from bspmpi.text import counted

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster

_MOST_LOADERS = 8
_BOUND = "the ranks are bound to {} of {} cores. Pass mpirun --bind-to none."


@dataclass(frozen=True)
class Devices:
    gpus: int  # in use, over the whole job
    threads: int  # this rank's
    core_advice: str = ""  # on idle or contested cores, on the first node that has any
    are_isolated: bool = False  # whether some node's ranks cannot reach each other's GPUs

    @property
    def loaders(self) -> int:
        """On a CPU the step needs the cores. With a GPU it needs one, and the loaders the rest."""
        return max(1, min(self.threads - 1, _MOST_LOADERS)) if self.gpus else 1

    def __str__(self) -> str:
        if self.gpus:
            return counted(self.gpus, "GPU")
        return f"CPU, {counted(self.threads, 'thread')} a rank"


@functools.cache
def claim_devices(cluster: "Cluster") -> Devices:
    masks = cluster.all_gather(allowed_cores(), cluster.node)
    share = fair_share(allowed_cores(), masks, cpu_quota())
    threads = int(os.environ.setdefault("PJRT_NPROC", str(share)))

    usable = _usable_on_every_rank(cluster)
    too_late = cluster.node.size > 1 and jax_private.has_computed()
    advice = "JAX computed before bspmpi.Exchanger or bspmpi.fit was called"
    if too_late and len(usable) > 1:
        raise UsageError(f"{advice}, so every rank has the same GPU. Make JAX arrays afterwards.")
    if too_late and not usable and cluster.rank == 0:
        print(f"note: {advice}, so the ranks compete for all the cores.", file=sys.stderr)

    each, offered = cluster.all_gather(threads, cluster.node), offered_cores(masks)
    advice = (feeding_advice if usable else core_advice)(masks, each, offered)
    if advice and len(cluster.node_sizes) > 1:
        advice = f"on {cluster.hosts[cluster.rank]}, {advice}"
    advice = next(filter(None, cluster.all_gather(advice)), "")
    if not usable:
        _use_cpus()
        return Devices(0, threads, advice)

    # A scheduler may show a rank just its own GPU, or those nearest to its cores.
    views = cluster.all_gather((os.environ.get("CUDA_VISIBLE_DEVICES"), usable), cluster.node)
    index = sum(cards == usable for _, cards in views[: cluster.node.rank]) % len(usable)
    taken = cluster.all_gather(usable[index])
    _use_gpu(index)
    if taken.count(usable[index]) > 1:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return Devices(len(set(taken)), threads, advice, cluster.any(gpus.are_isolated(views)))


def start_lone_device() -> Devices:
    """For a process that has the machine to itself, and no MPI."""
    has_gpu = bool(gpus.usable_gpus(jax.config.values["jax_platforms"]))
    if has_gpu:
        _use_gpu(0)
        gpus.start_gpu()
    else:
        _use_cpus()
    return Devices(int(has_gpu), fair_share(allowed_cores(), [allowed_cores()], cpu_quota()))


def _use_cpus() -> None:
    keep_freed_memory()
    # Handing each call to another thread only adds a wake-up.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if gpus.jax_has_cuda():  # With no driver, the plug-in logs a traceback, or crashes.
        jax.config.update("jax_platforms", "cpu")


def _use_gpu(index: int) -> None:
    jax.config.update("jax_platforms", "cuda,cpu")  # A GPU that fails is an error, not a CPU run.
    jax.config.update("jax_cuda_visible_devices", str(index))


def check_device(cluster: "Cluster") -> None:
    """With GPUs this starts JAX, so any mesh has to be made first."""
    if claim_devices(cluster).gpus:
        gpus.start_gpu()


def _usable_on_every_rank(cluster: "Cluster") -> list[bytes]:
    """This rank's GPUs. Every rank raises if any has a fault."""
    try:
        usable, fault = gpus.usable_gpus(jax.config.values["jax_platforms"]), ""
    except UsageError as error:
        usable, fault = [], f"on {cluster.hosts[cluster.rank]}, {error}"
    counts, faults = zip(*cluster.all_gather((len(usable), fault)), strict=True)
    if any(faults):
        raise UsageError(next(filter(None, faults)))
    if any(counts) and not all(counts):
        raise UsageError(
            f"rank {counts.index(0)} has no GPU, but other ranks do. Give every rank one. "
            f"{gpus.OR_ON_CPUS}"
        )
    return usable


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
        return _BOUND.format(bound, cores)
    if ranks > cores:
        return f"{ranks} ranks contest {counted(cores, 'core')}. -n {cores} a node would be faster."
    if busy > cores:
        return f"{busy} threads contest {counted(cores, 'core')}. Unset PJRT_NPROC and NPROC."
    if busy < cores:
        advice = "Unset PJRT_NPROC" if cores % ranks == 0 else f"Pass an -n that divides {cores}"
        return f"{cores - busy} of {cores} cores are idle. {advice}."
    return ""


def feeding_advice(masks: Sequence[set[int]], threads: Sequence[int], offered: float) -> str:
    """With GPUs, idle cores do no harm, but a rank needs one for itself and one for a loader."""
    bound, cores = len(set[int]().union(*masks)), math.floor(offered + 1e-6)
    if min(threads) <= _MOST_LOADERS and bound < cores:
        return _BOUND.format(bound, cores)
    if min(threads) < 2:
        return (
            "a rank shares one core with its loader, so its GPU may wait. Give each rank more, as "
            "with Slurm's --cpus-per-task."
        )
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
