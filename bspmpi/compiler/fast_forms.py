"""Convolutions, matrix products and pooling in the forms that XLA runs fastest on CPUs."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SMALL_MAP_PIXELS = 9
_FEW_CHANNELS, _SHORT_PATCH = 16, 75
_FEW_ROWS = 64
_MANY_ROWS = 512
_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity. With these the error stays near 1e-5.
_TILES = (3, 4)
# Measured: what a tile's transforms cost, as output channels, and the weights', as tiles.
_TILE_OVERHEAD, _WEIGHT_OVERHEAD = 64, 48
_WORTHWHILE = 0.9
_LEAST_MULTIPLICATIONS = 1.5e8  # Below this, compiling it takes longer than it saves.

_LARGEST_UNROLLED_WINDOW = 4


class Axis(NamedTuple):
    """How a window slides along the height or the width."""

    length: int
    window: int
    stride: int
    before: int  # padding
    outputs: int

    @classmethod
    def padded(cls, length: int, window: int, stride: int, padding: int) -> "Axis":
        outputs = (length + 2 * padding - window) // stride + 1
        if outputs < 1:
            raise ValueError(f"a window of {window} does not fit a map of {length} pixels")
        return cls(length, window, stride, padding, outputs)

    @property
    def span(self) -> int:
        """From a tap's first position to just past its last."""
        return (self.outputs - 1) * self.stride + 1

    @property
    def after(self) -> int:
        """Negative where no window reaches the last pixels."""
        return self.span - 1 + self.window - self.length - self.before

    def slices(self, padded: jax.Array, axis: int) -> list[jax.Array]:
        """For each place in the window, what it sees at every output position."""
        return [
            lax.slice_in_dim(padded, tap, tap + self.span, self.stride, axis)
            for tap in range(self.window)
        ]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def taps(x: jax.Array, rows: Axis, columns: Axis, fill: float) -> list[jax.Array]:
    """For each place in the window, row by row, what it sees at every output position."""
    strips = rows.slices(with_margins(x, rows, columns, fill), 1)
    return [tap for strip in strips for tap in columns.slices(strip, 2)]


def patches(x: jax.Array, rows: Axis, columns: Axis) -> jax.Array:
    """The taps side by side. Stride 1 goes an axis at a time, which copies longer runs."""
    if rows.stride > 1:
        return jnp.concatenate(taps(x, rows, columns, fill=0), axis=-1)
    strips = jnp.concatenate(columns.slices(with_margins(x, rows, columns, fill=0), 2), axis=-1)
    return jnp.concatenate(rows.slices(strips, 1), axis=-1)


def with_margins(x: jax.Array, rows: Axis, columns: Axis, fill: float) -> jax.Array:
    margins = [(0, 0, 0), *((axis.before, axis.after, 0) for axis in (rows, columns)), (0, 0, 0)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), margins)


def conv(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: int = 0) -> jax.Array:
    """An NHWC map with an HWIO kernel, and `padding` zeros on each side."""
    rows, columns = (
        Axis.padded(x.shape[1 + axis], kernel.shape[axis], stride, padding) for axis in (0, 1)
    )
    if on_cpu():
        size = len(kernel)
        suits = (kernel.shape[1], stride, padding, x.dtype) == (size, 1, size // 2, jnp.float32)
        if suits and size in (3, 5) and (tile := best_tile(x.shape, size, kernel.shape[3])):
            fast: jax.Array = winograd(x, kernel, tile)
            return fast
        (rows, live_rows), (columns, live_columns) = _live_taps(rows), _live_taps(columns)
        kernel = kernel[live_rows, live_columns]
        if _gathers_well(rows, columns, x.shape[3]):
            return matmul(patches(x, rows, columns), kernel.reshape(-1, kernel.shape[-1]))
    margins = [(axis.before, max(axis.after, 0)) for axis in (rows, columns)]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), margins, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _gathers_well(rows: Axis, columns: Axis, channels: int) -> bool:
    """Whether a product with the gathered patches beats XLA's own convolution, as measured."""
    if rows.window * columns.window == 1:
        return True
    if channels < _FEW_CHANNELS:
        return rows.stride == 1 and rows.window * columns.window * channels <= _SHORT_PATCH
    return rows.stride > 1 or rows.outputs * columns.outputs <= _SMALL_MAP_PIXELS


def _live_taps(axis: Axis) -> tuple[Axis, slice]:
    """Drops the taps that see only padding: on a 1x1 map, all but the centre."""
    first = max(0, axis.before - (axis.span - 1))
    stop = min(axis.window, axis.before + axis.length)
    if first >= stop:
        return axis, slice(None)
    return axis._replace(window=stop - first, before=axis.before - first), slice(first, stop)


