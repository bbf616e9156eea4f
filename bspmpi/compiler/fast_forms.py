"""Recognises products, convolutions, pooling and their gradients, and swaps in the CPU's forms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from bspmpi.compiler import convolutions, pooling
from bspmpi.compiler.convolutions import Convolution
from bspmpi.compiler.jaxprs import (
    Atom,
    Equation,
    Equations,
    Graph,
    Order,
    Writer,
    dtype_of,
    shape_of,
)
from bspmpi.compiler.precision import BFLOAT16, FLOAT32, has_own_precision, is_ordinary
from bspmpi.compiler.products import general_product
from bspmpi.compiler.windows import Axes, Axis, tap_count

_MOST_POOLED_TAPS = 64


def with_fast_forms(graph: Graph) -> Equations:
    swapper = _Swapper(graph)
    rules = {
        "dot_general": swapper.product,
        "conv_general_dilated": swapper.convolution,
        "reduce_window_max": swapper.maxima,
        "select_and_scatter_add": swapper.maxima_gradient,
        "reduce_window_sum": swapper.window_sums,
    }
    for equation in graph.equations:
        rule = rules.get(equation.primitive.name)
        if id(equation) not in swapper.absorbed and not (rule and rule(equation)):
            swapper.add(equation)
    return swapper.equations


def gives_kernel_gradient(convolution: Equation) -> bool:
    """JAX writes it as a convolution whose channels are the samples."""
    batch, channels, *_ = convolution.params["dimension_numbers"].lhs_spec
    return bool(channels < batch and convolution.params["feature_group_count"] == 1)


class _Swapper(Writer):
    """Each rule gives the variables that it made, or None to leave the equation as it is."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self._winners: dict[tuple[Atom, Axes], core.Var] = {}
        self.absorbed: set[int] = set()

    def product(self, equation: Equation) -> Any:
        if not _is_swappable(equation) or has_own_precision(equation):
            return None
        result: Any = equation.outvars[0]
        dtype, order = result.aval.dtype, tuple(range(result.aval.ndim))
        match self._graph.readers[result]:
            case [turn] if turn.primitive.name == "transpose" and result not in self._graph.results:
                order, result = turn.params["permutation"], turn.outvars[0]
                self.absorbed.add(id(turn))
        dimensions = equation.params["dimension_numbers"]
        return self.apply(general_product, equation.invars, dimensions, order, dtype, into=[result])

    def convolution(self, equation: Equation) -> Any:
        if not _is_swappable(equation):
            return None
        left, right = equation.invars
        mirroring, taps = (
            self._graph.maker(right, "rev"),
            equation.params["dimension_numbers"][1][2:],
        )
        is_mirrored = bool(mirroring and sorted(mirroring.params["dimensions"]) == sorted(taps))
        reading = _reading_of(equation, is_mirrored)
        if not reading or not convolutions.suits(reading.form, reading.layer):
            return None
        if mirroring and is_mirrored and reading.form is convolutions.input_gradient:
            right = mirroring.invars[0]
        return self.apply(_convolution, [left, right], reading, into=equation.outvars)

    def maxima(self, equation: Equation) -> Any:
        (x,), (y,) = equation.invars, equation.outvars
        if not (axes := _pooled_axes(equation, x, y)):
            return None
        if not self._graph.is_read_by(x, "select_and_scatter_add"):
            return self.apply(pooling.window_maxima, [x], axes, into=[y])
        winners = self._winners[x, axes] = core.Var(y.aval.update(dtype=jnp.dtype(jnp.int8)))
        return self.apply(pooling.maxima_and_winners, [x], axes, into=[y, winners])

    def maxima_gradient(self, equation: Equation) -> Any:
        grad, x = equation.invars
        axes = _pooled_axes(equation, x, grad)
        if not axes or equation.params["select_prim"] is not lax.ge_p:
            return None
        if (winners := self._winners.get((x, axes))) is None:  # as in the backward pass of a scan
            _, winners = self.apply(pooling.maxima_and_winners, [x], axes)
        return self.apply(pooling.to_winners, [grad, winners], axes, into=equation.outvars)

    def window_sums(self, equation: Equation) -> Any:
        (x,), (y,) = equation.invars, equation.outvars
        if not (axes := _pooled_axes(equation, x, y)):
            return None
        # Their gradient is written as such sums too, over an array with zeros in its gaps.
        spreading = self._graph.maker(x, "pad")
        if spreading and self._graph.is_zero(spreading.invars[1]):
            grad, margins = spreading.invars[0], spreading.params["padding_config"]
            others = [margins[0], *margins[1 + len(axes) :]]
            if not any(map(any, others)) and all(a.stride == 1 and not a.before for a in axes):
                each = zip(axes, shape_of(grad)[1:], margins[1:], strict=False)
                turned = tuple(
                    _transposed(a.outputs, count, a.window, gap + 1, low, a.dilation)
                    for a, count, (low, _, gap) in each
                )
                return self.apply(pooling.to_whole_windows, [grad], turned, into=[y])
        return self.apply(pooling.window_sums, [x], axes, into=[y])


