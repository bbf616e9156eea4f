"""Compiles with the tuned options, once a node, into a cache that outlives the job."""

import functools
import hashlib
import os
import platform
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from jax.stages import Compiled, Lowered

from bspmpi.files import cache_folder

if TYPE_CHECKING:
    from bspmpi.cluster.world import Cluster

_CACHE_BYTES = 2 << 30
_OPTIONS: dict[str, dict[str, str | bool]] = {
    # YNNPACK is fast at reductions and matrix products, and slow at convolutions' gradients.
    "cpu": {
        "xla_cpu_experimental_ynn_fusion_type": (
            "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        )
    },
    # Lets NCCL send a layer's gradient while the layer before it is still computing.
    "gpu": {"xla_gpu_enable_latency_hiding_scheduler": True},
}


@functools.cache
def keep_compiled_code(leads: bool) -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        folder = cache_folder(f"xla-{_cpu_type()}")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    # Only leaders write. Programs that compile in an instant are not worth a file.
    shortest = 0.1 if leads else float("inf")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", shortest)


def tuned_options() -> dict[str, str | bool]:
    """The options for this back end, less those that the user set in XLA_FLAGS."""
    flags = os.environ.get("XLA_FLAGS", "")
    options = _OPTIONS.get(jax.default_backend(), {})
    return {name: value for name, value in options.items() if name not in flags}


def once_a_node(cluster: "Cluster") -> AbstractContextManager[None]:
    """In this block the node's leader compiles, and the others then load from the cache.

    Not so for GPUs joined in a mesh: they share out the autotuning, and would wait for ever.
    """
    return nullcontext() if jax.process_count() > 1 else cluster.leader_first()


def compile_all(cluster: "Cluster", programs: Sequence[Lowered]) -> list[Compiled]:
    with once_a_node(cluster), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return [program.compile(tuned_options()) for program in programs]


def _cpu_type() -> str:
    """Code for another CPU would load without complaint, and hosts may share a home folder."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = {line for line in lines if line.startswith(("flags", "Features", "model name"))}
    digest = hashlib.sha256("".join(sorted(features)).encode()).hexdigest()
    return f"{platform.machine()}-{digest[:12]}"
