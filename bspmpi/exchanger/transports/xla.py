"""`xla` and `nccl`: the collectives are part of the compiled step, in one `shard_map`."""

import atexit
import functools
import math
import os
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from bspmpi.cluster import jax_private
from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.ranks import Cluster
from bspmpi.errors import Unavailable, UsageError
from bspmpi.exchanger.link import Leaves, Link, Operation, Tree
from bspmpi.exchanger.transports.base import Code, Program, Transport, shapes_of
from bspmpi.text import counted

_OWN_REDUCTION_ELEMENTS = 1 << 16

AXIS = "ranks"
_LOOPBACK = "127.0.0.1"


class Xla(Transport):
    """A placed array has a first axis of ranks, even where all hold the same.

    Were it declared replicated, JAX would sum its gradient before the rule does, and XLA could
    turn an all-reduce of it into a multiplication.
    """

    def __init__(self, cluster: Cluster, name: str, wire_bits: int) -> None:
        super().__init__(cluster, name, wire_bits)
        if 0 < claim_devices(cluster).gpus < cluster.size:
            raise Unavailable(f"{name} cannot run ranks that share a GPU. Use shm, ring or ar.")
        self.clock.splits = False
        self._sharding = NamedSharding(rank_mesh(cluster), PartitionSpec(AXIS))

    def trace(self, function: Callable[..., Any], *args: Any, donate: bool = False) -> Program:
        links = []

        def on_one_rank(*blocks: Any) -> Any:
            links.append(_MeshLink(self.cluster.size, lax.axis_index(AXIS), self.wire_bits))
            return _add_rank_axis(function(links[0], *_drop_rank_axis(blocks)))

        mesh, spec = self._sharding.mesh, self._sharding.spec
        mapped = jax.shard_map(
            on_one_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        placed = jax.tree.map(self._placed_shape, shapes_of(args))
        donated = (0,) if donate else ()
        jitted = jax.jit(mapped, donate_argnums=donated, out_shardings=self._sharding)
        lowered = jitted.lower(*placed)
        return _MeshProgram(self, Code(links[0], [lowered]))

    def place(self, tree: Tree) -> Tree:
        device = next(iter(self._sharding.addressable_devices))

        def placed(leaf: Any) -> jax.Array:
            own = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
            return jax.make_array_from_single_device_arrays(
                (self.cluster.size, *own.shape), self._sharding, [jax.device_put(own[None], device)]
            )

        return cast(Tree, jax.tree.map(placed, tree))

    def local(self, tree: Tree) -> Tree:
        return cast(
            Tree, _drop_rank_axis(jax.device_put(_own_blocks(tree), jax.local_devices()[0]))
        )

    def fetch(self, tree: Tree) -> Tree:
        with self.in_step():
            blocks = super().fetch(_own_blocks(tree))
        return cast(Tree, jax.tree.map(lambda block: block[0, ...], blocks))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Computing cannot be told from waiting here, so all of it counts as a wait."""
        started = time.perf_counter()
        with self.cluster.watchdog.waiting_for("a compiled step"):
            yield
        self.clock.wait += time.perf_counter() - started

    def bytes_sent(self, operation: Operation, payload: int) -> float:
        if operation == "permute":
            return float(np.bitwise_count(np.arange(1, self.cluster.size)).mean() * payload)
        return super().bytes_sent(operation, payload)

    def _placed_shape(self, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (self.cluster.size, *leaf.shape)
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=self._sharding)


class _MeshProgram(Program):
    def __init__(self, transport: Xla, code: Code) -> None:
        super().__init__(transport, code)
        self._in_step, self._called = transport.in_step, False

    def __call__(self, *args: Any) -> Any:
        (compiled,) = self.compile()
        # Nothing frees a rank from a compiled collective, so it must not enter one in vain.
        self.cluster.watchdog.check(waiting_since=-math.inf)
        if not self._called:
            self.cluster.barrier()  # Another rank may yet fail to compile, or to load a batch.
            self._called = True
        with self._in_step():
            return compiled(*args)


class _MeshLink(Link):
    def _sum(self, leaves: Leaves) -> Leaves:
        # On GPUs a large leaf is summed as soon as the backward pass has made it. CPUs overlap
        # nothing, and pay dearly for each call.
        alone_from = math.inf if jax.default_backend() == "cpu" else _OWN_REDUCTION_ELEMENTS
        groups = defaultdict(list)
        for index, leaf in enumerate(leaves):
            groups[leaf.dtype, index if leaf.size >= alone_from else None].append(index)
        totals = list(leaves)
        for members in groups.values():
            total = self._sum_flat(jnp.concatenate([leaves[index].ravel() for index in members]))
            parts = lax.split(total, [leaves[index].size for index in members])
            for index, part in zip(members, parts, strict=True):
                totals[index] = part.reshape(leaves[index].shape)
        return totals

    def _sum_flat(self, flat: jax.Array) -> Any:
        if not _cpu_would_widen(flat):
            return lax.psum(flat, AXIS)
        rows = jnp.pad(flat, (0, -flat.size % self.size)).reshape(self.size, -1)
        shares = _moved(lambda bits: lax.all_to_all(bits, AXIS, 0, 0), rows)
        (total,) = self._all_gather([shares.sum(0, dtype=jnp.float32).astype(flat.dtype)])
        return total.ravel()[: flat.size]

    def _all_gather(self, leaves: Leaves) -> Leaves:
        return [_moved(lambda bits: lax.all_gather(bits, AXIS), leaf) for leaf in leaves]

    def _permute(self, leaves: Leaves, offset: jax.Array) -> Leaves:
        # A compiled permutation is fixed, so a traced offset is made of its powers of two.
        for bit in range((self.size - 1).bit_length()):
            pairs = [(rank, (rank + (1 << bit)) % self.size) for rank in range(self.size)]
            hop = partial(_moved, partial(lax.ppermute, axis_name=AXIS, perm=pairs))
            leaves = lax.cond((offset >> bit) & 1, partial(jax.tree.map, hop), list, leaves)
        return leaves


def _cpu_would_widen(leaf: jax.Array) -> bool:
    """XLA's CPU back end sends bfloat16 as float32, unless it is passed off as integers."""
    return leaf.dtype == jnp.bfloat16 and leaf.size > 0 and jax.default_backend() == "cpu"


def _moved(collective: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
    if _cpu_would_widen(leaf):
        return collective(leaf.view(jnp.uint16)).view(leaf.dtype)
    return collective(leaf)


def _own_blocks(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def _add_rank_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def _drop_rank_axis(tree: Any) -> Any:
    return jax.tree.map(lambda block: lax.squeeze(block, (0,)), tree)


class Nccl(Xla):
    """`nccl`: the `xla` transport with a GPU a rank, where XLA's collectives are NCCL's."""

    def __init__(self, cluster: Cluster, name: str, wire_bits: int) -> None:
        devices = claim_devices(cluster)
        if devices.gpus < cluster.size:
            found = counted(devices.gpus, "GPU") if devices.gpus else "no GPU"
            hint = ""
            if devices.unusable_gpus:
                hint = " Install the cuda extra, so that JAX sees the GPUs."
            raise Unavailable(
                f"nccl needs a GPU for each rank, and found {found} for "
                f"{counted(cluster.size, 'rank')}.{hint} Use --exchange auto, shm, ring or ar, "
                "or xla for the same compiled path on CPUs."
            )
        super().__init__(cluster, name, wire_bits)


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
