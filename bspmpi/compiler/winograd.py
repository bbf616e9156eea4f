"""Convolution of stride 1 in a fraction of the multiplications (Lavin and Gray 2016).

The map is cut into tiles. Tiles and kernel are evaluated at a few points, one matrix product a
point mixes the channels, and the outputs are interpolated. Each transform goes an axis at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bspmpi.compiler.fusion import apart
from bspmpi.compiler.products import product
from bspmpi.compiler.windows import Axes, Axis, padded

_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity. With these the error stays near 1e-5.


class Tiling(NamedTuple):
    tile: int  # outputs along each axis
    dtype: Any  # of the products' operands

    def along(self, axis: Axis) -> int:
        return self.tile if axis.window > 1 else 1

    def tiles(self, axis: Axis) -> int:
        return -(-axis.outputs // self.along(axis))

    def points(self, axis: Axis) -> int:
        return self.along(axis) + axis.window - 1


def convolver(
    kernel: jax.Array, axes: Axes, tiling: Tiling, dtype: Any, backward: bool
) -> Callable[[jax.Array], jax.Array]:
    """From inputs to outputs, or `backward` from the outputs' gradient to the inputs'."""
    matrix = _of_kernel(axes, tiling)
    if backward:
        axes, matrix = _transposed(axes), matrix[:, ::-1]
    weights = matrix @ kernel.reshape(matrix.shape[1], -1).astype(jnp.float32)
    weights = weights.astype(tiling.dtype).reshape(-1, *kernel.shape[-2:])

    def convolved(x: jax.Array) -> jax.Array:
        tiles = _overlapping_tiles(x, axes, tiling)
        y = product(tiles, weights, (1, int(backward)), tiling.dtype, batched=1)
        y = y.reshape(*map(tiling.points, axes[::-1]), len(x), *map(tiling.tiles, axes), -1)
        for done, axis in enumerate(axes[::-1]):
            place = y.ndim - 2 - done  # just after this axis's tiles, once its points have gone
            interpolating = _evaluating(tiling.along(axis), tiling.points(axis)).T
            y = _combined(interpolating, list(apart(y) if done else y), place)
            y = y.reshape(*y.shape[: place - 1], -1, *y.shape[place + 1 :])
        return apart(y.astype(dtype))[:, *(slice(axis.outputs) for axis in axes)]

    return convolved


def sums_by_point(x: jax.Array, grad: jax.Array, axes: Axes, tiling: Tiling) -> jax.Array:
    """These take the same tiles of `grad` as the inputs' gradient does, so XLA makes them once."""
    axes, sizes = _transposed(axes), list(map(tiling.along, axes))
    adjacent = [Axis(a.outputs, tiling.tiles(a), n, n) for a, n in zip(axes, sizes, strict=True)]
    matrices = list(map(_evaluating, sizes, map(tiling.points, axes)))
    x_tiles = _tiles(x, tuple(adjacent), matrices, tiling.dtype)
    return product(x_tiles, _overlapping_tiles(grad, axes, tiling), (0, 0), jnp.float32, batched=1)


def kernel_gradient(sums: jax.Array, axes: Axes, tiling: Tiling) -> jax.Array:
    """A row for each tap, from `sums_by_point`."""
    return jnp.matmul(_of_kernel(axes, tiling)[:, ::-1].T, sums.reshape(len(sums), -1))


def _transposed(axes: Axes) -> Axes:
    """For the convolution with the mirrored kernel that gives the inputs' gradient."""
    return tuple(Axis(x.outputs, x.length, x.window, 1, x.window - 1 - x.before) for x in axes)


def _overlapping_tiles(x: jax.Array, axes: Axes, tiling: Tiling) -> jax.Array:
    def overlapping(axis: Axis) -> Axis:
        return axis._replace(
            outputs=tiling.tiles(axis), window=tiling.points(axis), stride=tiling.along(axis)
        )

    matrices = [np.linalg.inv(_evaluating(n, n)).T for n in map(tiling.points, axes)]
    return _tiles(x, tuple(map(overlapping, axes)), matrices, tiling.dtype)


def _tiles(x: jax.Array, axes: Axes, matrices: Sequence[Any], dtype: Any) -> jax.Array:
    """Points, by tiles, by channels. The points of the last axis vary the slowest."""
    x = padded(x, axes)
    for done, (axis, matrix) in enumerate(zip(axes, matrices, strict=True)):
        x = apart(x) if done else x
        x = _combined(matrix, axis.slices(x, 2 * done + 1), 0)
    return x.astype(dtype).reshape(math.prod(x.shape[: len(axes)]), -1, x.shape[-1])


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
    matrix = np.ones((1, 1))
    for axis in axes:
        own = _evaluating(axis.window, tiling.points(axis))
        matrix = np.einsum("ia,jb->jiab", matrix, own).reshape(len(matrix) * len(own), -1)
    return matrix.astype(np.float32)


def _evaluating(terms: int, points: int) -> Any:
    """Toom-Cook's matrix, from a polynomial's terms to its values at the points."""
    powers = np.vander(_POINTS[: points - 1], terms, increasing=True)
    return np.vstack([powers, np.eye(terms)[-1]])
