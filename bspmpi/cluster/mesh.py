"""Joins the ranks' devices into one JAX mesh, for collectives inside compiled code."""

import atexit
import functools
import os
import socket
import sys
from typing import Any

import jax
import numpy as np

from bspmpi.cluster import jax_private
from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.ranks import Cluster
from bspmpi.errors import UsageError

AXIS = "ranks"
_LOOPBACK = "127.0.0.1"


@functools.cache
def rank_mesh(cluster: Cluster) -> jax.sharding.Mesh:
    devices = _connect(cluster) if cluster.size > 1 else jax.local_devices()
    # Device ids are not ranks.
    first_of = {device.process_index: device for device in reversed(devices)}
    mesh = jax.sharding.Mesh(np.array([first_of[rank] for rank in range(cluster.size)]), (AXIS,))
    with cluster.watchdog.waiting_for("the other ranks' devices"):
        _open_connections(mesh)
    return mesh


def _open_connections(mesh: jax.sharding.Mesh) -> None:
    """The first collective connects the ranks, and gloo announces that from each of them."""
    count = jax.shard_map(
        lambda: jax.lax.psum(jax.lax.axis_index(AXIS), AXIS),
        mesh=mesh,
        in_specs=(),
        out_specs=jax.P(),
    )
    sys.stdout.flush()
    stdout, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(nowhere, 1)
        jax.jit(count)().block_until_ready()
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        os.close(nowhere)


def _connect(cluster: Cluster) -> list[Any]:
    """Every rank's devices."""
    if jax_private.has_computed():
        raise UsageError(
            "nccl and xla must be set up before JAX computes anything. Call bspmpi.Exchanger or "
            "bspmpi.fit before making any JAX array."
        )
    one_host = len(set(cluster.hosts)) == 1
    host = _LOOPBACK if one_host else socket.gethostname()
    # Across hosts only the peers know which of our addresses the name stands for.
    listen_on = _LOOPBACK if one_host else "0.0.0.0"
    host, port = cluster.from_first(lambda: (host, _free_port(listen_on)))
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    with cluster.watchdog.waiting_for("the other ranks to connect"):
        jax.distributed.initialize(
            coordinator_address=f"{host}:{port}",
            coordinator_bind_address=f"{listen_on}:{port}",
            num_processes=cluster.size,
            process_id=cluster.rank,
            cluster_detection_method="deactivate",
        )
        atexit.register(cluster.leave)  # Before JAX's own hook, which waits minutes for peers.
        if claim_devices(cluster).gpus:
            # Only rank 0 writes the cache. Were it to hit where another host misses, that host
            # would wait for ever for rank 0's share of the autotuning.
            jax.config.update("jax_enable_compilation_cache", one_host)
            return list(jax.devices())
        return jax_private.gloo_devices(_LOOPBACK if one_host else None)


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as server:
        return int(server.getsockname()[1])
