"""The doctor's checks. All ranks make each, and every finding comes with its fix."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import numpy as np

from bspmpi.cluster import launcher, memory
from bspmpi.cluster.devices import check_device, claim_devices
from bspmpi.cluster.ranks import Cluster, require_same_environment, versions
from bspmpi.errors import Unavailable, UsageError
from bspmpi.exchanger.strategy import parse_exchange
from bspmpi.exchanger.transports import TRANSPORTS
from bspmpi.files import cache_folder
from bspmpi.options import DoctorOptions
from bspmpi.text import counted, size
from bspmpi.training.startup import start_devices

_ROOMY_BYTES = 256 << 20
_EXCHANGED = 1 << 19  # float32s: too many for the short cuts that tiny payloads take
_LAUNCH_SECONDS = 30
_PROBE = "from bspmpi.cluster import join; c = join(20); c.say(f'ranks: {c.size}')"


class Finding(NamedTuple):
    level: Literal["ok", "note", "PROBLEM"]
    text: str


Findings = Iterator[Finding]


def doctor(cluster: Cluster, options: DoctorOptions) -> int:
    """Gives the exit status."""
    cluster.watchdog.stall_timeout = options.stall_timeout
    shown: list[Finding] = []
    for title, check in _CHECKS.items():
        cluster.watchdog.at(f"the check of {title}")
        try:
            own = list(check(cluster))
        except UsageError as error:
            own = [Finding("PROBLEM", str(error))]
        for finding in (x for theirs in cluster.all_gather(own) for x in theirs):
            if finding not in shown:  # One fault may stop several checks, on several ranks.
                cluster.say(f"{finding.level:8}{title:15}{finding.text}")
                shown.append(finding)
    problems = sum(finding.level == "PROBLEM" for finding in shown)
    cluster.say(f"\n{counted(problems, 'problem')}" if problems else "\nno problems")
    return 1 if problems else 0


def _launcher(cluster: Cluster) -> Findings:
    library, nodes = launcher.library_name(), counted(len(cluster.node_sizes), "node")
    if name := launcher.launcher_name():
        yield Finding(
            "ok", f"{name} started {counted(cluster.size, 'rank')} of {library} on {nodes}"
        )
    elif not (path := shutil.which("mpirun")):
        yield Finding(
            "PROBLEM",
            f"{library} is here, but no mpirun is on PATH. Activate the environment that has it.",
        )
    else:
        yield _trial_launch(path, library)


def _trial_launch(path: str, library: str) -> Finding:
    command = [path, "-n", "2", sys.executable, "-c", _PROBE]
    try:
        ended = subprocess.run(
            command, env=launcher.environment_for_children(), stdin=subprocess.DEVNULL,
            capture_output=True, text=True, timeout=_LAUNCH_SECONDS,
        )  # fmt: skip
    except (subprocess.TimeoutExpired, OSError) as error:
        return Finding("PROBLEM", f"{path} does not start two ranks ({error}). Reinstall MPI.")
    if "ranks: 2" in ended.stdout:
        return Finding("ok", f"{path} starts two ranks of {library}")
    cause = f"{path} does not start {library}. To see why: mpirun -n 2 python -m bspmpi.doctor"
    if "run as root" in ended.stderr:
        cause = f"{path} refuses root. Pass it --allow-run-as-root."
    elif "not enough slots" in ended.stderr:
        cause = f"{path} sees fewer than two cores. Pass it --oversubscribe."
    elif "UsageError: " in ended.stderr:
        cause = f"{path}: {ended.stderr.partition('UsageError: ')[2].splitlines()[0]}"
    return Finding("PROBLEM", cause)


def _versions(cluster: Cluster) -> Findings:
    require_same_environment(cluster)
    yield Finding("ok", ", ".join(f"{name} {number}" for name, number in versions().items()))


def _devices(cluster: Cluster) -> Findings:
    start_devices(cluster, TRANSPORTS)
    check_device(cluster)
    devices = claim_devices(cluster)
    if 0 < devices.gpus < cluster.size:
        advice = "For nccl, start one rank a GPU."
        yield Finding("note", f"{devices}, shared by {cluster.size} ranks. {advice}")
    else:
        yield Finding("ok", str(devices))


def _cores(cluster: Cluster) -> Findings:
    advice = claim_devices(cluster).core_advice
    yield Finding("note", advice) if advice else Finding("ok", "none is idle or contested")


def _shared_memory(cluster: Cluster) -> Findings:
    folder, host = memory.SHARED_FOLDER, cluster.hosts[cluster.rank]
    if cluster.node.rank != 0:
        return
    free = shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
    if free >= _ROOMY_BYTES:
        yield Finding("ok", f"{size(free)} free in {folder} on {host}")
    else:
        yield Finding(
            "PROBLEM",
            f"only {size(free)} is free in {folder} on {host}, and shm needs as much as the "
            "model's weights. Enlarge it (in Docker, --shm-size=1g), or use --exchange ring.",
        )


def _cache(cluster: Cluster) -> Findings:
    yield Finding("ok", f"compiled code and the demo set go in {cache_folder('data').parent}")


def _exchanges(cluster: Cluster) -> Findings:
    check_device(cluster)  # If it does not start, there is nothing to try.
    ramp = np.arange(_EXCHANGED, dtype=np.float32) % 1000
    for name in TRANSPORTS:
        cluster.watchdog.at(f"the exchange over {name}")
        try:
            transport = parse_exchange(name).open(cluster).transport
            program = transport.trace(lambda link, values: link.mean(values), ramp)
        except Unavailable as reason:
            if name == "nccl" and not claim_devices(cluster).gpus:
                yield Finding("ok", "nccl: not tried, with no GPU")
            else:
                yield Finding("PROBLEM" if name == "auto" else "note", f"{name}: {reason}")
            continue
        own = transport.place(jax.device_put(ramp + cluster.rank))
        program(own)
        started = time.perf_counter()
        mean = transport.fetch(program(own))
        seconds = max(cluster.all_gather(time.perf_counter() - started))
        if cluster.any(not np.allclose(mean, ramp + (cluster.size - 1) / 2)):
            yield Finding("PROBLEM", f"{name} gave a wrong mean. Use another --exchange.")
        else:
            chosen = f" ({transport.name})" if transport.name != name else ""
            yield Finding("ok", f"{name}{chosen}: {size(ramp.nbytes)} in {1000 * seconds:.1f} ms")


_CHECKS: dict[str, Callable[[Cluster], Findings]] = {
    "launcher": _launcher,
    "versions": _versions,
    "devices": _devices,
    "cores": _cores,
    "shared memory": _shared_memory,
    "cache": _cache,
    "exchange": _exchanges,
}
