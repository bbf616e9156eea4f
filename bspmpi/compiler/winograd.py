"""Convolution of stride 1 in a fraction of the multiplications (Lavin and Gray 2016).

The map is cut into tiles. Tiles and kernel are evaluated at a few points, one matrix product a
point mixes the channels, and the outputs are interpolated. Each transform goes an axis at a time.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.compiler.fusion import apart
from bspmpi.compiler.products import product
from bspmpi.compiler.windows import Axes, Axis, padded

_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity. With these the error stays near 1e-5.

MOST_POINTS = len(_POINTS) + 1


class Tiling(NamedTuple):
    tile: int  # outputs along each axis
    dtype: Any  # of the products' operands

    def along(self, axis: Axis) -> int:
        return self.tile if axis.window > 1 else 1

    def tiles(self, axis: Axis) -> int:
        return -(-axis.outputs // self.along(axis))

    def points(self, axis: Axis) -> int:
        return self.along(axis) + axis.window - 1


def weights(kernel: jax.Array, axes: Axes, tiling: Tiling, mirrored: bool = False) -> jax.Array:
    """The kernel's matrix at each point."""
    matrix = _of_kernel(axes, tiling)[:, :: -1 if mirrored else 1]
    values = jnp.matmul(matrix, kernel.reshape(matrix.shape[1], -1).astype(jnp.float32))
    return values.astype(tiling.dtype).reshape(-1, *kernel.shape[-2:])


def convolved(
    x: jax.Array, weights: jax.Array, summed: int, axes: Axes, tiling: Tiling, dtype: Any
) -> jax.Array:
    """`summed` is the axis of the weights' matrices that runs over the channels of `x`."""
    y = product(_overlapping_tiles(x, axes, tiling), weights, (1, summed), tiling.dtype, batched=1)
    shape = [len(x)]
    for place, axis in enumerate(axes):
        later = math.prod(map(tiling.points, axes[place + 1 :]))
        if axis.window > 1:
            rows = later * math.prod(shape) * tiling.tiles(axis)
            by_point = list(apart(y).reshape(tiling.points(axis), rows, -1))
            y = _combined(_evaluating(tiling.tile, tiling.points(axis)).T, by_point, 1)
        shape.append(tiling.tiles(axis) * tiling.along(axis))
    y = apart(y.astype(dtype)).reshape(*shape, -1)
    return y[:, *(slice(axis.outputs) for axis in axes)]


def tiles_of_both(x: jax.Array, grad: jax.Array, axes: Axes, tiling: Tiling) -> list[jax.Array]:
    """For the kernel's gradient. The inputs' gradient has the same tiles of `grad`."""
    axes, sizes = tuple(axis.transposed for axis in axes), list(map(tiling.along, axes))
    adjacent = [Axis(a.outputs, tiling.tiles(a), n, n) for a, n in zip(axes, sizes, strict=True)]
    matrices = list(map(_evaluating, sizes, map(tiling.points, axes)))
    return [
        _tiles(x, tuple(adjacent), matrices, tiling.dtype),
        _overlapping_tiles(grad, axes, tiling),
    ]


def kernel_gradient(by_point: jax.Array, axes: Axes, tiling: Tiling) -> jax.Array:
    """From the products of `tiles_of_both`, summed over the tiles."""
    rows = jnp.matmul(_of_kernel(axes, tiling)[:, ::-1].T, by_point.reshape(len(by_point), -1))
    return rows.reshape(*(axis.window for axis in axes), *by_point.shape[1:])


def _overlapping_tiles(x: jax.Array, axes: Axes, tiling: Tiling) -> jax.Array:
    def overlapping(axis: Axis) -> Axis:
        return axis._replace(
            outputs=tiling.tiles(axis), window=tiling.points(axis), stride=tiling.along(axis)
        )

    matrices = [np.linalg.inv(_evaluating(n, n)).T for n in map(tiling.points, axes)]
    return _tiles(x, tuple(map(overlapping, axes)), matrices, tiling.dtype)


def _tiles(x: jax.Array, axes: Axes, matrices: Sequence[Any], dtype: Any) -> jax.Array:
    """Points, by tiles, by channels. The last axis goes first, while the array is smallest."""
    x, channels = padded(x, axes), x.shape[-1]
    run = channels
    for axis, matrix in zip(axes[::-1], matrices[::-1], strict=True):
        if len(matrix) > 1:
            x = apart(x).reshape(-1, axis.length + axis.before + axis.after, run)
            x = _combined(matrix, axis.slices(x, 1), 0)
        run *= axis.outputs
    return apart(x.astype(dtype)).reshape(math.prod(map(len, matrices)), -1, channels)


def _combined(matrix: Any, parts: Sequence[jax.Array], place: int) -> jax.Array:
    """The matrix times the stack of parts, with its rows along a new axis at `place`."""
    shape = (-1, *[1] * (parts[0].ndim - place))
    terms = [
        column.reshape(shape) * jnp.expand_dims(part.astype(jnp.float32), place)
        for column, part in zip(matrix.T.astype(np.float32), parts, strict=True)
    ]
    return sum(terms[1:], terms[0])  # type: ignore[no-any-return]


def _of_kernel(axes: Axes, tiling: Tiling) -> Any:
    """From the taps, row by row, to the points in the tiles' order."""
    matrices = [_evaluating(axis.window, tiling.points(axis)) for axis in axes]
    return functools.reduce(np.kron, matrices).astype(np.float32)


def _evaluating(terms: int, points: int) -> Any:
    """Toom-Cook's matrix, from a polynomial's terms to its values at the points."""
    powers = np.vander(_POINTS[: points - 1], terms, increasing=True)
    return np.vstack([powers, np.eye(terms)[-1]])
