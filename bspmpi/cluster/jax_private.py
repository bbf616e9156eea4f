"""Every private JAX name that bspmpi uses.

Each is imported by the function that needs it, so that a JAX which moves one breaks only that path.
"""

import functools
from pathlib import Path
from typing import Any


def has_computed() -> bool:
    """JAX fixes its devices and threads when it first computes."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def is_intact_cache_entry(entry: Path) -> bool:
    from jax._src.compilation_cache import decompress_executable

    try:
        return bool(decompress_executable(entry.read_bytes()))
    except Exception:  # zlib's error or zstd's, by what is installed
        return False


def gloo_devices(address: str) -> list[Any]:
    """Every rank's CPU device, from a client that is not the default one.

    That allows two things that JAX has no public setting for. Gloo can be kept to one address, and
    the default device stays number 0 on every rank, without which ranks could not load each
    other's compiled code.
    """
    from jax._src import distributed, xla_bridge
    from jax.extend.backend import register_backend_factory
    from jaxlib import _jax, xla_client

    local = functools.partial(xla_client.make_cpu_client, asynchronous=False)
    register_backend_factory("cpu", local, fail_quietly=False)
    peers = distributed.global_state.client
    assert peers is not None
    gloo = _jax.make_gloo_tcp_collectives(peers, address)
    return list(xla_bridge.make_cpu_client(gloo).devices())
