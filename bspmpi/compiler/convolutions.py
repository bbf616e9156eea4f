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
import numpy as np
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
_BLOCK_BYTES = 6 << 20  # of scratch space at a time, which then stays in the cache
_BLOCK_BYTES_A_WEIGHT = 64  # Each block reads all the weights, so many of them need larger blocks.
_MERGED_CHANNELS = 32
_WIDE = 64  # With fewer channels, a tile's products are no faster in bfloat16.
_TAPS_A_PASS, _INSTRUCTIONS_A_PASS = 3, 27  # for a depthwise kernel's gradient
_MOST_SLICES = 128
_MOST_BYTES_A_SAMPLE, _MOST_COPIES = 256 << 20, 6  # A form may exceed one of these, but not both.


class Convolution(NamedTuple):
    axes: Axes
    samples: int
    inputs: int
    outputs: int
    groups: int
    operands: Any  # their type
    result: Any  # its type
    exact: bool  # whether the user asked for more precision than Winograd's method has
    outputs_first: bool  # in the kernel as it is stored. Transposing a large one is slow.

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.inputs == self.outputs

    @property
    def has_stride(self) -> bool:
        return any(axis.stride > 1 for axis in self.axes)

    @property
    def transposed(self) -> "Convolution":
        """If there is no stride, the layer whose outputs are this one's inputs' gradient."""
        axes = tuple(axis.transposed for axis in self.axes)
        return self._replace(
            axes=axes,
            inputs=self.outputs,
            outputs=self.inputs,
            outputs_first=not self.outputs_first,
        )


def suits(form: Callable[..., jax.Array], layer: Convolution) -> bool:
    """Whether it takes few enough slices to compile quickly, and little enough memory."""
    if form is input_gradient or layer.is_depthwise:
        slices = max(tap_count(layer.axes), math.prod(axis.stride for axis in layer.axes))
    else:
        slices = sum(axis.window for axis in layer.axes if not axis.tiles_the_map)
    inputs = math.prod(axis.length for axis in layer.axes) * layer.inputs
    outputs = math.prod(axis.outputs for axis in layer.axes) * layer.outputs
    room = max(_MOST_BYTES_A_SAMPLE, _MOST_COPIES * (inputs + outputs) * 4)
    fits = layer.is_depthwise or _scratch_bytes(layer) <= room
    return bool(layer.axes) and slices <= _MOST_SLICES and fits


def outputs(x: jax.Array, kernel: jax.Array, layer: Convolution) -> jax.Array:
    if layer.is_depthwise:
        terms = map(jnp.multiply, taps(x, layer.axes), _tap_weights(kernel, layer))
        return apart(functools.reduce(jnp.add, terms).astype(layer.result))
    if layer.groups > 1:
        return _by_group(outputs, layer, x, _block_diagonal(kernel, layer))
    if tiling := best_tiling(layer):
        weights = winograd.weights(_as_stored(kernel, layer), layer.axes, tiling)
        summed = int(layer.outputs_first)
        return _in_blocks(
            lambda x: winograd.convolved(x, weights, summed, layer.axes, tiling, layer.result),
            layer,
            x,
        )
    if _narrows_sharply(layer):
        return input_gradient(x, _mirrored(kernel), layer.transposed)
    axes, live = _live_taps(layer.axes)
    weights, outputs_axis = _matrix(kernel[live], layer)

    def of_block(x: jax.Array) -> jax.Array:
        matrix, taps_axis = patch_matrix(x, axes)
        y = product(matrix, weights, (taps_axis, 1 - outputs_axis), layer.result)
        return y.reshape(len(x), *(axis.outputs for axis in axes), -1)

    return _in_blocks(of_block, layer, x)


