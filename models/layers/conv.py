"""Convolution, as a matrix product wherever that is faster."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.models.layers.dense import matmul
from bspmpi.models.layers.windows import Axis, as_floats, on_cpu, patches
from bspmpi.models.layers.winograd import best_tile, winograd

_SMALL_MAP_PIXELS = 9
_FEW_CHANNELS, _SHORT_PATCH = 16, 75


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


class Conv(nn.Module):
    """A square convolution. By default it is padded to keep the map's size, as in PyTorch."""

    features: int
    size: int
    stride: int = 1
    padding: int | None = None
    use_bias: bool = False
    kernel_init: nn.initializers.Initializer = nn.initializers.variance_scaling(
        2.0, "fan_out", "normal"
    )

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        x, padding = as_floats(x, kernel), self.size // 2 if self.padding is None else self.padding
        y = conv(x, kernel.astype(x.dtype), self.stride, padding)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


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
