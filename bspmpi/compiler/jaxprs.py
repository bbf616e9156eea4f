"""Reading and writing JAX's traced programs, equation by equation."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

Equation = core.JaxprEqn
Equations = list[Equation]
Atom = Any  # a variable or a literal
Order = tuple[int, ...]  # of axes, as `transpose` takes them

CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit")
PRODUCTS = ("conv_general_dilated", "dot_general")
CHEAP = (
    "abs", "add", "add_any", "and", "clamp", "convert_element_type", "copy", "eq", "ge", "gt",
    "integer_pow", "le", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "select_n", "sign",
    "square", "stop_gradient", "sub",
)  # fmt: skip
ELEMENTWISE = (
    *CHEAP, "div", "erf", "erfc", "exp", "expm1", "log", "log1p", "logistic", "pow",
    "reduce_precision", "rsqrt", "sqrt", "tanh",
)  # fmt: skip


def shape_of(atom: Atom) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def size_of(atom: Atom) -> int:
    return int(atom.aval.size)


def dtype_of(atom: Atom) -> Any:
    return atom.aval.dtype


def variables(atoms: Iterable[Atom]) -> list[core.Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def operands(equations: Equations) -> list[Atom]:
    return [atom for equation in equations for atom in equation.invars]


def ancestors(equations: Equations, targets: Iterable[Atom], effects: bool = False) -> Equations:
    """Those of the equations that the targets depend on, in order; and maybe those with effects."""
    needed, found = set(variables(targets)), []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars) or (effects and equation.effects):
            found.append(equation)
            needed.update(variables(equation.invars))
    return found[::-1]


def without(equations: Equations, others: Equations) -> Equations:
    gone = set(map(id, others))
    return [equation for equation in equations if id(equation) not in gone]


def multiplies(equation: Equation) -> bool:
    """Whether it is a product, or has one inside."""
    inner = (x for body in core.jaxprs_in_params(equation.params) for x in body.eqns)
    return equation.primitive.name in PRODUCTS or any(map(multiplies, inner))


def uses_refs(equation: Equation) -> bool:
    return any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in equation.invars)


def callee(equation: Equation) -> Any:
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def inlined(program: core.ClosedJaxpr, wanted: Callable[[Equation], bool]) -> core.ClosedJaxpr:
    """With the wanted calls written out in place."""
    constants = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    equations: Equations = []

    def write_out(body: Any, names: dict[core.Var, Atom]) -> list[Atom]:
        def renamed(atoms: Iterable[Atom]) -> list[Atom]:
            return [names[atom] if isinstance(atom, core.Var) else atom for atom in atoms]

        for equation in body.eqns:
            given = renamed(equation.invars)
            if equation.primitive.name in CALLS and wanted(equation):
                inner = callee(equation)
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


class Graph:
    """The equations that a program needs, with each variable's maker and readers."""

    def __init__(self, equations: Equations, results: Sequence[Atom]) -> None:
        self.equations = ancestors(equations, results, effects=True)
        self.results = set(variables(results))
        self._makers = {x: equation for equation in self.equations for x in equation.outvars}
        self.readers: dict[core.Var, Equations] = defaultdict(list)
        for equation in self.equations:
            for variable in variables(equation.invars):
                self.readers[variable].append(equation)

    def maker(self, atom: Atom, *names: str) -> Equation | None:
        """The equation that makes the atom, if its primitive has one of these names."""
        equation = self._makers.get(atom) if isinstance(atom, core.Var) else None
        return equation if equation and equation.primitive.name in names else None

    def is_read_by(self, atom: Atom, *names: str) -> bool:
        readers = self.readers[atom] if isinstance(atom, core.Var) else []
        return any(reader.primitive.name in names for reader in readers)

    def is_zero(self, atom: Atom) -> bool:
        while maker := self.maker(atom, "broadcast_in_dim", "convert_element_type", "transpose"):
            atom = maker.invars[0]
        return isinstance(atom, core.Literal) and not shape_of(atom) and bool(atom.val == 0)


class Writer:
    """Collects the equations of a new program."""

    def __init__(self) -> None:
        self.equations: Equations = []

    def add(self, equation: Equation) -> list[core.Var]:
        self.equations.append(equation)
        return list(equation.outvars)

    def apply(
        self,
        function: Callable[..., Any],
        inputs: Sequence[Atom],
        *settings: Any,
        into: Sequence[core.Var] = (),
    ) -> list[core.Var]:
        """Adds `function(*inputs, *settings)`. It makes `into`, or else new variables."""
        equation = _traced(function, tuple(atom.aval for atom in inputs), settings)
        results = into or [core.Var(variable.aval) for variable in equation.outvars]
        return self.add(equation.replace(invars=list(inputs), outvars=list(results)))


@functools.lru_cache(maxsize=4096)  # Layers of one shape are traced and lowered once.
def _traced(function: Callable[..., Any], kinds: tuple[Any, ...], settings: Any) -> Any:
    """One equation: the function's own if it is a single operation, and otherwise a call."""

    def named(*inputs: Any) -> Any:
        return function(*inputs, *settings)

    named.__name__ = function.__name__
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in kinds]
    # The user's settings are in the equations that are being replaced, and must not apply twice.
    with (
        jax.disable_jit(False),
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        (call,) = jax.make_jaxpr(jax.jit(named))(*shapes).eqns
    body = callee(call).jaxpr
    match body.eqns:
        case [only] if (only.invars, only.outvars) == (body.invars, body.outvars):
            return only
    return call
