"""Carries a network that has its channels first through its layers with the channels last.

The fast forms need them last, and XLA's transposes are slow, so one each side of every convolution
would cost as much as the forms save.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from bspmpi.compiler.fast_forms import gives_kernel_gradient
from bspmpi.compiler.jaxprs import (
    ELEMENTWISE,
    Atom,
    Equation,
    Equations,
    Graph,
    Writer,
    shape_of,
    variables,
)

Order = tuple[int, ...]

# The operations that work in any layout, with their parameters that have an entry for each axis,
# and those that name axes.
_REDUCTIONS = ("reduce_max", "reduce_min", "reduce_sum")
_ANY_LAYOUT = (
    *ELEMENTWISE, *_REDUCTIONS, "concatenate", "pad", "reduce_window_max", "reduce_window_sum",
    "select_and_scatter_add", "slice", "split",
)  # fmt: skip
_FOR_EACH_AXIS = (
    "base_dilation", "limit_indices", "padding", "padding_config", "start_indices", "strides",
    "window_dilation", "window_dimensions", "window_strides",
)  # fmt: skip
_NAMING_AXES = ("axes", "axis", "dimension")


class _Turned(NamedTuple):
    """`source` holds a value, with its axes transposed into `order`."""

    source: Atom
    order: Order


def with_channels_last(graph: Graph) -> Equations:
    if not any(map(_order_for, graph.equations)):
        return graph.equations
    writer = Writer()
    turned: dict[core.Var, _Turned] = {}

    def known(atom: Atom) -> _Turned:
        is_turned = isinstance(atom, core.Var) and atom in turned
        return turned[atom] if is_turned else _Turned(atom, tuple(range(atom.aval.ndim)))

    def in_order(atom: Atom, order: Order) -> Atom:
        source, present = known(atom)
        if not present or present == order:
            return source
        return writer.apply(lax.transpose, [source], _places(order, present))[0]

    def holds(source: Atom, value: core.Var, order: Order) -> None:
        """The value is also made as it was. If nothing reads it so, that step is dropped later."""
        if list(order) == sorted(order):
            writer.apply(lax.copy_p.bind, [source], into=[value])
        else:
            turned[value] = _Turned(source, order)
            writer.apply(lax.transpose, [source], _places(sorted(order), order), into=[value])

    def add(equation: Equation, inputs: list[Atom], params: Any, order: Order) -> None:
        kinds: list[Any] = [x.aval for x in equation.outvars]
        results = [core.Var(x.update(shape=tuple(x.shape[i] for i in order))) for x in kinds]
        writer.add(equation.replace(invars=inputs, outvars=results, params=params))
        for source, value in zip(results, equation.outvars, strict=True):
            holds(source, value, order)

    for equation in graph.equations:
        name, params = equation.primitive.name, equation.params
        leading = next((turned[x] for x in variables(equation.invars) if x in turned), None)
        if name == "conv_general_dilated":
            (left, right), specs = map(known, equation.invars), params["dimension_numbers"]
            order = _order_for(equation) or tuple(range(len(specs.out_spec)))
            specs = type(specs)(*map(_places, specs, (left.order, right.order, order)))
            add(equation, [left.source, right.source], params | {"dimension_numbers": specs}, order)
        elif name == "transpose":
            source, order = known(equation.invars[0])
            holds(source, equation.outvars[0], _places(order, params["permutation"]))
        elif leading and name in _ANY_LAYOUT:
            order = leading.order
            inputs = [in_order(atom, order) for atom in equation.invars]
            if name in _REDUCTIONS:
                kept = [axis for axis in order if axis not in params["axes"]]
                order = _places(kept, sorted(kept))
            add(equation, inputs, _reordered(params, leading.order), order)
        elif leading and (reshaped := _after_reshaping(equation, leading.order)):
            (value,) = equation.outvars
            shape = tuple(shape_of(value)[axis] for axis in reshaped)
            holds(writer.apply(_reshaped, [leading.source], shape)[0], value, reshaped)
        else:
            writer.add(equation)
    return writer.equations


def _order_for(equation: Equation) -> Order | None:
    """What puts the channels last, if it is a convolution that gives a map without them there."""
    if equation.primitive.name != "conv_general_dilated" or gives_kernel_gradient(equation):
        return None
    batch, channels, *pixels = equation.params["dimension_numbers"].out_spec
    order = (batch, *pixels, channels)
    return order if list(order) != sorted(order) else None


def _places(axes: Sequence[int], order: Sequence[int]) -> Order:
    return tuple(order.index(axis) for axis in axes)


def _reordered(params: dict[str, Any], order: Order) -> dict[str, Any]:
    def reordered(name: str, value: Any) -> Any:
        if name in _FOR_EACH_AXIS and value is not None:
            return tuple(value[axis] for axis in order)
        if name in _NAMING_AXES:
            return tuple(sorted(_places(value, order))) if name == "axes" else order.index(value)
        return value

    return {name: reordered(name, value) for name, value in params.items()}


def _after_reshaping(equation: Equation, order: Order) -> Order | None:
    """The result's order, if the operation only adds or drops axes of length 1, as `vmap` does."""
    name = equation.primitive.name
    if name not in ("broadcast_in_dim", "reshape", "squeeze"):
        return None
    shapes = shape_of(equation.invars[0]), shape_of(equation.outvars[0])
    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in shapes)
    moves_axes = name == "reshape" and equation.params["dimensions"] is not None
    if moves_axes or [shapes[0][axis] for axis in old] != [shapes[1][axis] for axis in new]:
        return None
    units = [axis for axis in range(len(shapes[1])) if axis not in new]
    return (*units, *(new[old.index(axis)] for axis in order if axis in old))


def _reshaped(x: Any, shape: tuple[int, ...]) -> Any:
    return x.reshape(shape)