def matmul(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`x @ weights`, over the last axis of `x`. Its gradients never transpose a large array."""
    if not on_cpu():
        return x @ weights
    product: jax.Array = _product(x.reshape(-1, x.shape[-1]), weights)
    return product.reshape(*x.shape[:-1], weights.shape[1])


@jax.custom_vjp
def _product(x: jax.Array, weights: jax.Array) -> jax.Array:
    return x @ weights


def _product_backward(
    saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weights = saved
    (rows, inputs), outputs = x.shape, weights.shape[1]
    # The barriers stop XLA from folding these small transposes back into the products.
    if rows <= _FEW_ROWS:
        x_grad = lax.optimization_barrier(weights @ lax.optimization_barrier(grad.T)).T
    else:
        x_grad = _contract(grad, weights, axis=1)
    if rows >= _MANY_ROWS and inputs > outputs:  # A wide result is faster than a tall one.
        return x_grad, lax.optimization_barrier(_contract(grad, x, axis=0)).T
    return x_grad, _contract(x, grad, axis=0)


def _contract(left: jax.Array, right: jax.Array, axis: int) -> jax.Array:
    return lax.dot_general(left, right, (((axis,), (axis,)), ((), ())))


_product.defvjp(lambda x, weights: (x @ weights, (x, weights)), _product_backward)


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
    """3x3 and 5x5 convolution in a quarter of the multiplications (Lavin and Gray 2016).

    The stride is 1, and the padding keeps the map's size. XLA runs the transforms far faster as
    products with whole matrices than as the paper's chains of additions. A tile's places run column
    by column.
    """
    size = len(kernel)
    return _convolved(_tiles(x, tile, size, overlapping=True), kernel, tile, x.shape)


def _winograd_backward(tile: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Both gradients come from the same tiles of `grad`, so only the small `x` has to be kept."""
    x, kernel = saved
    size = len(kernel)
    grad_tiles = _tiles(grad, tile, size, overlapping=True)
    x_grad = _convolved(grad_tiles, kernel[::-1, ::-1].swapaxes(2, 3), tile, x.shape)
    x_tiles = _tiles(x, tile, size, overlapping=False)
    by_place = lax.dot_general(x_tiles, grad_tiles, (((1,), (1,)), ((0,), (0,))))
    of_kernel = _evaluating(size, tile + size - 1)[:, ::-1]
    return x_grad, _mixed(_both_axes(of_kernel).T, by_place).reshape(kernel.shape)


winograd.defvjp(
    lambda x, kernel, tile: (winograd(x, kernel, tile), (x, kernel)), _winograd_backward
)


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


def max_pool(x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
    """It remembers each window's winner, so that its gradient needs no scatter."""
    pooled: jax.Array
    if on_cpu() and size <= _LARGEST_UNROLLED_WINDOW:
        pooled = _pool(x, *(Axis.padded(length, size, stride, padding) for length in x.shape[1:3]))
    else:
        pooled = nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)
    return pooled


def _pool_forward(x: jax.Array, rows: Axis, columns: Axis) -> tuple[jax.Array, jax.Array]:
    # The barriers keep XLA from redoing the neighbouring layers' work once for each tap.
    seen = taps(lax.optimization_barrier(x), rows, columns, fill=-jnp.inf)
    largest = functools.reduce(jnp.maximum, seen)
    winner = jnp.zeros(largest.shape, jnp.int8)
    for tap in reversed(range(len(seen))):  # Of equal values the first wins, as in lax.
        winner = jnp.where(seen[tap] == largest, jnp.int8(tap), winner)
    largest, winner = lax.optimization_barrier((largest, winner))
    return largest, winner


def _pool_backward(
    rows: Axis, columns: Axis, winner: jax.Array, grad: jax.Array
) -> tuple[jax.Array]:
    """Pixels a stride apart are met by the same taps, so each such grid is a sum of slices."""
    stride = rows.stride
    height, width = (-(-axis.length // stride) for axis in (rows, columns))
    margin = -(-rows.window // stride)
    margins = [(0, 0), *[(margin, margin + rows.before)] * 2, (0, 0)]
    grad, winner = lax.optimization_barrier([jnp.pad(part, margins) for part in (grad, winner)])

    def meeting(axis: Axis, phase: int) -> list[tuple[int, int]]:
        """The taps that meet this phase, and the first output that each does so for."""
        shifts = [divmod(phase + axis.before - tap, stride) for tap in range(axis.window)]
        return [(tap, margin + shift) for tap, (shift, rest) in enumerate(shifts) if rest == 0]

    def grid(row_phase: int, column_phase: int) -> jax.Array:
        total = jnp.zeros((grad.shape[0], height, width, grad.shape[3]), grad.dtype)
        for row, top in meeting(rows, row_phase):
            for column, left in meeting(columns, column_phase):
                outputs = (slice(None), slice(top, top + height), slice(left, left + width))
                won = winner[outputs] == row * columns.window + column
                total += jnp.where(won, grad[outputs], 0)
        return total

    phases = range(stride)
    woven = jnp.stack([jnp.stack([grid(r, c) for c in phases], axis=3) for r in phases], axis=2)
    woven = woven.reshape(grad.shape[0], height * stride, width * stride, grad.shape[3])
    return (lax.optimization_barrier(woven[:, : rows.length, : columns.length]),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _pool(x: jax.Array, rows: Axis, columns: Axis) -> jax.Array:
    return functools.reduce(jnp.maximum, taps(lax.optimization_barrier(x), rows, columns, -jnp.inf))


_pool.defvjp(_pool_forward, _pool_backward)
