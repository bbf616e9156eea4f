"""Sliding windows over NHWC maps, as strided slices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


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


def as_floats(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Weights take the inputs' type, which must therefore be no integer."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(weights.dtype)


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
