"""Joins the ranks' devices into one JAX mesh, for collectives inside compiled code."""

import functools
import os
import socket
import sys
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax.extend.backend import register_backend_factory
from jaxlib import _jax, xla_client

from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.world import Cluster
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
    if xla_bridge.backends_are_initialized():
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
        if claim_devices(cluster).gpus:
            # Only rank 0 writes the cache. Were it to hit where another host misses, that host
            # would wait for ever for rank 0's share of the autotuning.
            jax.config.update("jax_enable_compilation_cache", one_host)
            return list(jax.devices())
        return _cpu_devices(_LOOPBACK if one_host else None)


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as server:
        return int(server.getsockname()[1])


def _cpu_devices(address: str | None) -> list[Any]:
    """The mesh gets a client of its own, for two things that JAX has no public setting for.

    Gloo can be kept to loopback, and the default device stays number 0 on every rank, without
    which ranks could not load each other's compiled code.
    """
    local = functools.partial(xla_client.make_cpu_client, asynchronous=False)
    register_backend_factory("cpu", local, fail_quietly=False)
    peers = distributed.global_state.client
    assert peers is not None
    gloo = _jax.make_gloo_tcp_collectives(peers, address)
    return list(xla_bridge.make_cpu_client(gloo).devices())
