"""What traced code uses to reach the other ranks."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.errors import UsageError

Tree = TypeVar("Tree")
Operation = Literal["sum", "reduce_scatter", "all_gather", "permute"]
Leaves = list[jax.Array]

_MOST_BYTES_IN_16_BITS = 128  # how many 8-bit integers can be added with no overflow


class Link(ABC):
    """Every rank must make the same calls, outside `lax.cond` and loops.

    With a `16` transport, wider floats cross as bfloat16 unless `exact` is set.
    """

    step: jax.Array
    """The number of the step that the exchange belongs to, from 1."""
    key: jax.Array
    """New for each exchange, and the same on all ranks."""
    params: Any
    """This rank's weights, or None under a delay of gradients."""

    def __init__(self, size: int, rank: jax.Array, wire_bits: int) -> None:
        self.size = size
        self.rank = rank
        self.wire_bits = wire_bits
        self.pools_statistics = False  # whether a layer has asked for it
        self.traffic: list[tuple[Operation, int]] = []  # each call's payload, in bytes
        self.logged: dict[str, list[jax.Array]] = {}

    def begin(self, step: jax.Array, key: jax.Array, params: Any) -> None:
        self.step, self.key, self.params = step, key, params

    def log(self, name: str, value: Any) -> None:
        """Training lines get `exchange/name`: the value's mean over the ranks and exchanges."""
        if jnp.ndim(value):
            raise UsageError(f"the rule logs {name} with shape {jnp.shape(value)}. Log one number.")
        self.logged.setdefault(f"exchange/{name}", []).append(jnp.asarray(value, jnp.float32))

    def mean(self, tree: Tree, *, exact: bool = False) -> Tree:
        """Each leaf's mean over the ranks. Integers give floats, as in NumPy.

        Leaves of 8 or 16 bits cross at that size unless `exact` is set.
        """
        leaves, structure = jax.tree.flatten(tree)
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        if self.size == 1:
            return cast(Tree, jax.tree.unflatten(structure, map(_inexact, leaves)))
        is_short = [x.dtype.itemsize < 4 and not (exact or self._narrows(x)) for x in leaves]
        others = [x for x, short in zip(leaves, is_short, strict=True) if not short]
        means = iter(self._averaged("sum", self._sum, others, exact))
        pairs = zip(leaves, is_short, strict=True)
        leaves = [self._mean_of_short(leaf) if short else next(means) for leaf, short in pairs]
        return cast(Tree, jax.tree.unflatten(structure, leaves))

    def scatter_mean(self, tree: Tree, *, exact: bool = False) -> Tree:
        """Of leaves with a row for each rank, the mean over the ranks of this rank's row."""
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        if self.size == 1:
            means = [_inexact(leaf)[0] for leaf in leaves]
        else:
            means = self._averaged("reduce_scatter", self._reduce_scatter, leaves, exact)
        return cast(Tree, jax.tree.unflatten(structure, means))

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
            if not self._narrows(leaf):
                return leaf
            return jax.lax.reduce_precision(leaf, exponent_bits=8, mantissa_bits=7)

        return cast(Tree, jax.tree.map(rounded, tree))

    @abstractmethod
    def _sum(self, leaves: Leaves) -> Leaves: ...

    @abstractmethod
    def _reduce_scatter(self, leaves: Leaves) -> Leaves:
        """The sums are of `sum_type`."""

    @abstractmethod
    def _all_gather(self, leaves: Leaves) -> Leaves: ...

    @abstractmethod
    def _permute(self, leaves: Leaves, offset: jax.Array) -> Leaves: ...

    def _narrows(self, leaf: jax.Array, exact: bool = False) -> bool:
        can_narrow = leaf.dtype in (jnp.float64, jnp.float32, jnp.bfloat16)
        return self.wire_bits == 16 and self.size > 1 and can_narrow and not exact

    def _summable(self, leaf: jax.Array, exact: bool) -> jax.Array:
        if jnp.iscomplexobj(leaf):
            leaf = jnp.stack([leaf.real, leaf.imag], axis=-1)
        return leaf.astype(jnp.bfloat16 if self._narrows(leaf, exact) else sum_type(leaf.dtype))

    def _averaged(
        self, operation: Operation, add: Callable[[Leaves], Leaves], leaves: Leaves, exact: bool
    ) -> Leaves:
        def sent(leaf: jax.Array) -> jax.Array:
            stays = operation == "reduce_scatter" and leaf.dtype.itemsize < 4 and not exact
            return leaf if stays else self._summable(_inexact(leaf), exact)

        totals = self._counted(operation, add, list(map(sent, leaves)))
        # Only sums cross. Dividing here costs nothing: XLA fuses it with what comes next.
        return [_divided(x, self.size, _inexact(y)) for x, y in zip(totals, leaves, strict=True)]

    def _mean_of_short(self, leaf: jax.Array) -> jax.Array:
        """No partial sum crosses, so nothing overflows, and the mean is rounded only once."""
        like = _inexact(leaf)
        if self.size == 2:
            both = self.all_gather(leaf, exact=True).astype(sum_type(leaf.dtype))
            return _divided(both[0] + both[1], 2, like)
        (total,) = self._counted("reduce_scatter", self._reduce_scatter, [as_rows(leaf, self.size)])
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            means = self.all_gather(_divided(total, self.size, like), exact=True)
            return cast(jax.Array, from_rows(means, leaf.shape))
        if leaf.dtype.itemsize == 1 and self.size <= _MOST_BYTES_IN_16_BITS:
            total = total.astype(jnp.int16)
        return _divided(from_rows(self.all_gather(total), leaf.shape), self.size, like)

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


def sum_type(dtype: Any) -> Any:
    """What values are added up in. Only 32 bits or more are safe from overflow."""
    if dtype.itemsize >= 4:
        return dtype
    return jnp.dtype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def as_rows(leaf: Any, count: int) -> Any:
    """Its values in so many rows, with zeros at the end."""
    padding = -leaf.size % count
    pad = np.pad if isinstance(leaf, np.ndarray) else jnp.pad
    flat = pad(leaf.ravel(), (0, padding)) if padding else leaf.ravel()
    return flat.reshape(count, flat.size // count)


def from_rows(rows: Any, shape: tuple[int, ...]) -> Any:
    return rows.ravel()[: math.prod(shape)].reshape(shape)


def _inexact(leaf: jax.Array) -> jax.Array:
    return leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf.astype(float)


def _divided(total: jax.Array, count: int, like: jax.Array) -> jax.Array:
    mean = total.astype(like.real.dtype if like.dtype.itemsize >= 4 else jnp.float32) / count
    if jnp.iscomplexobj(like):
        return jax.lax.complex(mean[..., 0], mean[..., 1])
    return mean.astype(like.dtype)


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
