"""Which large arrays a CPU program stores, and which of its sums share a pass over memory.

Left alone, XLA stores each summand whole before its library adds it up, and computes a residual
network's running sum again from the first block wherever it is read.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from bspmpi.compiler.jaxprs import (
    CHEAP,
    ELEMENTWISE,
    Atom,
    Equation,
    Equations,
    Graph,
    Writer,
    dtype_of,
    shape_of,
    size_of,
    uses_refs,
    variables,
)
from bspmpi.compiler.precision import is_operand

Tree = TypeVar("Tree")

LARGE = 1 << 14
# Roughly the instructions that each operation adds to a fused loop.
_DEAR, _LOAD = 30, 3
_INSTRUCTIONS = dict.fromkeys(ELEMENTWISE, _DEAR) | dict.fromkeys(CHEAP, 1)
_INSTRUCTIONS |= dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose"), 0)
_INSTRUCTIONS |= {"convert_element_type": 2, "div": 1, "pad": 8, "reduce_precision": 6, "slice": 2}
# LLVM vectorises a short reduction only if it unrolls it, which it does up to about this size.
_MOST_UNROLLED = 260
_MOST_ROWS, _LEAST_ROWS = 16, 4


def apart(tree: Tree) -> Tree:
    """The same arrays, which XLA then stores, and does not fuse with what reads them."""
    return cast(Tree, lax.optimization_barrier(tree))


def partial_sums(terms: Sequence[jax.Array], axes: tuple[int, ...], size: int) -> list[jax.Array]:
    """The sums of terms of one shape, which together take `size` instructions to compute.

    A reduction of several operands over a short axis becomes one vectorised loop, together with
    whatever makes them. What is then left to add up is small.
    """
    shape, first = terms[0].shape, axes[0]
    run = next(n for n in range(len(axes), 0, -1) if axes[n - 1] == first + n - 1)
    length = math.prod(shape[first : first + run])
    most = min(_MOST_ROWS, _MOST_UNROLLED // (size + len(terms)))
    rows = next((n for n in range(most, _LEAST_ROWS - 1, -1) if length % n == 0), None)
    if not rows:
        return [term.sum(axes) for term in terms]
    split = [x.reshape(*shape[:first], rows, -1, *shape[first + run :]) for x in terms]
    split *= 2 if len(terms) == 1 else 1  # The library would take a lone one.
    zeros = [np.zeros((), terms[0].dtype)] * len(split)
    parts = apart(lax.reduce(split, zeros, lambda a, b: list(map(lax.add, a, b)), [first]))
    rest = (first, *(axis - run + 1 for axis in axes[run:]))
    return [part.sum(rest) for part in parts[: len(terms)]]


def with_one_copy_of_residuals(graph: Graph, narrow: bool) -> Equations:
    """Where `relu(x + y)` goes into a product, only that result is kept for the backward pass.

    With `narrow`, it and its gradient are kept in bfloat16, as the product reads them.
    """
    writer = Writer()
    rectified: dict[Atom, core.Var] = {}
    masks: set[core.Var] = set()
    for equation in graph.equations:
        name, inputs, is_kept = equation.primitive.name, equation.invars, False
        has_zero = name in ("gt", "max", "select_n") and graph.is_zero(inputs[1])
        if has_zero and isinstance(inputs[0], core.Var):
            x, (result,) = inputs[0], equation.outvars
            adding = graph.maker(x, "add")
            if name == "max" and adding and is_operand(graph, result):
                if is_kept := all(size_of(term) == size_of(result) for term in adding.invars):
                    rectified[x] = result
            elif name == "gt" and x in rectified:
                equation = equation.replace(invars=[rectified[x], inputs[1]])
                masks.add(result)
            else:
                is_kept = name == "select_n" and x in masks
        if narrow and is_kept and dtype_of(equation.outvars[0]) == jnp.float32:
            made = writer.add(equation.replace(outvars=[core.Var(equation.outvars[0].aval)]))
            made = writer.apply(apart, writer.apply(lax.convert_element_type, made, jnp.bfloat16))
            writer.apply(lax.convert_element_type, made, jnp.float32, into=equation.outvars)
        else:
            writer.add(equation)
    return writer.equations


class _Loop(NamedTuple):
    """What computing a value takes: the stored arrays read, and each operation's instructions."""

    reads: frozenset[core.Var]
    steps: dict[core.Var, int]

    @property
    def size(self) -> int:
        return sum(self.steps.values()) + _LOAD * len(self.reads)


