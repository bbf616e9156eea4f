"""`bspmpi.Exchanger`: the transports, for people who keep their own training loop."""

import functools
import zlib
from typing import Any, cast

import jax
import numpy as np

from bspmpi.cluster import join
from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Tree
from bspmpi.exchanger.rules import mean_at_wire_width
from bspmpi.trees import bits_as_keys, keys_as_bits

_PROGRAMS_KEPT = 64


class Exchanger:
    """Make it before any JAX array: it gives this rank its device and its share of the cores.

    All ranks must make the same calls, in the same order, outside `jax.jit`.
    """

    def __init__(self, spec: str = "auto", *, stall_timeout: float | None = None) -> None:
        self._cluster = join(stall_timeout)
        # These load MPI, which `join` has just checked for.
        from bspmpi.cluster.devices import claim_devices
        from bspmpi.exchanger.strategy import parse_exchange

        self.rank, self.size = self._cluster.rank, self._cluster.size
        if not self._cluster.all_agree(zlib.crc32(b"Exchanger")):
            raise UsageError("the ranks disagree: all must make an Exchanger at the same point.")
        claim_devices(self._cluster)
        wanted = parse_exchange(spec)
        if wanted.rule_text != "cdd":
            raise UsageError(
                f"{wanted.rule_text} is a rule, which needs the trainer. Give Exchanger a "
                "transport, such as auto or ring16."
            )
        self._strategy = wanted.open(self._cluster)
        self._program = functools.lru_cache(_PROGRAMS_KEPT)(self._trace_mean)

    def __repr__(self) -> str:
        return f"Exchanger({str(self._strategy)!r}, rank {self.rank} of {self.size})"

    def mean(self, tree: Tree) -> Tree:
        """Each leaf's mean over the ranks, as JAX arrays with the same bits on all of them."""
        leaves, structure, kinds = self._agreed(tree, "mean")
        transport = self._strategy.transport
        program = self._program(kinds, self._cluster.channel)
        means = transport.local(program(transport.place(leaves)))
        return cast(Tree, jax.tree.unflatten(structure, means))

    def broadcast(self, tree: Tree, root: int = 0) -> Tree:
        """The root's leaves, as JAX arrays, whatever the wire format."""
        leaves, structure, _ = self._agreed(keys_as_bits(tree), "broadcast", root)
        # Copies: JAX would alias the root's NumPy arrays, which their owner may change.
        own = [np.array(leaf) for leaf in leaves] if self.rank == root else None
        received = jax.device_put(self._cluster.broadcast(own, root=root))
        return cast(Tree, bits_as_keys(jax.tree.unflatten(structure, received)))

    def _trace_mean(self, kinds: tuple[Any, ...], _channel: object) -> Any:
        """A program holds its channel's buffers, and a callback of `fit` has another channel."""
        from bspmpi.cluster.devices import check_device

        check_device(self._cluster)
        shapes = [jax.ShapeDtypeStruct(*kind) for kind in kinds]
        return self._strategy.transport.trace(mean_at_wire_width, shapes)

    def _agreed(self, tree: Any, method: str, root: int = 0) -> tuple[list[Any], Any, Any]:
        leaves, structure = jax.tree.flatten(tree)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise UsageError(
                f"Exchanger.{method} was called inside jax.jit. Call it between steps."
            )
        leaves = [leaf if isinstance(leaf, jax.Array) else _on_device(leaf) for leaf in leaves]
        kinds = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        if not self._cluster.all_agree(_digest(structure, kinds, method, root)):
            raise UsageError(
                f"the ranks disagree at a call of Exchanger.{method}. All must make the same "
                "calls, on trees with the same keys, shapes and types."
            )
        return leaves, structure, kinds


@functools.lru_cache(_PROGRAMS_KEPT)
def _digest(structure: Any, *facts: Any) -> int:
    # The leaves' paths, since a structure's own text may hold addresses.
    paths = jax.tree.leaves_with_path(jax.tree.unflatten(structure, range(structure.num_leaves)))
    return zlib.crc32(repr(([jax.tree_util.keystr(path) for path, _ in paths], facts)).encode())


def _on_device(leaf: Any) -> jax.Array:
    values = np.asarray(leaf)
    placed: jax.Array = jax.device_put(values)
    if (
        values.dtype.kind in "iu"
        and placed.dtype != values.dtype
        and (np.asarray(placed) != values).any()
    ):
        raise UsageError("JAX would wrap integers beyond 32 bits round. Set JAX_ENABLE_X64=1.")
    return placed
