"""Questions about a traced program's equations, and a way to lay its inner functions bare."""

from collections.abc import Iterable
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import jit_p

Equations = list[core.JaxprEqn]


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def operands(equations: Equations) -> list[Any]:
    return [atom for equation in equations for atom in equation.invars]


def ancestors(equations: Equations, targets: Iterable[Any]) -> Equations:
    """Those of the equations that the targets hang on, in order."""
    needed, found = set(variables(targets)), []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars):
            found.append(equation)
            needed.update(variables(equation.invars))
    return found[::-1]


def without(equations: Equations, others: Equations) -> Equations:
    gone = set(map(id, others))
    return [equation for equation in equations if id(equation) not in gone]


def flattened(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """With each jitted function of several results written out, so that it can be cut."""
    constants = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    equations: Equations = []

    def write_out(body: Any, names: dict[core.Var, Any]) -> list[Any]:
        def renamed(atoms: Iterable[Any]) -> list[Any]:
            return [names[atom] if isinstance(atom, core.Var) else atom for atom in atoms]

        for equation in body.eqns:
            given = renamed(equation.invars)
            if equation.primitive is jit_p and len(equation.outvars) > 1:
                inner = equation.params["jaxpr"]
                own = {variable: core.Var(variable.aval) for variable in inner.jaxpr.constvars}
                constants.update(zip(own.values(), inner.consts, strict=True))
                own |= zip(inner.jaxpr.invars, given, strict=True)
                results = write_out(inner.jaxpr, own)
            else:  # New variables, since one function may be called twice.
                results = [core.Var(variable.aval) for variable in equation.outvars]
                equations.append(equation.replace(invars=given, outvars=results))
            names.update(zip(equation.outvars, results, strict=True))
        return renamed(body.outvars)

    whole = program.jaxpr
    results = write_out(whole, {variable: variable for variable in (*constants, *whole.invars)})
    flat = whole.replace(constvars=list(constants), outvars=results, eqns=equations)
    return core.ClosedJaxpr(flat, list(constants.values()))
