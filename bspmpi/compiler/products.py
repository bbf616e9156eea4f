"""Matrix products in the forms that XLA's CPU kernels run without copying an operand."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.compiler.fusion import apart

_FEW_ROWS = 64
_MANY_ROWS = 512
# Older XLA runs a product on its fast kernels only if the left side's rows are contiguous, and
# on bfloat16 instructions only if the result is float32.
_OLD_KERNELS = jax.__version_info__ < (0, 12)


def product(
    left: jax.Array, right: jax.Array, axes: tuple[int, int], dtype: Any, batched: int = 0
) -> jax.Array:
    """Of two matrices, or stacks of them. `axes` says which axis of each matrix is summed over."""
    (summed, rows), (_, columns) = (
        (x.shape[batched + axis], x.shape[batched + 1 - axis])
        for x, axis in zip((left, right), axes, strict=True)
    )
    # The barriers stop XLA from folding these small transposes back into the products.
    if not batched and axes == (1, 1) and rows <= _FEW_ROWS < columns and left.dtype == jnp.float32:
        turned = _dot(right, apart(left.T), (1, 0), dtype, 0)
        return apart(turned).T
    if _OLD_KERNELS and not batched and axes == (0, 0) and summed >= _MANY_ROWS and rows > columns:
        return apart(_dot(right, left, axes, dtype, 0)).T
    return _dot(left, right, axes, dtype, batched)


def _dot(
    left: jax.Array, right: jax.Array, axes: tuple[int, int], dtype: Any, batched: int
) -> jax.Array:
    stacked = tuple(range(batched))
    dimensions = ((batched + axes[0],), (batched + axes[1],)), (stacked, stacked)
    if _OLD_KERNELS and axes[0] == 0:
        left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    if left.dtype == jnp.float32:
        return lax.dot_general(left, right, dimensions).astype(dtype)
    # If XLA folded a transpose into it, it could find itself with no bfloat16 kernel.
    left, right, result = apart(left), apart(right), jnp.float32 if _OLD_KERNELS else dtype
    return apart(lax.dot_general(left, right, dimensions, None, result)).astype(dtype)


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
