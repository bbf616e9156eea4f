"""Compiles with the tuned options, once a node."""

import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import jax
from jax.stages import Compiled, Lowered

if TYPE_CHECKING:
    from bspmpi.cluster.world import Cluster

_OPTIONS: dict[str, dict[str, str | bool]] = {
    # YNNPACK is fast at reductions and matrix products, and slow at convolutions' gradients.
    "cpu": {
        "xla_cpu_experimental_ynn_fusion_type": (
            "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        ),
        # The default puts weight gradients off, which keeps half as much again in memory.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    },
    # Lets NCCL send a layer's gradient while the layer before it is still computing.
    "gpu": {"xla_gpu_enable_latency_hiding_scheduler": True},
}


def tuned_options() -> dict[str, str | bool]:
    """The options for this back end, less those that the user set in XLA_FLAGS."""
    flags = os.environ.get("XLA_FLAGS", "")
    options = _OPTIONS.get(jax.default_backend(), {})
    return {name: value for name, value in options.items() if name not in flags}


def run_once_options() -> dict[str, Any]:
    """For a program such as a model's init, which takes far longer to compile than to run."""
    return {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else {}


def compile_all(cluster: "Cluster", programs: Sequence[Lowered]) -> list[Compiled]:
    """A node's leader compiles, and the others then load from the cache."""
    # GPUs joined in a mesh share out the autotuning, and would wait for ever.
    turn = nullcontext() if jax.process_count() > 1 else cluster.leader_first()
    with turn, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return [program.compile(tuned_options()) for program in programs]
