"""Max-pooling that remembers each window's winner, so that its gradient needs no scatter."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.compiler.convolution import Axis, on_cpu, taps

_LARGEST_UNROLLED_WINDOW = 4


def max_pool(x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
    pooled: jax.Array
    if on_cpu() and size <= _LARGEST_UNROLLED_WINDOW:
        pooled = _pool(x, *(Axis.padded(length, size, stride, padding) for length in x.shape[1:3]))
    else:
        pooled = nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)
    return pooled


def _forward(x: jax.Array, rows: Axis, columns: Axis) -> tuple[jax.Array, jax.Array]:
    # The barriers keep XLA from redoing the neighbouring layers' work once for each tap.
    seen = taps(lax.optimization_barrier(x), rows, columns, fill=-jnp.inf)
    largest = functools.reduce(jnp.maximum, seen)
    winner = jnp.zeros(largest.shape, jnp.int8)
    for tap in reversed(range(len(seen))):  # Of equal values the first wins, as in lax.
        winner = jnp.where(seen[tap] == largest, jnp.int8(tap), winner)
    largest, winner = lax.optimization_barrier((largest, winner))
    return largest, winner


def _backward(rows: Axis, columns: Axis, winner: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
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


_pool.defvjp(_forward, _backward)