def input_gradient(grad: jax.Array, kernel: jax.Array, layer: Convolution) -> jax.Array:
    """This is also a transposed convolution."""
    if layer.is_depthwise:
        factors = _tap_weights(kernel, layer)
        x = scattered(lambda tap, grad: grad * factors[tap], [grad], layer.axes)
        return apart(x.astype(layer.result))
    if layer.groups > 1:
        blocks = _block_diagonal(kernel.swapaxes(-1, -2), layer).swapaxes(-1, -2)
        return _by_group(input_gradient, layer, grad, blocks)
    if tiling := best_tiling(layer):
        weights = winograd.weights(_as_stored(kernel, layer), layer.axes, tiling, mirrored=True)
        axes, summed = layer.transposed.axes, int(not layer.outputs_first)
        return _in_blocks(
            lambda x: winograd.convolved(x, weights, summed, axes, tiling, layer.result),
            layer,
            grad,
        )
    # Gathering is faster than scattering, but needs a transposed copy of the kernel.
    is_large = grad.size > kernel.size and tap_count(layer.axes) > 1
    if is_large and not layer.has_stride and not _narrows_sharply(layer.transposed):
        return outputs(grad, _mirrored(kernel), layer.transposed)
    axes, live = _live_taps(layer.axes)
    weights, outputs_axis = _matrix(kernel[live], layer)

    def of_tap(tap: int, columns: jax.Array) -> jax.Array:
        return columns[..., tap, :].astype(jnp.float32)

    def of_block(grad: jax.Array) -> jax.Array:
        columns = product(_rows(grad), weights, (1, outputs_axis), layer.result)
        columns = columns.reshape(*grad.shape[:-1], -1, layer.inputs)
        return scattered(of_tap, [columns], axes).astype(layer.result)

    return _in_blocks(of_block, layer, grad)


def kernel_gradient(x: jax.Array, grad: jax.Array, layer: Convolution) -> jax.Array:
    if layer.groups > 1 and not layer.is_depthwise:
        return _grouped_kernel_gradient(x, grad, layer)
    if _narrows_sharply(layer) and not layer.is_depthwise:
        return _mirrored(kernel_gradient(grad, x, layer.transposed))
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

        def of_tiles(x: jax.Array, grad: jax.Array) -> jax.Array:
            tiles = winograd.tiles_of_both(x, grad, layer.axes, tiling)
            left, right = tiles[::-1] if layer.outputs_first else tiles
            return product(left, right, (0, 0), jnp.float32, batched=1)

        kernel = winograd.kernel_gradient(_in_blocks(of_tiles, layer, x, grad), layer.axes, tiling)
        return _as_stored(kernel, layer).astype(layer.result)
    axes, live = _live_taps(layer.axes)

    def of_block(x: jax.Array, grad: jax.Array) -> jax.Array:
        matrix, taps_axis = patch_matrix(x, axes)
        if layer.outputs_first:
            return product(_rows(grad), matrix, (0, 1 - taps_axis), jnp.float32)
        return product(matrix, _rows(grad), (1 - taps_axis, 0), jnp.float32)

    kernel = _in_blocks(of_block, layer, x, grad)
    shape = (*(axis.window for axis in axes), layer.inputs)
    if layer.outputs_first:
        kernel = jnp.moveaxis(kernel.reshape(-1, *shape), 0, -1)
    kernel = kernel.reshape(*shape, -1)
    dead = [(kept.start, window - kept.stop) for kept, window in zip(live, windows, strict=True)]
    return jnp.pad(kernel, [*dead, (0, 0), (0, 0)]).astype(layer.result)


def transposed_kernel_gradient(x: jax.Array, grad: jax.Array, layer: Convolution) -> jax.Array:
    """For a transposed convolution, whose outputs are the inputs of `layer`."""
    return jnp.flip(kernel_gradient(grad, x, layer), range(len(layer.axes)))


def best_tiling(layer: Convolution) -> Tiling | None:
    """The fastest form of Winograd's method, or None where it does not suit or does not pay."""
    axes, channels = layer.axes, layer.inputs + layer.outputs
    windows = {axis.window for axis in axes} - {1}
    if layer.exact or not windows or any(x.stride * x.dilation > 1 for x in axes):
        return None
    is_narrow, weights = layer.operands == jnp.bfloat16, layer.inputs * layer.outputs

    def cost(tiling: Tiling) -> float:
        tiles = layer.samples * math.prod(map(tiling.tiles, axes))
        share = 0.5 if tiling.dtype == jnp.bfloat16 else 1.0
        each = tiles * (weights * share + channels * _TRANSFORMING * math.sqrt(share))
        return math.prod(map(tiling.points, axes)) * (each + weights * _TRANSFORMING_WEIGHTS)

    tilings = [
        Tiling(tile, jnp.float32)
        for tile in (2, 3, 4)
        if tile + max(windows) - 1 <= winograd.MOST_POINTS
    ]
    if not tilings:
        return None
    # Any larger one would magnify bfloat16's rounding tenfold.
    if is_narrow and max(windows) <= 3 and min(layer.inputs, layer.outputs) >= _WIDE:
        tilings.append(Tiling(2, jnp.bfloat16))
    best = min(tilings, key=cost)
    gathered = layer.samples * math.prod(x.outputs * x.window for x in _live_taps(axes)[0])
    direct = gathered * (weights + layer.inputs * _GATHERING) * (0.5 if is_narrow else 1)
    pays = gathered * weights > _LEAST_MULTIPLICATIONS and cost(best) < _WORTHWHILE * direct
    return best if pays else None


