"""GPUs that XLA can compile for, with no card and no driver."""

import re
from typing import Any, NamedTuple

from jax.experimental import topologies

from bspmpi.cluster.gpus import jax_has_cuda
from bspmpi.errors import UsageError

_MOST_GPUS = 4096


class Card(NamedTuple):
    title: str
    capability: tuple[int, int]
    memory_mib: int  # as CUDA reports it
    bandwidth_gb: int  # a second
    cores: int  # streaming multiprocessors
    units: int  # for float32, in a core
    clock_ghz: float
    shared_kib: int  # in a core
    cache_mib: int
    nvlinks: int


CARDS = {
    "a100": Card("A100 80 GB", (8, 0), 81_050, 2039, 108, 64, 1.41, 164, 40, 12),
    "a100-40": Card("A100 40 GB", (8, 0), 40_330, 1555, 108, 64, 1.41, 164, 40, 12),
    "h100": Card("H100 80 GB", (9, 0), 81_008, 3352, 132, 128, 1.98, 228, 50, 18),
    "h200": Card("H200 141 GB", (9, 0), 143_156, 4814, 132, 128, 1.98, 228, 60, 18),
}


class Allocation(NamedTuple):
    card: Card
    nodes: int
    gpus_a_node: int

    @classmethod
    def of(cls, text: str) -> "Allocation":
        match = re.fullmatch(r"([\w-]+)(?::(?:([1-9]\d{0,5})x)?([1-9]\d{0,5}))?", text.lower())
        if not match or match[1] not in CARDS:
            raise UsageError(
                f"--dry-run takes GPU:NODESxGPUS, such as h100:2x8, not {text!r}. The GPUs are "
                f"{', '.join(CARDS)}."
            )
        allocation = cls(CARDS[match[1]], int(match[2] or 1), int(match[3] or 1))
        if allocation.gpus > _MOST_GPUS:
            raise UsageError(f"--dry-run compiles for at most {_MOST_GPUS:,} GPUs.")
        return allocation

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_a_node

    def devices(self) -> list[Any]:
        """They can be compiled for, and run nothing."""
        if not jax_has_cuda():
            raise UsageError(
                "compiling for GPUs needs JAX's CUDA plug-in, though no card. Install bspmpi's "
                "cuda extra, or just `pip install jax-cuda13-plugin nvidia-cuda-nvcc`."
            )
        layout = f"{self.nodes}x{self.gpus_a_node}x1"
        description = topologies.get_topology_desc(
            platform="cuda", target_config=_target_config(self.card), topology=layout
        )
        return list(description.devices)


def _target_config(card: Card) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    major, minor = card.capability
    return f"""
        platform_name: "CUDA" device_description_str: "NVIDIA {card.title}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {card.cores} fpus_per_core: {card.units} clock_rate_ghz: {card.clock_ghz}
            device_memory_size: {card.memory_mib << 20} l2_cache_size: {card.cache_mib << 20}
            memory_bandwidth: {card.bandwidth_gb * 10**9}
            device_interconnect_info {{ active_links: {card.nvlinks} }}
            shared_memory_per_core: {card.shared_kib << 10} shared_memory_per_block: 49152
            shared_memory_per_block_optin: {(card.shared_kib - 1) << 10}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            registers_per_block_limit: 65536 registers_per_core_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
    """
