"""The tuned layers against lax, for values and gradients."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from jax import lax

from bspmpi.compiler.fast_forms import best_tile, winograd
from bspmpi.models import layers

lengths = st.integers(1, 9)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f4")


def plain_conv(x, kernel, stride=1, padding=1):
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, [(padding,) * 2] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def assert_same_values_and_gradients(tuned, plain, *inputs, tolerance=2e-5):
    def both_ways(function):
        value, backward = jax.vjp(function, *inputs)
        return value, *backward(normal(*value.shape))

    with jax.default_matmul_precision("highest"):
        results = jax.jit(lambda: (both_ways(tuned), both_ways(plain)))()
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=tolerance * max(1, abs(expected).max()))


@settings(max_examples=40)
@given(
    lengths,
    lengths,
    st.sampled_from([1, 2, 3, 5, 7]),
    st.integers(1, 3),
    st.integers(0, 3),
    st.sampled_from([3, 16]),
)
@example(1, 1, 3, 1, 1, 16)
@example(2, 2, 3, 2, 1, 16)
@example(8, 8, 1, 2, 0, 16)
@example(1, 1, 1, 3, 1, 16)
def test_conv_matches_lax(height, width, size, stride, padding, channels):
    assume(min(height, width) + 2 * padding >= size)
    assert_same_values_and_gradients(
        lambda x, w: layers.conv(x, w, stride, padding),
        lambda x, w: plain_conv(x, w, stride, padding),
        normal(2, height, width, channels),
        normal(size, size, channels, 5),
    )


@pytest.mark.parametrize("shape", [(2, 8, 8, 4), (1, 7, 10, 3), (3, 1, 5, 2)])
@pytest.mark.parametrize(("tile", "size"), [(3, 3), (4, 3), (3, 5), (4, 5)])
def test_winograd_matches_lax(shape, tile, size):
    assert_same_values_and_gradients(
        lambda x, w: winograd(x, w, tile),
        lambda x, w: plain_conv(x, w, padding=size // 2),
        normal(*shape),
        normal(size, size, shape[3], 5),
        tolerance=1e-5 * size,
    )


def test_a_large_convolution_takes_winograd_and_matches_lax():
    x, kernel = normal(4, 13, 15, 160), normal(3, 3, 160, 144)
    assert best_tile(x.shape, 3, 144)
    assert_same_values_and_gradients(lambda x, w: layers.conv(x, w, 1, 1), plain_conv, x, kernel)


@pytest.mark.parametrize("rows", [3, 100, 2100])
@pytest.mark.parametrize(("inputs", "outputs"), [(7, 4), (4, 7)])
def test_matmul_matches_lax(rows, inputs, outputs):
    x, weights = normal(rows, inputs), normal(inputs, outputs)
    assert_same_values_and_gradients(layers.matmul, lax.dot, x, weights)


@settings(max_examples=30)
@given(lengths, lengths, st.integers(1, 4), st.integers(1, 4), st.integers(0, 2), st.booleans())
@example(8, 8, 3, 2, 1, True)
def test_max_pool_matches_lax_even_with_ties(height, width, size, stride, padding, ties):
    assume(2 * padding <= size <= min(height, width) + 2 * padding)
    x = normal(2, height, width, 3)
    assert_same_values_and_gradients(
        lambda x: layers.max_pool(x, size, stride, padding),
        lambda x: nn.max_pool(x, (size,) * 2, (stride,) * 2, [(padding,) * 2] * 2),
        x.round() if ties else x,
    )


@pytest.mark.parametrize("shape", [(4, 3, 5, 6), (9, 1, 1, 2), (5, 7)])
@pytest.mark.parametrize("mean", [0, 1000])
def test_batch_norm_matches_lax_even_with_a_large_mean(shape, mean):
    def plain(x, scale, bias):
        axes = tuple(range(x.ndim - 1))
        return (x - x.mean(axes)) * lax.rsqrt(x.var(axes) + 1e-5) * scale + bias

    assert_same_values_and_gradients(
        lambda *inputs: layers.batch_norm(*inputs)[0],
        plain,
        normal(*shape) + mean,
        *normal(2, shape[-1]),
        tolerance=1e-3 if mean else 2e-5,
    )


def test_batch_norm_evaluates_with_its_running_statistics():
    x = normal(6, 2, 2, 3) * 3 + 5
    variables = layers.BatchNorm(True).init(jax.random.key(0), x)
    _, changed = layers.BatchNorm(True).apply(variables, x, mutable="batch_stats")
    mean, var = 0.1 * x.mean((0, 1, 2)), 0.9 + 0.1 * x.var((0, 1, 2), ddof=1)
    found = layers.BatchNorm(False).apply({**variables, **changed}, x)
    np.testing.assert_allclose(found, (x - mean) / np.sqrt(var + 1e-5), atol=1e-5)
