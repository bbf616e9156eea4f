"""Joins the ranks' devices in one JAX mesh, over which a compiled program can communicate."""

import atexit
import functools
import ipaddress
import os
import socket
import sys
from typing import Any

import jax
import numpy as np

from bspmpi.cluster import jax_private
from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.gpus import start_gpu
from bspmpi.cluster.ranks import Cluster, require_same, require_same_environment
from bspmpi.compiler.xla import give_up_own_cache
from bspmpi.errors import UsageError

AXIS = "ranks"

_LOOPBACK = "127.0.0.1"
_WATCHDOGS_HEAD_START_SECONDS, _LONGEST_WAIT_SECONDS = 60, 10**6


@functools.cache
def rank_mesh(cluster: Cluster) -> jax.sharding.Mesh:
    own_address = _connect(cluster) if cluster.size > 1 else None
    with cluster.watchdog.waiting_for("the other ranks' devices"):
        if claim_devices(cluster).gpus:
            start_gpu()
            devices = jax.devices()
        else:
            devices = jax_private.gloo_devices(own_address) if own_address else jax.local_devices()
        # Device ids are not ranks.
        first_of = {device.process_index: device for device in reversed(devices)}
        mesh = mesh_of([first_of[rank] for rank in range(cluster.size)])
        _open_connections(mesh)
    return mesh


def mesh_of(devices: list[Any]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(devices), (AXIS,))


def _connect(cluster: Cluster) -> str:
    """Starts JAX's coordinator on rank 0, and gives the address from which this rank reaches it."""
    if jax_private.has_computed():
        raise UsageError(
            "nccl and xla must be set up before JAX computes anything. Call bspmpi.Exchanger or "
            "bspmpi.fit before making any JAX array."
        )
    require_same_environment(cluster)
    host = _coordinators_host(cluster)
    port = cluster.from_first(lambda: _free_port(host))

    if host == _LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # It would listen for queries on a fixed port.
    # gRPC would send even loopback through https_proxy. This variable replaces no_proxy for it.
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [host, exempt]))  # noqa: SIM112
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would open a port.
    if claim_devices(cluster).gpus:
        give_up_own_cache()
        _check_users_cache(cluster)

    stall = cluster.watchdog.stall_timeout
    patience = int(min(stall + _WATCHDOGS_HEAD_START_SECONDS, _LONGEST_WAIT_SECONDS))
    for scope in ("local", "global"):
        jax.config.update(f"jax_cpu_get_{scope}_topology_timeout_minutes", patience // 60 + 1)
    with cluster.watchdog.waiting_for("the other ranks to connect"):
        jax.distributed.initialize(
            coordinator_address=f"{host}:{port}",
            coordinator_bind_address=f"{host}:{port}",
            num_processes=cluster.size,
            process_id=cluster.rank,
            cluster_detection_method="deactivate",
            initialization_timeout=patience,
            heartbeat_timeout_seconds=patience,
            shutdown_timeout_seconds=patience,
        )
    atexit.register(cluster.leave)  # Before JAX's own hook, which waits minutes for peers.
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def _check_users_cache(cluster: Cluster) -> None:
    is_on = jax.config.values["jax_enable_compilation_cache"]
    facts = {"the compile cache": "on" if is_on else "off"}
    require_same(cluster, facts, "Set JAX_COMPILATION_CACHE_DIR on all of them, or on none.")
    if is_on:
        cluster.say(
            "note: your compile cache is in use. If the job stalls while it compiles, only some "
            "ranks found their code there: unset JAX_COMPILATION_CACHE_DIR."
        )


def _coordinators_host(cluster: Cluster) -> str:
    """Another host looks rank 0's name up, since on its own host that may stand for loopback."""
    name = cluster.hosts[0]
    asker = next((rank for rank, host in enumerate(cluster.hosts) if host != name), None)
    if asker is None:
        return _LOOPBACK
    name = os.environ.get("JAX_COORDINATOR_ADDRESS", name).partition(":")[0]
    try:
        address = socket.gethostbyname(name) if cluster.rank == asker else _LOOPBACK
    except OSError:
        address = _LOOPBACK
    address = cluster.broadcast(address, root=asker)
    if ipaddress.ip_address(address).is_loopback:
        raise _unreachable(f"{cluster.hosts[asker]} finds no address for {name}, rank 0's host")
    return address


def _free_port(host: str) -> int:
    try:
        with socket.create_server((host, 0)) as server:
            return int(server.getsockname()[1])
    except OSError as error:
        raise _unreachable(f"rank 0 cannot listen on {host} ({error.strerror})") from None


def _unreachable(finding: str) -> UsageError:
    return UsageError(
        f"{finding}. Set JAX_COORDINATOR_ADDRESS, on all ranks, to the IPv4 address by which the "
        "other hosts reach rank 0."
    )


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
        if (
            mesh.devices[0].platform == "cpu"
        ):  # NCCL writes there only when asked, as by NCCL_DEBUG.
            os.dup2(nowhere, 1)
        jax.jit(count)().block_until_ready()
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        os.close(nowhere)
