"""What the trace of a model's loss shows, whichever library the model is written in."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from bspmpi.compiler.jaxprs import CALLS, callee

_RANKS_OWN = 1  # The bit for all that is not model state: the batch, the key, the parameters.
_SAME_VALUES = (
    "broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze", "stop_gradient",
)  # fmt: skip
_CALLS = (*CALLS, "checkpoint", "remat2", "scan")

Facts = list[Any]


def same_on_all_ranks(trace: core.ClosedJaxpr, count: int) -> list[bool]:
    """For each leaf of the state, whether its new value depends on nothing but its old one.

    The state's `count` leaves come first, among the trace's arguments and among its results.
    """

    def depends_on(equation: core.JaxprEqn, given: Facts) -> int:
        name = equation.primitive.name
        looks_outside = equation.effects or "callback" in name or name == "axis_index"
        sources = functools.reduce(operator.or_, filter(None, given), 0)
        has_hidden_parts = any(core.jaxprs_in_params(equation.params))
        return sources | _RANKS_OWN if looks_outside or has_hidden_parts else sources

    own = [2 << index for index in range(count)]
    given = own + [_RANKS_OWN] * (len(trace.in_avals) - count)
    found = _follow(trace, given, depends_on)[:count]
    return [not sources or sources == bit for sources, bit in zip(found, own, strict=True)]


class _Role(NamedTuple):
    kind: str  # "plain", "mean" (of one value), "centred" (on such a mean) or "deviation"
    source: object = None  # for the first two, the array whose values these are


def normalises_one_value(trace: core.ClosedJaxpr) -> bool:
    """Whether it computes (x - mean) / deviation, with a mean over a batch of one value."""
    found = []

    def role_of(equation: core.JaxprEqn, given: Facts) -> _Role:
        name, roles = equation.primitive.name, [role or _Role("plain", object()) for role in given]
        kinds = [role.kind for role in roles]
        if name in _SAME_VALUES or name == "select_n":  # A mask selects the values, or zeros.
            return roles[-1] if name == "select_n" else roles[0]
        if name in ("sqrt", "rsqrt", "pow"):
            return _Role("deviation")
        if name in ("reduce_sum", "psum") and kinds == ["plain"] and _keeps_size(equation):
            return _Role("mean", roles[0].source) if 0 in equation.params["axes"] else roles[0]
        if name == "div" and np.array_equal(getattr(equation.invars[1], "val", 0), 1):
            return roles[0]
        if name == "sub" and kinds == ["plain", "mean"] and roles[0].source is roles[1].source:
            return _Role("centred")
        if name in ("mul", "div") and sorted(kinds) == ["centred", "deviation"]:
            found.append(equation)
        if (name, *kinds[:1]) in (("div", "mean"), ("add", "deviation")):
            return roles[0]
        if name == "mul" and "deviation" in kinds:
            return _Role("deviation")
        is_weighted = name == "mul" and all(given) and sorted(kinds) == ["centred", "plain"]
        return _Role("centred") if is_weighted else _Role("plain", object())

    _follow(trace, [_Role("plain", object()) for _ in trace.in_avals], role_of, feed_back=False)
    return bool(found)


def _keeps_size(equation: core.JaxprEqn) -> bool:
    kinds: list[Any] = [equation.invars[0].aval, equation.outvars[0].aval]
    return bool(kinds[0].size == kinds[1].size)


def _follow(
    program: Any,
    given: Sequence[Any],
    fact_of: Callable[[core.JaxprEqn, Facts], Any],
    feed_back: bool = True,
) -> Facts:
    """Carries a fact about each argument through to the results. A constant's fact is None.

    With `feed_back`, facts are sets of bits, and a scan is followed until they stop growing.
    """
    body = getattr(program, "jaxpr", program)
    facts = dict(zip(body.invars, given, strict=True))

    def read(atoms: Sequence[Any]) -> Facts:
        return [facts.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]

    for equation in body.eqns:
        name, operands = equation.primitive.name, read(equation.invars)
        if name == "optimization_barrier":
            results = operands
        elif name == "scan" and feed_back:
            results = _follow_scan(equation, operands, fact_of)
        elif name in _CALLS:
            results = _follow(callee(equation), operands, fact_of, feed_back)
        else:
            results = [fact_of(equation, operands)] * len(equation.outvars)
        facts.update(zip(equation.outvars, results, strict=True))
    return read(body.outvars)


def _follow_scan(
    scan: core.JaxprEqn, given: Facts, fact_of: Callable[[core.JaxprEqn, Facts], Any]
) -> Facts:
    body = scan.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == kind.ndim for x, kind in zip(outer, inner, strict=True))

    # The operands are constants, the carry and then stacked arrays; the results, the last two.
    carried = unstacked(scan.outvars, body.out_avals)
    first = unstacked(scan.invars, body.in_avals) - carried
    given = [fact or 0 for fact in given]
    while True:
        results, grown = _follow(body, given, fact_of), list(given)
        for index, fact in enumerate(results[:carried]):
            grown[first + index] |= fact or 0
        if grown == given:
            return results
        given = grown
