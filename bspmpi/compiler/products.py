"""Matrix products in the forms that XLA's CPU kernels run without copying an operand."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.compiler.fusion import apart
from bspmpi.compiler.xla import IS_OLD_XLA

_FEW_ROWS = 64


def product(
    left: jax.Array, right: jax.Array, axes: tuple[int, int], dtype: Any, batched: int = 0
) -> jax.Array:
    """Of two matrices, or stacks of them. `axes` says which axis of each matrix is summed over.

    Older XLA has fast kernels only for a left side whose last axis is summed over, and uses
    bfloat16 instructions only for a float32 result.
    """
    rows, columns = left.shape[batched + 1 - axes[0]], right.shape[batched + 1 - axes[1]]
    is_narrow = left.dtype == jnp.bfloat16
    if IS_OLD_XLA and axes[0] == 0:
        if columns < rows:
            turned = product(
                _by_rows(right.mT) if axes[1] == 0 else right, left, (1, 0), dtype, batched
            )
            return apart(turned).mT
        left, axes = _by_rows(left.mT), (1, axes[1])
    if axes == (1, 1) and rows <= _FEW_ROWS < columns and not (batched or is_narrow):
        return apart(product(right, _by_rows(left.mT), (1, 0), dtype)).T

    stacked = tuple(range(batched))
    dimensions = ((batched + axes[0],), (batched + axes[1],)), (stacked, stacked)
    if not is_narrow:
        return lax.dot_general(left, right, dimensions).astype(dtype)
    left, right, result = _by_rows(left), _by_rows(right), jnp.float32 if IS_OLD_XLA else dtype
    return apart(lax.dot_general(left, right, dimensions, None, result)).astype(dtype)


def _by_rows(x: jax.Array) -> jax.Array:
    """Stored row by row. XLA would fold a transpose into the product, and lose its fast kernel."""
    return apart(x.ravel()).reshape(x.shape)


def general_product(
    left: jax.Array, right: jax.Array, dimensions: Any, order: tuple[int, ...], dtype: Any
) -> jax.Array:
    """`lax.dot_general`, with the result's axes then transposed into `order`."""
    summed, stacked = dimensions
    sides = [_as_matrices(*side) for side in zip((left, right), summed, stacked, strict=True)]
    count, stack = len(stacked[0]), [left.shape[axis] for axis in stacked[0]]
    first_of_right = count + len(sides[0][2])
    labels = [range(count, first_of_right), range(first_of_right, len(order))]
    if order and order[-1] in labels[0] and labels[1]:  # As for a weight's gradient.
        sides, labels = sides[::-1], labels[::-1]
    (left, left_axis, rows), (right, right_axis, columns) = sides
    result = product(left, right, (left_axis, right_axis), dtype, min(count, 1))
    present = [*range(count), *labels[0], *labels[1]]
    result = result.reshape(*stack, *rows, *columns)
    return result.transpose([present.index(label) for label in order])


def _as_matrices(
    x: jax.Array, summed: Sequence[int], stacked: Sequence[int]
) -> tuple[jax.Array, int, list[int]]:
    """A stack of matrices, the axis of theirs that is summed, and the shape of the other one."""
    kept = [axis for axis in range(x.ndim) if axis not in (*summed, *stacked)]
    is_last = not kept or max(summed) > max(kept)
    groups = (kept, summed) if is_last else (summed, kept)
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    matrices = x.transpose(*stacked, *groups[0], *groups[1])
    matrices = matrices.reshape(-1, *sizes) if stacked else matrices.reshape(sizes)
    return matrices, int(is_last), [x.shape[axis] for axis in kept]
