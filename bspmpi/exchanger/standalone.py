"""`bspmpi.Exchanger`: the transports, for people who keep their own training loop."""

import functools
from typing import Any, cast

import jax
import numpy as np

from bspmpi.cluster import join
from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Tree

_PROGRAMS_KEPT = 64


class Exchanger:
    """Make it before any JAX array: it gives this rank its device and its share of the cores.

    All ranks must make the same calls, in the same order, outside `jax.jit`.
    """

    def __init__(self, spec: str = "auto", *, stall_timeout: float | None = None) -> None:
        self._cluster = join()
        # These load MPI, which `join` has just checked for.
        from bspmpi.cluster.devices import claim_devices
        from bspmpi.exchanger.spec import parse

        self.rank, self.size = self._cluster.rank, self._cluster.size
        if stall_timeout:
            self._cluster.watchdog.stall_timeout = stall_timeout
        claim_devices(self._cluster)
        wanted = parse(spec)
        if wanted.rule_name != "cdd":
            raise UsageError(
                f"{wanted.rule_name} is a rule, which needs the trainer. Give Exchanger a "
                "transport, such as auto or ring16."
            )
        self._strategy = wanted.open(self._cluster)
        self._program = functools.lru_cache(_PROGRAMS_KEPT)(self._trace_mean)

    def __repr__(self) -> str:
        return f"Exchanger({str(self._strategy)!r}, rank {self.rank} of {self.size})"

    def mean(self, tree: Tree) -> Tree:
        """Each leaf's mean over the ranks, as JAX arrays with the same bits on all of them."""
        leaves, structure = _flatten(tree, "mean")
        kinds = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        transport = self._strategy.transport
        means = transport.local(self._program(kinds)(transport.place(leaves)))
        return cast(Tree, jax.tree.unflatten(structure, means))

    def broadcast(self, tree: Tree, root: int = 0) -> Tree:
        """The root's leaves, as JAX arrays, exact whatever the wire type."""
        leaves, structure = _flatten(tree, "broadcast")
        self._agree([(leaf.shape, leaf.dtype) for leaf in leaves], "broadcast")
        # Copies: JAX would alias the root's NumPy arrays, which their owner may change.
        own = [np.array(leaf) for leaf in leaves] if self.rank == root else None
        received = self._cluster.broadcast(own, root=root)
        return cast(Tree, jax.tree.unflatten(structure, jax.device_put(received)))

    def _trace_mean(self, kinds: tuple[Any, ...]) -> Any:
        shapes = [jax.ShapeDtypeStruct(*kind) for kind in kinds]
        self._agree(kinds, "mean")
        return self._strategy.transport.trace(lambda link, leaves: link.mean(leaves), shapes)

    def _agree(self, kinds: Any, method: str) -> None:
        if (rank := self._cluster.first_to_differ(kinds)) is not None:
            raise UsageError(
                f"ranks 0 and {rank} gave Exchanger.{method} trees of different shapes or types."
            )


def _flatten(tree: Any, method: str) -> tuple[list[Any], Any]:
    leaves, structure = jax.tree.flatten(tree)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise UsageError(f"Exchanger.{method} was called inside jax.jit. Call it between steps.")
    return [x if isinstance(x, jax.Array) else jax.device_put(x) for x in leaves], structure
