"""XLA's options for each platform, and the cache of compiled code that outlives a job."""

import functools
import hashlib
import math
import os
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from jax.stages import Compiled, Lowered

from bspmpi.cluster import jax_private
from bspmpi.files import cache_folder

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster

IS_OLD_XLA = jax.__version_info__ < (0, 12, 2)

_OPTIONS: dict[str, dict[str, Any]] = {
    # YNNPACK is fast at reductions and matrix products, and slow at convolutions' gradients.
    "cpu": {
        "xla_cpu_experimental_ynn_fusion_type": (
            "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        ),
        "xla_cpu_prefer_vector_width": 512,  # where the CPU has such vectors
        # The default puts weight gradients off, which keeps half as much again in memory.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
        "xla_cpu_collective_timeout_seconds": 10**6,  # The watchdog keeps the time.
    },
    "gpu": {
        # Lets NCCL send a layer's gradient while the layer before it is still computing.
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # With no estimate of a sum's time, the scheduler starts each as early as it can.
        "xla_gpu_enable_analytical_sol_latency_estimator": False,
        # Merged with the step's metrics, a bucket would have to wait for the whole backward pass.
        "xla_gpu_all_reduce_combine_threshold_bytes": 256 << 10,
    },
}
if IS_OLD_XLA:
    # It drops optimization barriers before it fuses, and the fast forms rely on them. Once they
    # are kept, its emitter for tiny loops would crash on them.
    _OPTIONS["cpu"]["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"

_CACHE_BYTES = 2 << 30


def tuned_options(platform: str) -> dict[str, Any]:
    """Less those that the user set in XLA_FLAGS."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in _OPTIONS.get(platform, {}).items() if name not in flags}


def run_once_options() -> dict[str, Any]:
    """For a program such as a model's init, which takes far longer to compile than to run."""
    return {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else {}


def compile_all(cluster: "Cluster", programs: Sequence[Lowered], platform: str) -> list[Compiled]:
    """On CPUs a node's leader compiles, and the others then load from the cache."""
    turn: AbstractContextManager[None]
    if jax.process_count() > 1:  # GPUs in a mesh share out the autotuning, and wait for each other.
        cluster.barrier()
        turn = cluster.watchdog.waiting_for("the ranks to compile")
    elif platform == "cpu":
        turn = cluster.leader_first()
    else:  # Each GPU has a cache key of its own.
        turn = nullcontext()
    with turn, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return [program.compile(tuned_options(platform)) for program in programs]


@functools.cache
def keep_compiled_code(leads: bool) -> None:
    """Only a node's leader writes. What the user has set stays as it is."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    if not settings["jax_compilation_cache_dir"]:
        if leads:
            drop_torn_entries(_own_cache())
        jax.config.update("jax_compilation_cache_dir", str(_own_cache()))
        if settings["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    shortest = "jax_persistent_cache_min_compile_time_secs"
    if not leads:
        jax.config.update(shortest, math.inf)
    elif shortest.upper() not in os.environ and settings[shortest] == 1:  # JAX's default
        jax.config.update(shortest, 0.1)


def give_up_own_cache() -> None:
    """For GPUs in a mesh: a rank that missed would wait for ever for one that hit.

    Only rank 0 writes, and each rank's key has its own GPU's fingerprint, so they need not agree.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or Path(folder) == _own_cache():
        jax.config.update("jax_enable_compilation_cache", False)


def drop_torn_entries(folder: Path) -> None:
    """JAX writes entries in place, and never replaces one that a kill or a full disk cut short."""
    stamp = folder / "checked"
    with suppress(OSError):  # Another job may be evicting entries.
        since = stamp.stat().st_mtime if stamp.exists() else 0
        for entry in folder.glob("*-cache"):
            used = entry.with_name(entry.name.removesuffix("-cache") + "-atime")
            if not used.exists() or (
                entry.stat().st_ctime >= since and not jax_private.is_intact_cache_entry(entry)
            ):
                entry.unlink()
                used.unlink(missing_ok=True)
        stamp.touch()


@functools.cache
def cpu_features() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = {line for line in lines if line.startswith(("flags", "Features", "model name"))}
    return " ".join(sorted(features))


def _own_cache() -> Path:
    """Code for another CPU would load without complaint, and hosts may share a home folder."""
    digest = hashlib.sha256(cpu_features().encode()).hexdigest()
    return cache_folder(f"xla-{os.uname().machine}-{digest[:12]}")
