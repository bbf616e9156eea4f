"""`xla` and `nccl`: the collectives are part of the compiled step, in one `shard_map`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from bspmpi.cluster.devices import claim_devices
from bspmpi.cluster.mesh import AXIS, mesh_of, rank_mesh
from bspmpi.cluster.ranks import Cluster
from bspmpi.compiler.cards import Allocation
from bspmpi.errors import Unavailable
from bspmpi.exchanger.link import Leaves, Link, Operation, Tree, as_rows, from_rows, sum_type
from bspmpi.exchanger.overlap import overlapped, packed, sum_over_mesh
from bspmpi.exchanger.transports.base import Code, Program, Transport, shapes_of
from bspmpi.text import counted


class Xla(Transport):
    """A placed array has a first axis of ranks, even where all hold the same.

    Were it declared replicated, JAX would sum its gradient before the rule does, and XLA could
    turn an all-reduce of it into a multiplication.
    """

    def __init__(self, cluster: Cluster, name: str, wire_bits: int) -> None:
        super().__init__(cluster, name, wire_bits)
        mesh = self._mesh()
        self.ranks, self.clock.splits = mesh.size, False
        self._sharding = NamedSharding(mesh, PartitionSpec(AXIS))
        self._platform: str = mesh.devices[0].platform

    def _mesh(self) -> jax.sharding.Mesh:
        devices = claim_devices(self.cluster)
        if 0 < devices.gpus < self.ranks:
            raise Unavailable(
                f"{self.name} cannot run ranks that share a GPU. Use shm, ring or ar."
            )
        if devices.are_isolated:
            raise Unavailable(
                "Slurm hides each rank's GPU from the others on its node, as under "
                "--gpus-per-task, and NCCL cannot connect them. Ask for --gpus-per-node instead, "
                "or pass srun --gpu-bind=none or --gres-flags=allow-task-sharing."
            )
        return rank_mesh(self.cluster)

    @property
    def platform(self) -> str:
        return self._platform

    def trace(self, function: Callable[..., Any], *args: Any, donate: bool = False) -> Program:
        links = []

        def with_link(*blocks: Any) -> Any:
            kind = _CpuLink if self.platform == "cpu" else _MeshLink
            links.append(kind(self.ranks, lax.axis_index(AXIS), self.wire_bits))
            return _add_rank_axis(function(links[0], *_drop_rank_axis(blocks)))

        overlaps = self.platform != "cpu" and self.ranks > 1
        mesh, spec = self._sharding.mesh, self._sharding.spec
        mapped = jax.shard_map(
            overlapped(with_link) if overlaps else with_link,
            mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False,
        )  # fmt: skip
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
                (self.ranks, *own.shape), self._sharding, [jax.device_put(own[None], device)]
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
            return float(np.bitwise_count(np.arange(1, self.ranks)).mean() * payload)
        return super().bytes_sent(operation, payload)

    def _placed_shape(self, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (self.ranks, *leaf.shape)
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
        return list(sum_over_mesh(*leaves))

    def _reduce_scatter(self, leaves: Leaves) -> Leaves:
        def scattered(rows: jax.Array) -> Any:
            if rows.dtype == sum_type(rows.dtype):
                return lax.psum_scatter(rows, AXIS)
            shares = self._moved(lambda bits: lax.all_to_all(bits, AXIS, 0, 0), rows)
            return shares.astype(sum_type(rows.dtype)).sum(0)

        return list(map(scattered, leaves))

    def _all_gather(self, leaves: Leaves) -> Leaves:
        return [self._moved(lambda bits: lax.all_gather(bits, AXIS), leaf) for leaf in leaves]

    def _permute(self, leaves: Leaves, offset: jax.Array) -> Leaves:
        # A compiled permutation is fixed, so a traced offset is made of its powers of two.
        for bit in range((self.size - 1).bit_length()):
            pairs = [(rank, (rank + (1 << bit)) % self.size) for rank in range(self.size)]
            hop = partial(self._moved, partial(lax.ppermute, axis_name=AXIS, perm=pairs))
            leaves = lax.cond((offset >> bit) & 1, partial(jax.tree.map, hop), list, leaves)
        return leaves

    def _moved(self, collective: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
        return collective(leaf)


class _CpuLink(_MeshLink):
    """XLA's CPU back end widens short floats, unless they are passed off as integers."""

    def _sum(self, leaves: Leaves) -> Leaves:
        return packed(leaves, self._sum_flat)

    def _sum_flat(self, flat: jax.Array) -> Any:
        if flat.dtype != jnp.bfloat16 or not flat.size:
            return lax.psum(flat, AXIS)
        (share,) = self._reduce_scatter([as_rows(flat, self.size)])
        (total,) = self._all_gather([share.astype(flat.dtype)])
        return from_rows(total, flat.shape)

    def _moved(self, collective: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
        if not (jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype.itemsize < 4 and leaf.size):
            return collective(leaf)
        return collective(leaf.view(f"u{leaf.dtype.itemsize}")).view(leaf.dtype)


def _own_blocks(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def _add_rank_axis(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree)


def _drop_rank_axis(tree: Any) -> Any:
    return jax.tree.map(lambda block: lax.squeeze(block, (0,)), tree)


class Nccl(Xla):
    """`nccl`: the `xla` transport with a GPU a rank, where XLA's collectives are NCCL's."""

    def _mesh(self) -> jax.sharding.Mesh:
        if (gpus := claim_devices(self.cluster).gpus) < self.ranks:
            raise Unavailable(
                f"nccl needs a GPU for each rank, and found "
                f"{counted(gpus, 'GPU') if gpus else 'no GPU'} for {counted(self.ranks, 'rank')}. "
                "Use --exchange auto, shm, ring or ar, or xla for the same compiled path on CPUs."
            )
        return super()._mesh()


class AbsentNccl(Xla):
    """`nccl` on GPUs that are not there. One process compiles its programs, and none can run."""

    def __init__(self, cluster: Cluster, wire_bits: int, allocation: Allocation) -> None:
        self.allocation = allocation
        super().__init__(cluster, "nccl", wire_bits)

    def _mesh(self) -> jax.sharding.Mesh:
        return mesh_of(self.allocation.devices())
