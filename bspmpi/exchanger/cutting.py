"""Cuts a traced program at its exchanges, so that MPI can run between the compiled pieces.

Each piece holds only what the next exchanges need. All else waits for the last piece, where XLA
fuses it with the update. Exchanges that do not depend on each other happen at the same cut.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Leaves, Link, Operation

Equations = list[core.JaxprEqn]

_exchange = core.Primitive("bspmpi_exchange")
_exchange.multiple_results = True


def _results(*operands: Any, operation: Operation, ranks: int) -> list[Any]:
    leading = (ranks,) if operation == "all_gather" else ()
    leaves = operands[:-1] if operation == "permute" else operands
    return [jax.core.ShapedArray(leading + leaf.shape, leaf.dtype) for leaf in leaves]


def _refuse_nesting(*_: Any, **__: Any) -> Any:
    raise UsageError(
        "the link was used inside jax.jit, lax.cond or a loop, where an MPI transport "
        "cannot reach it. Use it in the rule's own method; under --sync-bn, keep batch norm out "
        "of jax.checkpoint, or use --exchange xla."
    )


_exchange.def_abstract_eval(_results)
mlir.register_lowering(_exchange, _refuse_nesting)


class MarkingLink(Link):
    """Leaves a mark in the trace at each exchange. A permute's last operand is its offset."""

    def _sum(self, leaves: Leaves) -> Leaves:
        return self._mark("sum", leaves)

    def _all_gather(self, leaves: Leaves) -> Leaves:
        return self._mark("all_gather", leaves)

    def _permute(self, leaves: Leaves, offset: jax.Array) -> Leaves:
        return self._mark("permute", [*leaves, offset])

    def _mark(self, operation: Operation, operands: Leaves) -> Leaves:
        return list(_exchange.bind(*operands, operation=operation, ranks=self.size))


@dataclass(frozen=True)
class Piece:
    """`function` maps the inputs to the outputs; then the exchanges run."""

    function: Callable[..., Any]
    inputs: list[core.Var]
    outputs: list[Any]
    exchanges: list[Any]


def cut(program: core.ClosedJaxpr, donated: Sequence[core.Var]) -> list[Piece]:
    """The last piece takes `donated` first, in order, and gives the program's results."""
    whole = program.jaxpr

    def piece(
        equations: Equations, outputs: list[Any], exchanges: Equations, first: Sequence[core.Var]
    ) -> Piece:
        made = set(whole.constvars).union(*(equation.outvars for equation in equations))
        read = _variables([*first, *_operands(equations), *outputs])
        inputs = [variable for variable in read if variable not in made]
        effects = frozenset().union(*(equation.effects for equation in equations))
        part = whole.replace(invars=inputs, outvars=outputs, eqns=equations, effects=effects)
        function = core.jaxpr_as_fun(core.ClosedJaxpr(part, program.consts))
        return Piece(function, inputs, outputs, exchanges)

    remaining, stages = list(whole.eqns), []
    while ready := _ready_exchanges(remaining):
        computed = _ancestors(remaining, ready)
        stages.append((computed, ready))
        done = {id(equation) for equation in (*computed, *ready)}
        remaining = [equation for equation in remaining if id(equation) not in done]

    pieces = [piece(remaining, list(whole.outvars), [], donated)]
    wanted: set[core.Var] = set()
    for computed, ready in reversed(stages):
        wanted.update(pieces[0].inputs, _variables(_operands(ready)))
        outputs = [var for equation in computed for var in equation.outvars if var in wanted]
        pieces.insert(0, piece(computed, outputs, ready, ()))
    return pieces


def _ready_exchanges(equations: Equations) -> Equations:
    """The exchanges that depend on no other among these equations."""
    ready: Equations = []
    blocked: set[core.Var] = set()
    for equation in equations:
        waits = not blocked.isdisjoint(_variables(equation.invars))
        if equation.primitive is _exchange and not waits:
            ready.append(equation)
        if equation.primitive is _exchange or waits:
            blocked.update(equation.outvars)
    return ready


def _ancestors(equations: Equations, targets: Equations) -> Equations:
    needed = set(_variables(_operands(targets)))
    found = []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars):
            found.append(equation)
            needed.update(_variables(equation.invars))
    return found[::-1]


def _operands(equations: Equations) -> list[Any]:
    return [atom for equation in equations for atom in equation.invars]


def _variables(atoms: Iterable[Any]) -> list[core.Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))
