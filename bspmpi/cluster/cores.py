"""How many threads each rank of a node may run."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path


def fair_share(mine: set[int], masks: Sequence[set[int]], quota: float) -> int:
    """Each core is divided among the ranks that may run on it, and so is the node's quota."""
    claims = Counter(core for mask in masks for core in mask)
    share = min(sum(1 / claims[core] for core in mine), quota / len(masks))
    return max(1, math.floor(share + 1e-6))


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