def with_planned_loops(graph: Graph) -> Equations:
    """Equations are sorted by how many stored results they wait for, one after the other.

    Sums at the same depth cannot depend on each other, so those of one shape can be joined.
    """
    loops: dict[core.Var, _Loop] = {}
    depths: dict[core.Var, int] = {}
    levels: dict[int, Writer] = defaultdict(Writer)
    sums: dict[int, dict[Any, Equations]] = defaultdict(lambda: defaultdict(list))
    last_effect = 0

    def loop_of(atoms: Sequence[Atom]) -> _Loop:
        parts = [loops.get(x) or _Loop(frozenset([x]), {}) for x in variables(atoms)]
        steps = {variable: count for part in parts for variable, count in part.steps.items()}
        return _Loop(frozenset().union(*(part.reads for part in parts)), steps)

    for equation in graph.equations:
        instructions = _INSTRUCTIONS.get(equation.primitive.name)
        depth = max((depths.get(x, 0) for x in variables(equation.invars)), default=0)
        if equation.effects or uses_refs(equation):
            depth = last_effect = max(depth, last_effect)
        depths |= dict.fromkeys(equation.outvars, depth + (instructions is None))
        if _is_large_sum(equation):
            shape, axes = shape_of(equation.invars[0]), tuple(sorted(equation.params["axes"]))
            sums[depth][shape, axes].append(equation)
        elif instructions is None:
            levels[depth].add(equation)
        else:
            (result,), loop = equation.outvars, loop_of(equation.invars)
            loop.steps[result] = instructions
            if _is_worth_storing(result, loop, graph.readers[result]):
                made = levels[depth].add(equation.replace(outvars=[core.Var(result.aval)]))
                levels[depth].apply(apart, made, into=[result])
            else:
                if len(loop.steps) < _MOST_UNROLLED:  # Long chains would take quadratic time.
                    loops[result] = loop
                levels[depth].add(equation)

    for depth, groups in sums.items():
        for (shape, axes), group in groups.items():
            terms, results = [x.invars[0] for x in group], [x.outvars[0] for x in group]
            # The library is good at one sum of stored values, or along the last axis.
            if len(group) > 1 or (loop_of(terms).steps and len(shape) - 1 not in axes):
                levels[depth].apply(_joint_sums, terms, axes, loop_of(terms).size, into=results)
            else:
                levels[depth].add(group[0])
    return [equation for depth in sorted(levels) for equation in levels[depth].equations]


def _is_large_sum(equation: Equation) -> bool:
    if equation.primitive.name != "reduce_sum" or not equation.params["axes"]:
        return False
    return size_of(equation.invars[0]) >= LARGE and dtype_of(equation.invars[0]) == jnp.float32


def _is_worth_storing(value: core.Var, loop: _Loop, readers: Equations) -> bool:
    if not jnp.issubdtype(dtype_of(value), jnp.floating):
        return False
    # A maximum's gradient looks for the equal value, which a second computation may round apart.
    uses = {reader.primitive.name for reader in readers}
    if "eq" in uses and not uses.isdisjoint(("reduce_max", "reduce_min")):
        return True
    if size_of(value) < LARGE:
        # A channel's factor would be computed for each pixel, and a slice would keep its source.
        fused = [reader for reader in readers if reader.primitive.name in _INSTRUCTIONS]
        is_repeated = loop.size > 2 * _LOAD and any(size_of(x.outvars[0]) >= LARGE for x in fused)
        return is_repeated or any(size_of(x) >= 8 * LARGE for x in loop.reads)
    reads_several = sum(2 * size_of(x) > size_of(value) for x in loop.reads) > 1
    return len(readers) > 1 and (reads_several or loop.size > _DEAR)


def _joint_sums(*arguments: Any) -> list[jax.Array]:
    *terms, axes, size = arguments
    return partial_sums(terms, axes, size)
