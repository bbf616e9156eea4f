"""What traced code uses to reach the other ranks."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp

from bspmpi.errors import UsageError

Tree = TypeVar("Tree")
Operation = Literal["sum", "all_gather", "permute"]
Leaves = list[jax.Array]


class Link(ABC):
    """Every rank must make the same calls, outside `lax.cond` and loops.

    With a `16` transport, floats cross as bfloat16 unless `exact` is set.
    """

    def __init__(self, size: int, rank: jax.Array, wire_bits: int) -> None:
        self.size = size
        self.rank = rank
        self._narrow = wire_bits == 16 and size > 1
        self.pools_statistics = False  # whether a layer has asked for it
        self.traffic: list[tuple[Operation, int]] = []  # each call's payload, in bytes

    def mean(self, tree: Tree, *, exact: bool = False) -> Tree:
        """Each leaf's mean over the ranks. Integers give floats, as in NumPy."""
        leaves, structure = jax.tree.flatten(tree)
        leaves = [_inexact(jnp.asarray(leaf)) for leaf in leaves]
        if self.size > 1:
            sent = [self._summable(leaf, exact) for leaf in leaves]
            # Only sums cross. Dividing here costs nothing: XLA fuses it with what comes next.
            totals = zip(self._counted("sum", self._sum, sent), leaves, strict=True)
            leaves = [_divided(total, self.size, like) for total, like in totals]
        return cast(Tree, jax.tree.unflatten(structure, leaves))

    def all_gather(self, tree: Tree, *, exact: bool = False) -> Tree:
        """Each leaf with a new first axis, along which the ranks' values lie in order."""
        if self.size == 1:
            return cast(Tree, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], tree))
        return self._move("all_gather", self._all_gather, tree, exact)

    def permute(self, tree: Tree, offset: jax.Array | int, *, exact: bool = False) -> Tree:
        """Sends the tree `offset` ranks up, round the ring, and returns the one that arrives.

        The offset may be traced, and must be the same on all ranks.
        """
        if self.size == 1:
            return tree
        steps = jnp.asarray(offset, jnp.int32) % self.size
        return self._move("permute", lambda leaves: self._permute(leaves, steps), tree, exact)

    def as_sent(self, tree: Tree) -> Tree:
        """The tree as another rank would receive it, rounded to the wire's type."""

        def rounded(leaf: jax.Array) -> jax.Array:
            if not self._narrows(leaf, exact=False):
                return leaf
            return jax.lax.reduce_precision(leaf, exponent_bits=8, mantissa_bits=7)

        return cast(Tree, jax.tree.map(rounded, tree))

    @abstractmethod
    def _sum(self, leaves: Leaves) -> Leaves: ...

    @abstractmethod
    def _all_gather(self, leaves: Leaves) -> Leaves: ...

    @abstractmethod
    def _permute(self, leaves: Leaves, offset: jax.Array) -> Leaves: ...

    def _narrows(self, leaf: jax.Array, exact: bool) -> bool:
        return self._narrow and not exact and jnp.issubdtype(leaf.dtype, jnp.floating)

    def _summable(self, leaf: jax.Array, exact: bool) -> jax.Array:
        if jnp.iscomplexobj(leaf):
            leaf = jnp.stack([leaf.real, leaf.imag])
        if self._narrows(leaf, exact):
            return leaf.astype(jnp.bfloat16)
        return leaf.astype(jnp.float32) if leaf.dtype.itemsize < 4 else leaf

    def _move(
        self, operation: Operation, move: Callable[[Leaves], Leaves], tree: Tree, exact: bool
    ) -> Tree:
        leaves, structure = jax.tree.flatten(tree)
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        sent = [x.astype(jnp.bfloat16) if self._narrows(x, exact) else x for x in leaves]
        arrived = self._counted(operation, move, sent)
        restored = [new.astype(old.dtype) for new, old in zip(arrived, leaves, strict=True)]
        return cast(Tree, jax.tree.unflatten(structure, restored))

    def _counted(self, operation: Operation, run: Callable[[Leaves], Leaves], sent: Leaves) -> Any:
        if not sent:
            return []
        self.traffic.append((operation, sum(leaf.size * leaf.dtype.itemsize for leaf in sent)))
        return run(sent)


def _inexact(leaf: jax.Array) -> jax.Array:
    return leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf.astype(float)


def _divided(total: jax.Array, count: int, like: jax.Array) -> jax.Array:
    mean = total.astype(jnp.promote_types(like.real.dtype, jnp.float32)) / count
    return jax.lax.complex(*mean) if jnp.iscomplexobj(like) else mean.astype(like.dtype)


_link: ContextVar[Link | None] = ContextVar("link", default=None)


@contextmanager
def sharing_statistics(link: Link) -> Iterator[None]:
    token = _link.set(link)
    try:
        # A trace can be cut only at its top level, so inner functions and scans are spelt out.
        with jax.disable_jit(), _refusing_flaxs_own():
            yield
    finally:
        _link.reset(token)


def _refusing_flaxs_own() -> AbstractContextManager[Any]:
    if not (linen := sys.modules.get("flax.linen")):
        return nullcontext()

    def checked(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, linen.BatchNorm):
            raise UsageError(
                "--sync-bn cannot reach flax.linen.BatchNorm. Use bspmpi.models.layers.BatchNorm "
                "in its place, or leave the option out."
            )
        return method(*args, **kwargs)

    return linen.intercept_methods(checked)  # type: ignore[no-any-return]


def statistics_link() -> Link | None:
    """The link over which to pool batch statistics, or None to keep them to this rank."""
    if link := _link.get():
        link.pools_statistics = True
    return link
