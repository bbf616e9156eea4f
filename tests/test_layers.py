"""The documented layers against Flax's own and against the formulas."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax

from bspmpi.models import layers


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f4")


def assert_same_values_and_gradients(own, plain, *inputs, tolerance=2e-5):
    def both_ways(function):
        value, backward = jax.vjp(function, *inputs)
        return value, *backward(normal(*value.shape))

    with jax.default_matmul_precision("highest"):
        results = jax.jit(lambda: (both_ways(own), both_ways(plain)))()
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=tolerance * max(1, abs(expected).max()))


def test_the_layers_match_flaxs_and_have_forward_derivatives():
    x = normal(2, 8, 8, 3)
    own = nn.Sequential(
        [
            layers.Conv(4, 3, 2, use_bias=True),
            lambda x: layers.max_pool(x, 3, 2, 1),
            layers.Dense(5),
        ]
    )
    pool = functools.partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2), padding=[(1, 1)] * 2)
    flaxs = nn.Sequential([nn.Conv(4, (3, 3), 2, 1), pool, nn.Dense(5)])
    variables = jax.tree.map(lambda x: x + 0.1, own.init(jax.random.key(0), x))
    found, expected = (
        jax.jvp(functools.partial(net.apply, variables), [x], [x**2]) for net in (own, flaxs)
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(4, 3, 5, 6), (9, 1, 1, 2), (5, 7)])
@pytest.mark.parametrize("mean", [0, 1000])
def test_batch_norm_matches_lax_even_with_a_large_mean(shape, mean):
    def plain(x, scale, bias):
        x, axes = lax.optimization_barrier(x - mean), tuple(range(x.ndim - 1))
        return (x - x.mean(axes)) * lax.rsqrt(x.var(axes) + 1e-5) * scale + bias

    assert_same_values_and_gradients(
        lambda *inputs: layers.batch_norm(*inputs)[0],
        plain,
        normal(*shape) + mean,
        *normal(2, shape[-1]),
    )


def test_batch_norm_evaluates_with_its_running_statistics():
    x = normal(6, 2, 2, 3) * 3 + 5
    variables = layers.BatchNorm(True).init(jax.random.key(0), x)
    _, changed = layers.BatchNorm(True).apply(variables, x, mutable="batch_stats")
    mean, var = 0.1 * x.mean((0, 1, 2)), 0.9 + 0.1 * x.var((0, 1, 2), ddof=1)
    found = layers.BatchNorm(False).apply({**variables, **changed}, x)
    np.testing.assert_allclose(found, (x - mean) / np.sqrt(var + 1e-5), atol=1e-5)
