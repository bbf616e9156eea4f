"""3x3 and 5x5 convolution in a quarter of the multiplications: Lavin and Gray 2016.

XLA runs the transforms far faster as products with whole matrices than as the paper's chains of
additions. A tile's places run column by column.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bspmpi.models.layers.windows import Axis, with_margins

_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity. With these the error stays near 1e-5.
_TILES = (3, 4)
# Measured: what a tile's transforms cost, as output channels, and the weights', as tiles.
_TILE_OVERHEAD, _WEIGHT_OVERHEAD = 64, 48
_WORTHWHILE = 0.9
_LEAST_MULTIPLICATIONS = 1.5e8  # Below this, compiling it takes longer than it saves.


def best_tile(shape: tuple[int, ...], size: int, outputs: int) -> int | None:
    """The fastest size of output tile for an NHWC map, or None if direct convolution wins."""
    samples, height, width, inputs = shape

    def cost(tile: int) -> int:
        tiles = samples * -(-height // tile) * -(-width // tile)
        products = (tiles + _WEIGHT_OVERHEAD) * inputs * outputs
        transforms = tiles * _TILE_OVERHEAD * (inputs + outputs) // 2
        return (tile + size - 1) ** 2 * (products + transforms)

    tile = min(_TILES, key=cost)
    direct = size**2 * samples * height * width * inputs * outputs
    return tile if direct > _LEAST_MULTIPLICATIONS and cost(tile) < _WORTHWHILE * direct else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def winograd(x: jax.Array, kernel: jax.Array, tile: int) -> jax.Array:
    """With stride 1, and the padding that keeps the map's size."""
    size = len(kernel)
    return _convolved(_tiles(x, tile, size, overlapping=True), kernel, tile, x.shape)


def _backward(tile: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both gradients come from the same tiles of `grad`, so only the small `x` has to be kept."""
    x, kernel = saved
    size = len(kernel)
    grad_tiles = _tiles(grad, tile, size, overlapping=True)
    x_grad = _convolved(grad_tiles, kernel[::-1, ::-1].swapaxes(2, 3), tile, x.shape)
    x_tiles = _tiles(x, tile, size, overlapping=False)
    by_place = lax.dot_general(x_tiles, grad_tiles, (((1,), (1,)), ((0,), (0,))))
    of_kernel = _evaluating(size, tile + size - 1)[:, ::-1]
    return x_grad, _mixed(_both_axes(of_kernel).T, by_place).reshape(kernel.shape)


winograd.defvjp(lambda x, kernel, tile: (winograd(x, kernel, tile), (x, kernel)), _backward)


def _convolved(tiles: jax.Array, kernel: jax.Array, tile: int, shape: Any) -> jax.Array:
    (samples, height, width, _), size = shape, len(kernel)
    rows, columns = -(-height // tile), -(-width // tile)
    of_kernel, of_outputs = (_both_axes(_evaluating(n, tile + size - 1)) for n in (size, tile))
    y = _mixed(of_outputs.T, tiles @ _mixed(of_kernel, kernel.reshape(-1, *kernel.shape[2:])))
    y = y.reshape(tile, tile, samples, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(samples, rows * tile, columns * tile, -1)[:, :height, :width]


def _tiles(x: jax.Array, tile: int, size: int, overlapping: bool) -> jax.Array:
    """Transformed tiles: places, by tiles, by channels.

    One axis at a time takes a third of the slices and a fraction of the arithmetic.
    """
    points = tile + size - 1
    window, padding = (points, size // 2) if overlapping else (tile, 0)
    matrix = _evaluating(window, points)
    matrix = np.linalg.inv(matrix).T if overlapping else matrix
    rows, columns = (Axis(n, window, tile, padding, -(-n // tile)) for n in x.shape[1:3])
    strips = rows.slices(with_margins(x, rows, columns, fill=0), 1)
    factors = matrix.T.astype(np.float32).reshape(window, -1, 1, 1, 1, 1)
    half = sum(map(jnp.multiply, factors, strips), jnp.zeros(()))
    return _mixed(matrix, jnp.stack(columns.slices(half, 3))).reshape(points**2, -1, x.shape[3])


def _mixed(matrix: Any, stack: jax.Array) -> jax.Array:
    mixed: jax.Array = jnp.asarray(matrix, stack.dtype) @ stack.reshape(len(stack), -1)
    return mixed.reshape(len(matrix), *stack.shape[1:])


def _evaluating(terms: int, points: int) -> Any:
    """Toom-Cook's matrix, from a polynomial's terms to its values at the points."""
    powers = np.vander(_POINTS[: points - 1], terms, increasing=True)
    return np.vstack([powers, np.eye(terms)[-1]])


def _both_axes(matrix: Any) -> Any:
    """From values row by row, to places column by column."""
    return np.einsum("ia,jb->jiab", matrix, matrix).reshape(len(matrix) ** 2, -1)