def _is_swappable(product: Equation) -> bool:
    left, right = product.invars
    return is_ordinary(product) and dtype_of(left) == dtype_of(right)


class _Reading(NamedTuple):
    """One of lax's convolutions, as a layer's outputs or as one of its gradients."""

    form: Callable[..., jax.Array]
    layer: Convolution
    orders: tuple[Order, Order, Order]  # transpose the operands and the result into its layouts
    mirrors_kernel: bool = False


def _reading_of(equation: Equation, is_mirrored: bool) -> _Reading | None:
    """lax gives each array a spec: its axis of samples or outputs, of channels, and its pixels."""
    params, atoms = equation.params, (*equation.invars, *equation.outvars)
    specs = params["dimension_numbers"]
    left, right, out = (
        [shape_of(atom)[axis] for axis in spec] for atom, spec in zip(atoms, specs, strict=True)
    )
    strides, gaps = params["window_strides"], params["lhs_dilation"]
    lows, dilations = [low for low, _ in params["padding"]], params["rhs_dilation"]
    is_spread, is_strided = max(gaps, default=1) > 1, max(strides, default=1) > 1
    groups = params["feature_group_count"] * params["batch_group_count"]
    # Each array's axes as a map and as a kernel, with the spec's first two as given or exchanged.
    maps = [(spec[0], *spec[2:], spec[1]) for spec in specs]
    exchanged_maps = [(spec[1], *spec[2:], spec[0]) for spec in specs]
    kernels = [(*spec[2:], spec[1], spec[0]) for spec in specs]
    exchanged_kernels = [(*spec[2:], spec[0], spec[1]) for spec in specs]

    def layer(axes: Any, samples: int, inputs: int, outputs: int, kernel: Order) -> Convolution:
        return Convolution(
            tuple(axes), samples, inputs, outputs, groups,
            operands=dtype_of(atoms[0]), result=dtype_of(atoms[2]),
            exact=has_own_precision(equation), outputs_first=kernel[-1] < kernel[-2],
        )  # fmt: skip

    if gives_kernel_gradient(equation) and not is_spread:
        axes = map(Axis, left[2:], right[2:], out[2:], dilations, lows, strides)
        orders = exchanged_maps[0], exchanged_maps[1], exchanged_kernels[2]
        own = layer(axes, left[1], left[0], right[0], orders[2])
        return _Reading(convolutions.kernel_gradient, own, orders)
    if gives_kernel_gradient(equation):
        if max(dilations) > 1 or groups > 1:
            return None
        axes = map(_transposed, right[2:], left[2:], out[2:], gaps, lows, strides)
        orders = exchanged_maps[0], exchanged_maps[1], kernels[2]
        own = layer(axes, left[1], right[0], left[0], orders[2])
        return _Reading(convolutions.transposed_kernel_gradient, own, orders)
    if params["batch_group_count"] > 1 or (is_spread and is_strided):
        return None
    if (is_spread or is_mirrored) and not is_strided:
        axes = map(_transposed, out[2:], left[2:], right[2:], gaps, lows, dilations)
        orders = maps[0], exchanged_kernels[1], maps[2]
        own = layer(axes, left[0], out[1], left[1], orders[1])
        return _Reading(convolutions.input_gradient, own, orders, mirrors_kernel=not is_mirrored)
    axes = map(Axis, left[2:], out[2:], right[2:], strides, lows, dilations)
    orders = maps[0], kernels[1], maps[2]
    return _Reading(convolutions.outputs, layer(axes, left[0], left[1], out[1], orders[1]), orders)


def _transposed(
    length: int, outputs: int, window: int, stride: int, low: int, dilation: int
) -> Axis:
    """The axis whose gradient lax writes with `low` padding and the window mirrored."""
    return Axis(length, outputs, window, stride, (window - 1) * dilation - low, dilation)


def _convolution(left: jax.Array, right: jax.Array, reading: _Reading) -> jax.Array:
    left, right = left.transpose(reading.orders[0]), right.transpose(reading.orders[1])
    if reading.mirrors_kernel:
        right = jnp.flip(right, range(right.ndim - 2))
    result = reading.form(left, right, reading.layer)
    return result.transpose([reading.orders[2].index(axis) for axis in range(result.ndim)])


def _pooled_axes(equation: Equation, x: Atom, y: Atom) -> Axes:
    """Empty if the fast forms do not apply."""
    params, ones = equation.params, [1] * x.aval.ndim
    if not isinstance(x, core.Var) or dtype_of(x) not in (FLOAT32, BFLOAT16):
        return ()
    if 0 in (*shape_of(x), *shape_of(y)) or max(params.get("base_dilation", ones), default=1) > 1:
        return ()
    windows = params["window_dimensions"], params["window_strides"]
    lows, dilations = [low for low, _ in params["padding"]], params.get("window_dilation", ones)
    axes = tuple(map(Axis, shape_of(x), shape_of(y), *windows, lows, dilations))
    sliding = [place for place, axis in enumerate(axes) if axis.slides]
    if not sliding or sliding[0] == 0 or tap_count(axes) > _MOST_POOLED_TAPS:
        return ()
    return axes[1 : sliding[-1] + 1]
