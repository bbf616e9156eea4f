"""Marks in a traced program, where an MPI transport is to exchange."""

from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir

from bspmpi.errors import UsageError
from bspmpi.exchanger.link import Leaves, Link, Operation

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
