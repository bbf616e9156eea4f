"""The layouts in which a CPU's loops run fast: channels last, and rows that fill a vector."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from bspmpi.compiler import fusion
from bspmpi.compiler.fast_forms import gives_kernel_gradient
from bspmpi.compiler.jaxprs import (
    ELEMENTWISE,
    Atom,
    Equation,
    Equations,
    Graph,
    Order,
    Writer,
    shape_of,
    size_of,
    variables,
)

_FEW, _JOINED = range(2, 32), 8  # channels, and pixels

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


def with_wide_rows(graph: Graph) -> Equations:
    """With few channels, LLVM vectorises across pixels, by shuffles. So pixels are joined."""
    writer = Writer()
    widened: dict[core.Var, core.Var] = {}

    def wide(atom: Atom, channels: int) -> Atom:
        if isinstance(atom, core.Var) and atom in widened:
            return widened[atom]
        if size_of(atom) == channels:
            return writer.apply(_repeated, [atom])[0]
        if not shape_of(atom):
            return atom
        spreading = graph.maker(atom, "broadcast_in_dim")
        if spreading and spreading.params["broadcast_dimensions"][-1:] == (atom.aval.ndim - 1,):
            source = spreading.invars[0]
            if size_of(source) == shape_of(source)[-1] == channels:
                rows = size_of(atom) // (_JOINED * channels), _JOINED * channels
                return writer.apply(jnp.broadcast_to, [wide(source, channels)], rows)[0]
        return writer.apply(_reshaped, [atom], (-1, _JOINED * channels))[0]

    for equation in graph.equations:
        if not (channels := _few_channels(equation)):
            writer.add(equation)
            continue
        inputs, (result,) = [wide(atom, channels) for atom in equation.invars], equation.outvars
        if equation.primitive.name == "reduce_sum":
            sums = writer.apply(
                _reshaped, writer.apply(lax.reduce_sum, inputs, (0,)), (-1, channels)
            )
            writer.apply(lax.reduce_sum, sums, (0,), into=[result])
            continue
        shape = size_of(result) // (_JOINED * channels), _JOINED * channels
        made = [core.Var(result.aval.update(shape=shape, sharding=None))]
        writer.add(equation.replace(invars=inputs, outvars=made))
        widened[result] = made[0]
        # A loop takes the shape of its result, so the loop has to end before the reshape.
        writer.apply(_reshaped, writer.apply(fusion.apart, made), shape_of(result), into=[result])
    return writer.equations


def _few_channels(equation: Equation) -> int:
    """Their number, if the operation treats all the pixels of a large and narrow map alike."""
    name = equation.primitive.name
    if name not in (*ELEMENTWISE, "reduce_sum"):
        return 0
    shape = shape_of(equation.invars[0] if name == "reduce_sum" else equation.outvars[0])
    if math.prod(shape) < fusion.LARGE or shape[-1] not in _FEW or math.prod(shape[:-1]) % _JOINED:
        return 0
    if name == "reduce_sum":
        return shape[-1] if sorted(equation.params["axes"]) == list(range(len(shape) - 1)) else 0
    suitable = (shape, (*[1] * (len(shape) - 1), shape[-1]), ())
    return shape[-1] if all(shape_of(atom) in suitable for atom in equation.invars) else 0


def _repeated(x: jax.Array) -> jax.Array:
    return fusion.apart(jnp.tile(x.reshape(1, -1), _JOINED))


def with_channels_last(graph: Graph) -> Equations:
    """Carries maps that have their channels first through the layers with the channels last.

    XLA's transposes are slow, so one on each side of a convolution would cost what its form saves.
    """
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
