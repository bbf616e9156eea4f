"""`--shard-optimizer`: each rank keeps a share of each large array, and updates only that.

An update is traced on whole arrays, so that masks see the real shapes, and then run on shares.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jax.extend import core

from bspmpi.compiler.jaxprs import ELEMENTWISE, Equation, ancestors, inlined, shape_of, variables
from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Link, as_rows, from_rows

_LEAST_SIZE = 1024  # Smaller arrays stay whole on every rank.
_ELEMENTWISE = (
    *ELEMENTWISE, "atan", "atan2", "cbrt", "ceil", "complex", "conj", "cos", "exp2", "floor",
    "imag", "is_finite", "nextafter", "real", "rem", "round", "sin", "tan", "xor",
)  # fmt: skip
_RESHAPES = ("broadcast_in_dim", "reshape", "reshard", "squeeze")
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Share:
    """A rank's row of `as_rows(array, ranks)`. The padding at the end may hold anything."""

    values: Any
    shape: tuple[int, ...] = field(metadata={"static": True})  # of the whole array


def is_share(node: Any) -> bool:
    return isinstance(node, Share)


def shares_of(tree: Any, rank: Any, ranks: int) -> Any:
    """With each large array cut down to this rank's share."""

    def share(leaf: Any) -> Any:
        if is_share(leaf) or jnp.size(leaf) < _LEAST_SIZE:
            return leaf
        return Share(as_rows(jnp.asarray(leaf), ranks)[rank], jnp.shape(leaf))

    return jax.tree.map(share, tree, is_leaf=is_share)


def mean_shares(link: Link, tree: Any) -> Any:
    """The mean over the ranks, with only this rank's share of each large array."""

    def mean(leaf: jax.Array) -> Any:
        if leaf.size < _LEAST_SIZE:
            return link.mean(leaf, exact=link.wire_bits == 32)
        return Share(link.scatter_mean(as_rows(leaf, link.size)), leaf.shape)

    return jax.tree.map(mean, tree)


def gathered(link: Link, tree: Any) -> Any:
    return _for_shares(lambda x: from_rows(link.all_gather(x.values, exact=True), x.shape), tree)


def like_whole(tree: Any) -> Any:
    """With zeros that take no memory, in the whole arrays' shapes."""
    return _for_shares(lambda x: np.broadcast_to(np.zeros((), x.values.dtype), x.shape), tree)


def unwrapped(tree: Any) -> Any:
    return _for_shares(lambda share: share.values, tree)


def on_shares(link: Link, function: Callable[..., Any], *args: Any) -> Any:
    """The shares of what `function` gives for the whole arrays."""
    shapes = _for_shares(lambda x: jax.ShapeDtypeStruct(x.shape, x.values.dtype), args)
    trace, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    values = _evaluated(link, trace, jax.tree.leaves(args, is_leaf=is_share))
    return jax.tree.unflatten(jax.tree.structure(results), values)


def _for_shares(function: Callable[[Share], Any], tree: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if is_share(x) else x, tree, is_leaf=is_share)


def _evaluated(link: Link, program: core.ClosedJaxpr, args: Sequence[Any]) -> Any:
    program = inlined(program, lambda _: True)
    body = program.jaxpr
    values = dict(zip((*body.constvars, *body.invars), (*program.consts, *args), strict=True))

    def read(atom: Any) -> Any:
        return (
            values[atom] if isinstance(atom, core.Var) else jnp.asarray(atom.val, atom.aval.dtype)
        )

    for equation in ancestors(body.eqns, body.outvars, effects=True):
        given = [read(atom) for atom in equation.invars]
        if any(map(is_share, given)) or _fills_large_array(equation):
            results = _applied(link, equation, given)
        else:
            inputs = variables(equation.invars)
            alone = body.replace(
                constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation]
            )
            results = core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*map(read, inputs))
        values.update(zip(equation.outvars, results, strict=True))
    return shares_of([read(atom) for atom in body.outvars], link.rank, link.size)


def _fills_large_array(equation: Equation) -> bool:
    if equation.primitive.name != "broadcast_in_dim":
        return False
    before, after = (math.prod(shape_of(x[0])) for x in (equation.invars, equation.outvars))
    return before == 1 and after >= _LEAST_SIZE


def _applied(link: Link, equation: Equation, given: list[Any]) -> list[Any]:
    """An operation with a share among its operands or as its result."""
    name, first = equation.primitive.name, given[0]
    if name == "cond":  # A link cannot be used inside one, so all its branches are computed.
        branches = [_evaluated(link, x, given[1:]) for x in equation.params["branches"]]
        return list(jax.tree.map(lambda *cases: lax.select_n(first, *cases), *branches))

    shape = shape_of(equation.outvars[0]) if equation.outvars else ()
    size, length = math.prod(shape), -(-math.prod(shape) // link.size)
    keeps_size = all(math.prod(x.shape) == size for x in given if is_share(x))

    def row(operand: Any) -> Any:
        if is_share(operand):
            return operand.values
        if jnp.size(operand) == 1:
            return jnp.broadcast_to(jnp.reshape(operand, ()), (length,))
        return as_rows(jnp.broadcast_to(operand, shape), link.size)[link.rank]

    transposes = name == "reshape" and equation.params["dimensions"]
    if keeps_size and name in _RESHAPES and not transposes:
        return [Share(row(first), shape)]
    if keeps_size and name in _ELEMENTWISE:
        return [Share(equation.primitive.bind(*map(row, given), **equation.params), shape)]
    if name in _REDUCTIONS and size == 1:
        return [_reduced(link, _REDUCTIONS[name], first).reshape(shape)]
    raise UsageError(
        "--shard-optimizer cannot split the model's optimizer, which combines a weight's values "
        f"in more than sums over all of them (here by {name}), as Adafactor and Muon do. Leave the "
        "option out, or use an optimizer such as sgd, adamw or lars."
    )


def _reduced(link: Link, reduce: Callable[..., Any], share: Share) -> Any:
    values, size = share.values, math.prod(share.shape)
    if size % link.size:
        is_real = link.rank * len(values) + jnp.arange(len(values)) < size
        values = jnp.where(is_real, values, _neutral(reduce, values.dtype))
    return reduce(link.all_gather(reduce(values), exact=True))


def _neutral(reduce: Callable[..., Any], dtype: Any) -> jax.Array:
    if reduce not in (jnp.max, jnp.min):
        return jnp.asarray(reduce is jnp.all, dtype)
    limits: Any = (ml_dtypes.finfo if jnp.issubdtype(dtype, jnp.floating) else np.iinfo)(dtype)
    return jnp.asarray(limits.min if reduce is jnp.max else limits.max, dtype)
