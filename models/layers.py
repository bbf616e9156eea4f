"""Flax layers with PyTorch's conventions. Like any others, they get their speed from the pass."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.exchanger.link import Link, statistics_link

_EPSILON = 1e-5

Arrays = tuple[jax.Array, ...]

matmul = jnp.matmul


def conv(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: int = 0) -> jax.Array:
    """An NHWC map with an HWIO kernel, and `padding` zeros on each side."""
    layouts = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=layouts
    )


def max_pool(x: jax.Array, size: int, stride: int, padding: int = 0) -> jax.Array:
    return nn.max_pool(x, (size, size), (stride, stride), [(padding, padding)] * 2)  # type: ignore[no-any-return]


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
        x, padding = _as_floats(x, kernel), self.size // 2 if self.padding is None else self.padding
        y = conv(x, kernel.astype(x.dtype), self.stride, padding)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


class Dense(nn.Module):
    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        x = _as_floats(x, kernel)
        return x @ kernel.astype(x.dtype) + bias.astype(x.dtype)


def _as_floats(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Weights take the inputs' type, which must therefore be no integer."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(weights.dtype)


@jax.jit  # Layers of one shape are then traced once. Under --sync-bn, jit is off.
def batch_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Arrays:
    """`x` normalised over all axes but the last, and that mean and variance, as constants."""
    rows = jnp.astype(x, jnp.promote_types(scale.dtype, jnp.float32)).reshape(-1, x.shape[-1])
    # E[x^2] - E[x]^2 takes one pass, but cancels to noise unless the mean is first made small.
    shift = lax.stop_gradient(rows[0])
    rows -= shift
    mean = rows.mean(0)
    variance = jnp.maximum(jnp.square(rows).mean(0) - jnp.square(mean), 0)
    if (link := statistics_link()) and link.size > 1:
        means, variances = _of_all_ranks(jnp.stack([mean + shift, variance]), link).swapaxes(0, 1)
        mean, variance = means.mean(0) - shift, variances.mean(0) + means.var(0)
    y = (rows - mean) * (scale * lax.rsqrt(variance + _EPSILON)) + bias
    return y.astype(x.dtype).reshape(x.shape), *lax.stop_gradient((mean + shift, variance))


class BatchNorm(nn.Module):
    """Unlike Flax's, it follows `--sync-bn`, and its running variance is unbiased."""

    train: bool
    momentum: float = 0.9
    scale_init: nn.initializers.Initializer = nn.initializers.ones

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        channels = (x.shape[-1],)
        scale = self.param("scale", self.scale_init, channels)
        bias = self.param("bias", nn.initializers.zeros, channels)
        mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        var = self.variable("batch_stats", "var", jnp.ones, channels)
        if not self.train:
            factor = scale * lax.rsqrt(var.value + _EPSILON)
            return jnp.astype((x - mean.value) * factor + bias, x.dtype)

        y, batch_mean, batch_var = batch_norm(x, scale, bias)
        if not self.is_initializing():
            count = x.size // x.shape[-1] * (link.size if (link := statistics_link()) else 1)
            unbiased = batch_var * (count / max(count - 1, 1))
            mean.value += (1 - self.momentum) * (batch_mean - mean.value)
            var.value += (1 - self.momentum) * (unbiased - var.value)
        return jnp.asarray(y)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _of_all_ranks(x: jax.Array, link: Link) -> jax.Array:
    return link.all_gather(x, exact=True)


def _own_gradient(link: Link, _: None, grad: jax.Array) -> Arrays:
    """Each rank's loss depends on this rank's statistics."""
    return (link.mean(grad, exact=True)[link.rank] * link.size,)


_of_all_ranks.defvjp(lambda x, link: (_of_all_ranks(x, link), None), _own_gradient)
