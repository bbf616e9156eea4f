"""Flax layers that XLA runs fast on CPUs. On other back ends they are the plain `lax` calls."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from bspmpi.compiler.fast_forms import conv, matmul, max_pool
from bspmpi.exchanger.link import Link, statistics_link

__all__ = ["BatchNorm", "Conv", "Dense", "batch_norm", "conv", "matmul", "max_pool"]

_EPSILON = 1e-5

Arrays = tuple[jax.Array, ...]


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
        return matmul(x, kernel.astype(x.dtype)) + bias.astype(x.dtype)


def _as_floats(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Weights take the inputs' type, which must therefore be no integer."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(weights.dtype)


def batch_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> Arrays:
    """`x` normalised over all axes but the last, and that mean and variance, as constants.

    It makes two passes each way, over the map flattened to rows of channels.
    """
    wide = jnp.promote_types(scale.dtype, jnp.float32)
    rows = x.reshape(-1, x.shape[-1])
    y, mean, variance = _normalise(rows, scale.astype(wide), bias.astype(wide), statistics_link())
    return y.reshape(x.shape), lax.stop_gradient(mean), lax.stop_gradient(variance)


class BatchNorm(nn.Module):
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
            factor = lax.optimization_barrier(scale * lax.rsqrt(var.value + _EPSILON))
            return jnp.astype((x - mean.value) * factor + bias, x.dtype)

        y, batch_mean, batch_var = batch_norm(x, scale, bias)
        if not self.is_initializing():
            count = x.size // x.shape[-1] * (link.size if (link := statistics_link()) else 1)
            unbiased = batch_var * (count / max(count - 1, 1))
            mean.value += (1 - self.momentum) * (batch_mean - mean.value)
            var.value += (1 - self.momentum) * (unbiased - var.value)
        return y


def _forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, link: Link | None
) -> tuple[Arrays, Arrays]:
    mean = x.mean(0, dtype=scale.dtype)
    # Centred first: E[x^2] - E[x]^2 cancels to noise when the mean is large.
    variance = jnp.square(x - mean).mean(0)
    if link and link.size > 1:
        means, variances = link.all_gather(jnp.stack([mean, variance]), exact=True).swapaxes(0, 1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0)
    inverse_std = lax.rsqrt(variance + _EPSILON)
    # Behind the barrier these are worked out once a channel, not once an element.
    factor, mean = lax.optimization_barrier((scale * inverse_std, mean))
    y = ((x - mean) * factor + bias).astype(x.dtype)
    return (y, mean, variance), (x, mean, inverse_std, factor)


def _backward(link: Link | None, saved: Arrays, grads: Arrays) -> Arrays:
    x, mean, inverse_std, factor = saved
    grad, rows = grads[0].astype(mean.dtype), x.shape[0]
    bias_grad = grad.sum(0)
    scale_grad = (grad * (x - mean)).sum(0) * inverse_std
    pooled = jnp.stack([bias_grad, scale_grad])
    of_bias, of_scale = link.mean(pooled, exact=True) if link else (bias_grad, scale_grad)
    shift, slope = lax.optimization_barrier(
        (factor * of_bias / rows, factor * inverse_std * of_scale / rows)
    )
    return (factor * grad - shift - (x - mean) * slope).astype(x.dtype), scale_grad, bias_grad


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _normalise(x: jax.Array, scale: jax.Array, bias: jax.Array, link: Link | None) -> Arrays:
    return _forward(x, scale, bias, link)[0]


_normalise.defvjp(_forward, _backward)
