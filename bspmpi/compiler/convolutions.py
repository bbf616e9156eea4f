"""Convolutions and their two gradients, in the forms that XLA runs fastest on CPUs.

Maps have their channels last. A kernel has its taps, then its inputs, then its outputs. With
groups, it has a group's inputs and all the outputs; for the inputs' gradient, it is the reverse.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.compiler import winograd
from bspmpi.compiler.fusion import apart, partial_sums
from bspmpi.compiler.products import product
from bspmpi.compiler.windows import Axes, patch_matrix, scattered, tap_count, taps
from bspmpi.compiler.winograd import Tiling

# Measured costs, in float32 multiplications: of a number that is gathered, of one that is
# transformed, and of a transformed weight.
_GATHERING, _TRANSFORMING, _TRANSFORMING_WEIGHTS = 24, 32, 48
_WORTHWHILE = 0.9
_LEAST_MULTIPLICATIONS = 5e7  # Below this, Winograd's method takes longer to compile than it saves.
_BLOCK_BYTES = 32 << 20
_MOST_SLICES = 128
_TAPS_A_PASS, _INSTRUCTIONS_A_PASS = 3, 27


class Convolution(NamedTuple):
    axes: Axes
    samples: int
    inputs: int
    outputs: int
    groups: int
    operands: Any  # their type
    result: Any  # its type
    exact: bool  # whether the user asked for more precision than Winograd's method has

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs == self.outputs

    @property
    def group(self) -> "Convolution":
        inputs, outputs = self.inputs // self.groups, self.outputs // self.groups
        return self._replace(inputs=inputs, outputs=outputs, groups=1)


def suits(form: Callable[..., jax.Array], layer: Convolution) -> bool:
    """Whether it takes few enough slices to compile quickly."""
    if form is input_gradient or layer.is_depthwise:
        slices = max(tap_count(layer.axes), math.prod(axis.stride for axis in layer.axes))
    else:
        slices = sum(axis.window for axis in layer.axes if not axis.tiles_the_map)
    return bool(layer.axes) and slices <= _MOST_SLICES


def outputs(x: jax.Array, kernel: jax.Array, layer: Convolution) -> jax.Array:
    if layer.is_depthwise:
        terms = map(jnp.multiply, taps(x, layer.axes), _tap_weights(kernel, layer))
        return apart(functools.reduce(jnp.add, terms).astype(layer.result))
    if layer.groups > 1:
        return _by_group(outputs, layer, (x, -1), (kernel, -1))
    if tiling := best_tiling(layer):
        form = winograd.convolver(kernel, layer.axes, tiling, layer.result, backward=False)
        return _in_blocks(form, layer, x)
    axes, live = _live_taps(layer.axes)
    weights = _rows(kernel[live])

    def of_block(x: jax.Array) -> jax.Array:
        matrix, taps_axis = patch_matrix(x, axes)
        y = product(matrix, weights, (taps_axis, 0), layer.result)
        return y.reshape(len(x), *(axis.outputs for axis in axes), -1)

    return _in_blocks(of_block, layer, x)


def input_gradient(grad: jax.Array, kernel: jax.Array, layer: Convolution) -> jax.Array:
    """This is also a transposed convolution."""
    if layer.is_depthwise:
        factors = _tap_weights(kernel, layer)
        x = scattered(lambda tap, grad: grad * factors[tap], [grad], layer.axes)
        return apart(x.astype(layer.result))
    if layer.groups > 1:
        return _by_group(input_gradient, layer, (grad, -1), (kernel, -2))
    if tiling := best_tiling(layer):
        form = winograd.convolver(kernel, layer.axes, tiling, layer.result, backward=True)
        return _in_blocks(form, layer, grad)
    axes, live = _live_taps(layer.axes)
    weights = _rows(kernel[live])

    def of_tap(tap: int, columns: jax.Array) -> jax.Array:
        return columns[..., tap, :].astype(jnp.float32)

    def of_block(grad: jax.Array) -> jax.Array:
        columns = product(_rows(grad), weights, (1, 1), layer.result)
        columns = columns.reshape(*grad.shape[:-1], -1, layer.inputs)
        return scattered(of_tap, [columns], axes).astype(layer.result)

    return _in_blocks(of_block, layer, grad)


def kernel_gradient(x: jax.Array, grad: jax.Array, layer: Convolution) -> jax.Array:
    if layer.groups > 1 and not layer.is_depthwise:
        return _by_group(kernel_gradient, layer, (x, -1), (grad, -1))
    if tap_count(layer.axes) > 1:
        # Or XLA would keep the forward pass's patches, which are several times the size of `x`.
        x, _ = apart((x, grad))
    windows = [axis.window for axis in layer.axes]
    if layer.is_depthwise:
        terms = [tap.astype(jnp.float32) * grad for tap in taps(x, layer.axes)]
        pixels, sums = tuple(range(x.ndim - 1)), []
        for first in range(0, len(terms), _TAPS_A_PASS):
            sums += partial_sums(terms[first : first + _TAPS_A_PASS], pixels, _INSTRUCTIONS_A_PASS)
        return jnp.stack(sums).reshape(*windows, 1, -1).astype(layer.result)
    if tiling := best_tiling(layer):
        form = functools.partial(winograd.sums_by_point, axes=layer.axes, tiling=tiling)
        kernel = winograd.kernel_gradient(_in_blocks(form, layer, x, grad), layer.axes, tiling)
        return kernel.reshape(*windows, layer.inputs, -1).astype(layer.result)
    axes, live = _live_taps(layer.axes)

    def of_block(x: jax.Array, grad: jax.Array) -> jax.Array:
        matrix, taps_axis = patch_matrix(x, axes)
        return product(matrix, _rows(grad), (1 - taps_axis, 0), jnp.float32)

    kernel = _in_blocks(of_block, layer, x, grad)
    kernel = kernel.reshape(*(axis.window for axis in axes), layer.inputs, -1)
    dead = [(kept.start, window - kept.stop) for kept, window in zip(live, windows, strict=True)]
    return jnp.pad(kernel, [*dead, (0, 0), (0, 0)]).astype(layer.result)


def transposed_kernel_gradient(x: jax.Array, grad: jax.Array, layer: Convolution) -> jax.Array:
    """For a transposed convolution, whose outputs are the inputs of `layer`."""
    return jnp.flip(kernel_gradient(grad, x, layer), range(len(layer.axes)))


def best_tiling(layer: Convolution) -> Tiling | None:
    """The fastest form of Winograd's method, or None where it does not suit or does not pay."""
    axes, channels = layer.axes, layer.inputs + layer.outputs
    windows = {axis.window for axis in axes} - {1}
    if layer.exact or windows not in ({3}, {5}) or any(x.stride * x.dilation > 1 for x in axes):
        return None
    is_narrow, weights = layer.operands == jnp.bfloat16, layer.inputs * layer.outputs

    def cost(tiling: Tiling) -> float:
        tiles = layer.samples * math.prod(map(tiling.tiles, axes))
        share = 0.5 if tiling.dtype == jnp.bfloat16 else 1.0
        each = tiles * (weights * share + channels * _TRANSFORMING * math.sqrt(share))
        return math.prod(map(tiling.points, axes)) * (each + weights * _TRANSFORMING_WEIGHTS)

    tilings = [Tiling(tile, jnp.float32) for tile in (2, 3, 4)]
    if is_narrow and windows == {3}:  # Any larger one would magnify bfloat16's rounding tenfold.
        tilings.append(Tiling(2, jnp.bfloat16))
    best = min(tilings, key=cost)
    gathered = layer.samples * math.prod(x.outputs * x.window for x in _live_taps(axes)[0])
    direct = gathered * (weights + layer.inputs * _GATHERING) * (0.5 if is_narrow else 1)
    pays = gathered * weights > _LEAST_MULTIPLICATIONS and cost(best) < _WORTHWHILE * direct
    return best if pays else None


