"""Lets gradients leave during the backward pass: which go together, and in what order.

MPI transports cut the step at these buckets. On GPUs they become a chain of compiled all-reduces.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from bspmpi.cluster.mesh import AXIS
from bspmpi.compiler.jaxprs import (
    Atom,
    Equation,
    Equations,
    Writer,
    ancestors,
    callee,
    dtype_of,
    inlined,
    multiplies,
    size_of,
    uses_refs,
    variables,
    without,
)
from bspmpi.compiler.rewriting import replayed
from bspmpi.exchanger.buffers import SMALL_LEAF_BYTES
from bspmpi.exchanger.link import Leaves

_LEAST_EARLY_BYTES = 512 << 10
_USUAL_BUCKETS = 8
_SPREAD = 0.8  # The sums share out this much of the backward pass.


def flattened(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """With each function of several results written out, so that each has its own history."""

    def can_be_split(call: Equation) -> bool:
        keeps_order = any(map(uses_refs, callee(call).eqns))
        return len(call.outvars) > 1 and not (keeps_order or _is_sum(call))

    return inlined(program, can_be_split)


def early_buckets(equations: Equations, leaves: Sequence[Atom]) -> list[list[int]]:
    """Indices of large leaves, in the order of the work behind each: a backward pass's own order.

    Small ones stay packed together to the end, so every value is summed as it is without overlap.
    """
    behind: dict[core.Var, int] = {}  # as a set of equations, a bit for each
    for place, equation in enumerate(equations):
        sets = (behind.get(variable, 0) for variable in variables(equation.invars))
        behind |= dict.fromkeys(equation.outvars, functools.reduce(operator.or_, sets, 1 << place))
    sizes = [size_of(leaf) * dtype_of(leaf).itemsize for leaf in leaves]
    large = [n for n, size in enumerate(sizes) if size >= SMALL_LEAF_BYTES]
    large = [n for n in large if isinstance(leaves[n], core.Var) and leaves[n] in behind]
    large.sort(key=lambda index: behind[leaves[index]].bit_count())

    buckets: list[list[int]] = []
    bucket: list[int] = []
    # The last leaf is left out of the count, since an embedding may outweigh whole layers.
    unsent = total = sum(sizes[index] for index in large[:-1])
    for index in large:
        bucket.append(index)
        size = sum(sizes[member] for member in bucket)
        # Buckets shrink towards the end, since nothing is left to hide the last one.
        if size >= max(min(unsent / 4, total / _USUAL_BUCKETS), _LEAST_EARLY_BYTES):
            buckets.append(bucket)
            bucket, unsent = [], unsent - size
    return buckets


def packed(leaves: Leaves, collective: Callable[[jax.Array], jax.Array]) -> Leaves:
    """Applies the collective once for each type, to those leaves end to end."""
    groups = defaultdict(list)
    for index, leaf in enumerate(leaves):
        groups[leaf.dtype].append(index)
    results = list(leaves)
    for members in groups.values():
        flat = collective(jnp.concatenate([leaves[index].ravel() for index in members]))
        parts = lax.split(flat, [leaves[index].size for index in members])
        for index, part in zip(members, parts, strict=True):
            results[index] = part.reshape(leaves[index].shape)
    return results


@jax.jit  # It is then one equation, which `overlapped` can find.
def sum_over_mesh(*leaves: jax.Array) -> Leaves:
    return packed(list(leaves), lambda flat: lax.psum(flat, AXIS))


def _is_sum(equation: Equation) -> bool:
    return bool(equation.params.get("name") == "sum_over_mesh")


def overlapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with each large `sum_over_mesh` made bucket by bucket."""

    def in_buckets(*args: Any) -> Any:
        trace, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        trace, writer = flattened(trace), _Interleaver()
        for equation in trace.eqns:
            if _is_sum(equation) and (buckets := early_buckets(writer.pending, equation.invars)):
                writer.add_in_buckets(equation, buckets)
            else:
                writer.pending.append(equation)
        whole = trace.jaxpr.replace(eqns=writer.equations + writer.pending)
        return replayed(core.ClosedJaxpr(whole, trace.consts), args, shapes)

    return in_buckets


class _Interleaver(Writer):
    """Left alone, XLA merges the all-reduces, or runs them one after another at the very end.

    So a barrier joins each bucket to the sum before it, and to a product on the backward pass's
    main path. That sum must then end, and this one can start, where that product starts.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pending: Equations = []

    def add_in_buckets(self, call: Equation, buckets: list[list[int]]) -> None:
        leaves = call.invars
        self._write_up_to([leaves[index] for index in buckets[0]])
        behind_last = ancestors(self.pending, [leaves[buckets[-1][-1]]])
        path = [equation.outvars[0] for equation in behind_last if multiplies(equation)]
        rest = sorted(set(range(len(leaves))).difference(*buckets))

        totals: dict[int, core.Var] = {}
        previous: list[int] = []
        for bucket in filter(None, [*buckets, rest]):
            own = [leaves[index] for index in bucket]
            self._write_up_to(own)
            # A ResNet makes most of its gradients first, so each sum gets time by its size.
            share = sum(map(size_of, totals.values())) / sum(map(size_of, leaves))
            later = set(path[int(_SPREAD * share * len(path)) :])
            product = next((x for x in self.pending if not later.isdisjoint(x.outvars)), None)
            tied = list(filter(_is_float, variables(product.invars))) if product else []
            self._write_up_to(tied)

            # XLA drops what nothing reads from a barrier, so each result replaces its operand.
            joined = iter(self.apply(_barrier, [*own, *tied, *(totals[n] for n in previous)]))
            own, names = [next(joined) for _ in own], {x: next(joined) for x in tied}
            totals |= zip(previous, joined, strict=True)
            self.pending = [_reading(x, names) if x is product else x for x in self.pending]
            totals |= zip(bucket, self.apply(sum_over_mesh, own), strict=True)
            previous = [min(bucket, key=lambda index: size_of(leaves[index]))]
        self.apply(_unchanged, [totals[n] for n in range(len(leaves))], into=call.outvars)

    def _write_up_to(self, targets: Sequence[Atom]) -> None:
        needed = ancestors(self.pending, targets)
        self.equations += needed
        self.pending = without(self.pending, needed)


def _barrier(*arrays: jax.Array) -> Any:
    return lax.optimization_barrier(arrays)


def _unchanged(*arrays: jax.Array) -> Any:
    return arrays


def _is_float(variable: core.Var) -> bool:
    return bool(jnp.issubdtype(dtype_of(variable), jnp.inexact))


def _reading(equation: Equation, names: dict[core.Var, core.Var]) -> Any:
    invars = [names.get(x, x) if isinstance(x, core.Var) else x for x in equation.invars]
    return equation.replace(invars=invars)
