"""How many threads each rank of a node may run."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bspmpi.cluster.launcher import launcher_name
from bspmpi.units import counted


def fair_share(mine: set[int], masks: Sequence[set[int]], quota: float) -> int:
    """Each core is divided among the ranks that may run on it, and so is the node's quota."""
    claims = Counter(core for mask in masks for core in mask)
    share = min(sum(1 / claims[core] for core in mine), quota / len(masks))
    return max(1, math.floor(share + 1e-6))


def advice(masks: Sequence[set[int]], threads: Sequence[int], offered: float) -> str:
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
        cure = "Unset PJRT_NPROC" if cores % ranks == 0 else f"Pass an -n that divides {cores}"
        return f"{cores - busy} of {cores} cores are idle. {cure}."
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