def _tap_weights(kernel: jax.Array, layer: Convolution) -> list[jax.Array]:
    return list(kernel.reshape(-1, layer.groups).astype(jnp.float32))


def _by_group(
    form: Callable[..., jax.Array], layer: Convolution, *operands: tuple[jax.Array, int]
) -> jax.Array:
    """Each operand comes with its axis that runs over all the groups. The result's is the last."""
    split = [
        jnp.moveaxis(
            x.reshape(*x.shape[:axis], layer.groups, -1, *x.shape[x.ndim + axis + 1 :]), axis - 1, 0
        )
        for x, axis in operands
    ]
    result = jax.vmap(functools.partial(form, layer=layer.group), out_axes=-2)(*split)
    return result.reshape(*result.shape[:-2], -1)


def _in_blocks(form: Callable[..., jax.Array], layer: Convolution, *maps: jax.Array) -> jax.Array:
    """A few samples at a time where the scratch space is large. Of two maps, it gives the sum."""
    if tiling := best_tiling(layer):
        numbers = math.prod(tiling.tiles(axis) * tiling.points(axis) for axis in layer.axes)
        each = numbers * (layer.inputs + layer.outputs) * jnp.dtype(tiling.dtype).itemsize
    else:
        numbers = math.prod(axis.outputs * axis.window for axis in layer.axes)
        each = numbers * layer.inputs * layer.operands.itemsize if tap_count(layer.axes) > 1 else 0
    count = layer.samples
    size = max(
        (n for n in range(1, count + 1) if not count % n and n * each <= _BLOCK_BYTES), default=1
    )
    if size == count:
        return form(*maps)
    blocks = [x.reshape(-1, size, *x.shape[1:]) for x in maps]
    if len(maps) == 1:
        results: jax.Array = lax.map(form, blocks[0])
        return results.reshape(count, *results.shape[2:])
    zeros = jnp.zeros_like(jax.eval_shape(form, *(x[0] for x in blocks)))
    return lax.scan(lambda total, pair: (total + form(*pair), None), zeros, blocks)[0]


def _live_taps(axes: Axes) -> tuple[Axes, tuple[slice, ...]]:
    """Drops the taps that see only padding: on a 1x1 map, all but the centre."""
    shorter, kept = [], []
    for axis in axes:
        first = max(0, -((axis.span - 1 - axis.before) // axis.dilation))
        stop = min(axis.window, -(-(axis.before + axis.length) // axis.dilation))
        if first >= stop:
            first, stop = 0, axis.window
        before = axis.before - first * axis.dilation
        shorter.append(axis._replace(window=stop - first, before=before))
        kept.append(slice(first, stop))
    return tuple(shorter), tuple(kept)


def _rows(x: jax.Array) -> jax.Array:
    return x.reshape(-1, x.shape[-1])
