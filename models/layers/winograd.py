"""3x3 convolution in a quarter of the multiplications: Lavin and Gray 2016, F(m x m, 3 x 3).

Each transform is one matrix product over whole tiles, which XLA runs far faster than the
paper's chains of additions.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bspmpi.models.layers.windows import Axis, taps

_POINTS = (0, 1, -1, 2, -0.5)  # and infinity. With these the error stays near 1e-5.
_TILES = (3, 4)
# Measured: what a tile's transforms cost, as output channels, and the weights', as tiles.
_TILE_OVERHEAD, _WEIGHT_OVERHEAD = 96, 48
_WORTHWHILE = 0.85
_LEAST_MULTIPLICATIONS = 1.5e8  # Below this, compiling it takes longer than it saves.


def best_tile(shape: tuple[int, ...], outputs: int) -> int | None:
    """The fastest size of output tile for an NHWC map, or None if direct convolution wins."""
    samples, height, width, inputs = shape

    def cost(tile: int) -> int:
        tiles = samples * -(-height // tile) * -(-width // tile)
        products = (tiles + _WEIGHT_OVERHEAD) * inputs * outputs
        return (tile + 2) ** 2 * (products + tiles * _TILE_OVERHEAD * (inputs + outputs) // 2)

    tile = min(_TILES, key=cost)
    direct = 9 * samples * height * width * inputs * outputs
    return tile if direct > _LEAST_MULTIPLICATIONS and cost(tile) < _WORTHWHILE * direct else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def winograd(x: jax.Array, kernel: jax.Array, tile: int) -> jax.Array:
    """With stride 1 and a padding of 1."""
    return _forward(x, kernel, tile)[0]


def _forward(x: jax.Array, kernel: jax.Array, tile: int) -> tuple[jax.Array, Any]:
    of_outputs, of_kernel, of_inputs = _transforms(tile)
    input_tiles = _mixed(of_inputs, _tiles(x, tile, window=tile + 2, padding=1))
    products = input_tiles @ _mixed(of_kernel, kernel.reshape(9, *kernel.shape[2:]))
    samples, height, width, _ = x.shape
    rows, columns = -(-height // tile), -(-width // tile)
    tiles = _mixed(of_outputs.T, products).reshape(tile, tile, samples, rows, columns, -1)
    y = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(samples, rows * tile, columns * tile, -1)
    return y[:, :height, :width], (input_tiles, kernel)


def _backward(tile: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    input_tiles, kernel = saved
    of_outputs, of_kernel, _ = _transforms(tile)
    x_grad, _ = _forward(grad, kernel[::-1, ::-1].swapaxes(2, 3), tile)
    products_grad = _mixed(of_outputs, _tiles(grad, tile, window=tile, padding=0))
    by_place = lax.dot_general(input_tiles, products_grad, (((1,), (1,)), ((0,), (0,))))
    return x_grad, _mixed(of_kernel.T, by_place).reshape(kernel.shape)


winograd.defvjp(_forward, _backward)


def _tiles(x: jax.Array, tile: int, window: int, padding: int) -> jax.Array:
    """Places in a tile, by tiles, by channels."""
    rows, columns = (Axis(n, window, tile, padding, -(-n // tile)) for n in x.shape[1:3])
    return jnp.stack(taps(x, rows, columns, fill=0)).reshape(window**2, -1, x.shape[3])


def _mixed(matrix: Any, stack: jax.Array) -> jax.Array:
    mixed: jax.Array = jnp.asarray(matrix) @ stack.reshape(len(stack), -1)
    return mixed.reshape(len(matrix), *stack.shape[1:])


@functools.cache
def _transforms(tile: int) -> list[Any]:
    """Toom-Cook's matrices for outputs, kernels and inputs, each for both axes at once."""

    def evaluating(terms: int) -> Any:
        powers = np.vander(_POINTS[: tile + 1], terms, increasing=True)
        return np.vstack([powers, np.eye(terms)[-1]])

    along_one_axis = evaluating(tile), evaluating(3), np.linalg.inv(evaluating(tile + 2)).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in along_one_axis]
