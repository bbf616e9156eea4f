"""Pooling and its gradients as sums of slices. XLA's own loops over windows are not vectorised."""

import functools

import jax
import jax.numpy as jnp

from bspmpi.compiler.fusion import apart
from bspmpi.compiler.windows import Axes, scattered, taps


def window_maxima(x: jax.Array, axes: Axes) -> jax.Array:
    return apart(functools.reduce(jnp.maximum, taps(x, axes, -jnp.inf)))


def maxima_and_winners(x: jax.Array, axes: Axes) -> tuple[jax.Array, jax.Array]:
    """With the winning taps, the gradient needs neither `x` nor a scatter."""
    seen = taps(x, axes, -jnp.inf)
    largest = functools.reduce(jnp.maximum, seen)
    winners = jnp.zeros(largest.shape, jnp.int8)
    for tap in reversed(range(len(seen))):  # Of equal values the first wins, as in lax.
        winners = jnp.where(seen[tap] == largest, jnp.int8(tap), winners)
    return apart((largest, winners))


def to_winners(grad: jax.Array, winners: jax.Array, axes: Axes) -> jax.Array:
    def if_won(tap: int, grad: jax.Array, winners: jax.Array) -> jax.Array:
        return jnp.where(winners == tap, grad, 0)

    return apart(scattered(if_won, [grad, winners], axes))


def window_sums(x: jax.Array, axes: Axes) -> jax.Array:
    return apart(functools.reduce(jnp.add, taps(x, axes)))


def to_whole_windows(grad: jax.Array, axes: Axes) -> jax.Array:
    return apart(scattered(lambda _, grad: grad, [grad], axes))
