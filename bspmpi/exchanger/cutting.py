"""Cuts a traced program at its exchanges, so that MPI can run between the compiled pieces.

Each piece holds only what the next exchanges need. All else waits for the last piece, where XLA
fuses it with the update. Exchanges that do not depend on each other happen at the same cut.
For overlap, the work before a large exchange is cut further, and each part's leaves go at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from bspmpi.compiler.jaxprs import (
    Equations,
    ancestors,
    multiplies,
    operands,
    variables,
    without,
)
from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Leaves, Link, Operation, sum_type
from bspmpi.exchanger.overlap import early_buckets

_exchange = core.Primitive("bspmpi_exchange")
_exchange.multiple_results = True


def _results(*operands: Any, operation: Operation, ranks: int) -> list[Any]:
    if operation == "reduce_scatter":
        return [jax.core.ShapedArray(leaf.shape[1:], sum_type(leaf.dtype)) for leaf in operands]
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

    def _reduce_scatter(self, leaves: Leaves) -> Leaves:
        return self._mark("reduce_scatter", leaves)

    def _all_gather(self, leaves: Leaves) -> Leaves:
        return self._mark("all_gather", leaves)

    def _permute(self, leaves: Leaves, offset: jax.Array) -> Leaves:
        return self._mark("permute", [*leaves, offset])

    def _mark(self, operation: Operation, operands: Leaves) -> Leaves:
        return list(_exchange.bind(*operands, operation=operation, ranks=self.size))


class Move(NamedTuple):
    """One leaf of one exchange."""

    operation: Operation
    sent: Any
    received: core.Var
    offset: Any  # a permute's


def is_mark(equation: core.JaxprEqn) -> bool:
    return equation.primitive is _exchange


def moves_of(mark: core.JaxprEqn) -> list[Move]:
    operation = mark.params["operation"]
    offset = mark.invars[-1] if operation == "permute" else None
    return [Move(operation, *pair, offset) for pair in zip(mark.invars, mark.outvars, strict=False)]


@dataclass(frozen=True)
class Piece:
    """`function` maps the inputs to the outputs; then the moves run."""

    function: Callable[..., Any]
    inputs: list[core.Var]
    outputs: list[Any]
    moves: list[Move]
    early: bool  # whether the next piece may start before these moves end
    spent: list[core.Var]  # what nothing reads after these moves


class _Stage(NamedTuple):
    equations: Equations
    moves: list[Move]
    early: bool = False


def cut(program: core.ClosedJaxpr, donated: Sequence[core.Var], overlap: bool) -> list[Piece]:
    """The last piece takes `donated` first, in order, and gives the program's results."""
    whole, stages = program.jaxpr, []
    kept = [equation for equation in whole.eqns if equation.effects or is_mark(equation)]
    live = {*map(id, kept), *map(id, ancestors(whole.eqns, [*whole.outvars, *operands(kept)]))}
    remaining = [equation for equation in whole.eqns if id(equation) in live]
    while any(map(is_mark, remaining)):
        ready, computed = _next_cut(remaining)
        moves = [move for mark in ready for move in moves_of(mark)]
        stages += _in_parts(computed, moves) if overlap else [_Stage(computed, moves)]
        remaining = without(remaining, computed + ready)

    def piece(stage: _Stage, outputs: list[Any], later: set[core.Var], first: Any = ()) -> Piece:
        made = set(whole.constvars).union(*(equation.outvars for equation in stage.equations))
        read = variables([*first, *operands(stage.equations), *outputs])
        inputs = [variable for variable in read if variable not in made]
        effects = frozenset().union(*(equation.effects for equation in stage.equations))
        part = whole.replace(invars=inputs, outvars=outputs, eqns=stage.equations, effects=effects)
        function = core.jaxpr_as_fun(core.ClosedJaxpr(part, program.consts))
        spent = [x for x in variables([*inputs, *_sent(stage.moves)]) if x not in later]
        return Piece(function, inputs, outputs, stage.moves, stage.early, spent)

    pieces = [piece(_Stage(remaining, []), list(whole.outvars), set(), donated)]
    later: set[core.Var] = set()
    for stage in reversed(stages):
        later.update(variables([*pieces[0].inputs, *_sent(pieces[0].moves)]))
        wanted = later.union(variables(_sent(stage.moves)))
        outputs = [x for equation in stage.equations for x in equation.outvars if x in wanted]
        pieces.insert(0, piece(stage, outputs, later))
    return pieces


def _next_cut(equations: Equations) -> tuple[Equations, Equations]:
    """The marks that depend on no other, and what to compute before them."""
    free: Equations = []
    blocked: set[core.Var] = set()
    for equation in equations:
        waits = not blocked.isdisjoint(variables(equation.invars))
        if not waits:
            free.append(equation)
        if waits or is_mark(equation):
            blocked.update(equation.outvars)
    ready = [equation for equation in free if is_mark(equation)]
    # A product that a later exchange needs fuses with nothing, and doing it now frees its inputs.
    marks = [equation for equation in equations if is_mark(equation)]
    needed = set(map(id, ancestors(equations, operands(marks))))
    products = [
        equation.outvars[0] for equation in free if id(equation) in needed and multiplies(equation)
    ]
    return ready, ancestors(equations, [*operands(ready), *products])


def _in_parts(equations: Equations, moves: list[Move]) -> list[_Stage]:
    stages: list[_Stage] = []
    for bucket in early_buckets(equations, [move.sent for move in moves]):
        part = [moves[index] for index in bucket]
        if computed := ancestors(equations, _sent(part)):
            stages.append(_Stage(computed, part, early=True))
        else:  # One operation, such as a scan, made these with the last part's.
            stages[-1].moves.extend(part)
        equations = without(equations, computed)
    gone = {id(move) for stage in stages for move in stage.moves}
    return [*stages, _Stage(equations, [move for move in moves if id(move) not in gone])]


def _sent(moves: list[Move]) -> list[Any]:
    return [atom for move in moves for atom in (move.sent, move.offset)]