def _tap_weights(kernel: jax.Array, layer: Convolution) -> list[jax.Array]:
    return list(kernel.reshape(-1, layer.groups).astype(jnp.float32))


def _narrows_sharply(layer: Convolution) -> bool:
    """Whether it is better to have a copy of the outputs for each tap than of the inputs."""
    slides = 1 < tap_count(layer.axes) <= _MOST_SLICES and not layer.has_stride
    return slides and 4 * layer.outputs <= layer.inputs and not best_tiling(layer)


def _as_stored(kernel: jax.Array, layer: Convolution) -> jax.Array:
    return kernel.swapaxes(-1, -2) if layer.outputs_first else kernel


def _matrix(kernel: jax.Array, layer: Convolution) -> tuple[jax.Array, int]:
    """The kernel as a matrix, and its axis that runs over the outputs."""
    if layer.outputs_first:
        return jnp.moveaxis(kernel, -1, 0).reshape(layer.outputs, -1), 0
    return _rows(kernel), 1


def _mirrored(kernel: jax.Array) -> jax.Array:
    return jnp.flip(kernel, range(kernel.ndim - 2)).swapaxes(-1, -2)


def _merging(layer: Convolution) -> int:
    """How many groups to treat as one, with zeros between them, so that the products are wide."""
    width = max(layer.inputs, layer.outputs) // layer.groups
    counts = [n for n in range(1, layer.groups + 1) if not layer.groups % n]
    return max(n for n in counts if n == 1 or n * width <= _MERGED_CHANNELS)


def _block_diagonal(kernel: jax.Array, layer: Convolution) -> jax.Array:
    """A kernel for each merged group."""
    merged, (*windows, rows, _) = _merging(layer), kernel.shape
    blocks = kernel.reshape(*windows, 1, rows, layer.groups // merged, merged, -1)
    blocks = jnp.moveaxis(blocks, -3, 0)
    blocks = jnp.where(np.eye(merged, dtype=bool)[:, None, :, None], blocks, 0)
    return blocks.reshape(len(blocks), *windows, merged * rows, -1)


def _by_group(
    form: Callable[..., jax.Array], layer: Convolution, x: jax.Array, others: jax.Array
) -> jax.Array:
    count = len(others)
    one = layer._replace(inputs=layer.inputs // count, outputs=layer.outputs // count, groups=1)
    results = jnp.moveaxis(
        lax.map(lambda pair: form(*pair, one), (_split(x, count), others)), 0, -2
    )
    return results.reshape(*results.shape[:-2], -1)


def _grouped_kernel_gradient(x: jax.Array, grad: jax.Array, layer: Convolution) -> jax.Array:
    merged = _merging(layer)
    blocks = _by_group(kernel_gradient, layer, x, _split(grad, layer.groups // merged))
    windows, rows = blocks.shape[:-2], layer.inputs // layer.groups
    blocks = blocks.reshape(*windows, merged, rows, layer.groups // merged, merged, -1)
    own = jnp.where(np.eye(merged, dtype=bool)[:, None, None, :, None], blocks, 0).sum(-5)
    return own.reshape(*windows, rows, -1)


def _split(x: jax.Array, count: int) -> jax.Array:
    return jnp.moveaxis(x.reshape(*x.shape[:-1], count, -1), -2, 0)


def _scratch_bytes(layer: Convolution) -> int:
    """For one sample."""
    if tiling := best_tiling(layer):
        places = math.prod(tiling.tiles(axis) * tiling.points(axis) for axis in layer.axes)
        return places * (layer.inputs + layer.outputs) * int(np.dtype(tiling.dtype).itemsize)
    if tap_count(layer.axes) == 1:
        return 0
    places = math.prod(axis.outputs * axis.window for axis in layer.axes)
    return places * layer.inputs * int(layer.operands.itemsize)


def _in_blocks(form: Callable[..., jax.Array], layer: Convolution, *maps: jax.Array) -> jax.Array:
    """A few samples at a time where the scratch space is large. Of two maps, it gives the sum."""
    each = _scratch_bytes(layer)
    weights = tap_count(layer.axes) * layer.inputs * layer.outputs
    count, limit = len(maps[0]), max(_BLOCK_BYTES, _BLOCK_BYTES_A_WEIGHT * weights)
    size = max((n for n in range(1, count + 1) if not count % n and n * each <= limit), default=1)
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
