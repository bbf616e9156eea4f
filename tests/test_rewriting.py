"""Values and gradients through the pass, against JAX's own. Each case is drawn from its seed."""

import functools
import os

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import launch
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import bspmpi
from bspmpi.compiler import convolutions, fusion
from bspmpi.compiler.jaxprs import _traced
from bspmpi.compiler.rewriting import Target, for_target
from bspmpi.compiler.xla import tuned_options

FLOAT32, BFLOAT16 = Target("cpu"), Target("cpu", bfloat16=True)
EMULATED = Target("cpu", bfloat16=True, multiplies_bfloat16=False)
PLAIN_BFLOAT16 = Target("cpu", bfloat16=True, fast_forms=False)
GPU = Target("gpu", bfloat16=True)
TARGETS = [FLOAT32] * 5 + [BFLOAT16] * 3 + [EMULATED, PLAIN_BFLOAT16]


def seeds(quick):
    """CI takes three times as many, and SEEDS=500 takes that many."""
    every = range(int(os.environ.get("SEEDS", 3 * quick)))
    return pytest.mark.parametrize("seed", [x if x < quick else launch.slow(x) for x in every])


@pytest.fixture(autouse=True)
def small_arrays_count_as_large(monkeypatch, request):
    """So that these cases take the paths of real layers."""
    seed = getattr(request.node, "callspec", None) and request.node.callspec.params.get("seed")
    monkeypatch.setattr(fusion, "LARGE", 64)
    monkeypatch.setattr(convolutions, "_LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(convolutions, "_WORTHWHILE", np.inf if seed and seed % 4 else 0)
    monkeypatch.setattr(convolutions, "_BLOCK_BYTES", 1 if seed and seed % 3 == 1 else 1 << 30)
    monkeypatch.setattr(convolutions, "_BLOCK_BYTES_A_WEIGHT", 0)
    monkeypatch.setattr(convolutions, "_WIDE", 4)
    yield
    _traced.cache_clear()


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(rng, *shape):
    return rng.standard_normal(shape, "f4")


def with_gradients(function):
    def both(*inputs):
        value, backward = jax.vjp(function, *inputs)
        return value, backward(jnp.cos(jnp.arange(value.size, dtype="f4")).reshape(value.shape))

    return both


def assert_unchanged(function, inputs, target=FLOAT32, tolerance=None, reference=None):
    def results(function, options):
        options |= {"xla_backend_optimization_level": 0}
        return jax.device_get(jax.tree.leaves(jax.jit(function, compiler_options=options)(*inputs)))

    found = results(for_target(function, target), tuned_options("cpu"))
    expected = results(reference or function, {})
    tolerance = tolerance or (0.04 if target.bfloat16 else 1e-4)
    for new, old in zip(found, expected, strict=True):
        assert (new.shape, new.dtype) == (old.shape, old.dtype)
        largest = abs(old[np.isfinite(old)]).max(initial=1)
        np.testing.assert_allclose(new, old, atol=tolerance * largest)


def equations(function, *inputs):
    def within(program):
        for equation in program.eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from within(inner)

    return list(within(jax.make_jaxpr(function)(*inputs).jaxpr))


def product_types(function, *inputs):
    names = ("dot_general", "conv_general_dilated")
    products = [x for x in equations(function, *inputs) if x.primitive.name in names]
    return [{str(atom.aval.dtype) for atom in product.invars} for product in products]


def in_scan(function):
    return lambda *x: lax.scan(lambda c, s: (c, s * function(*x)), 0, jnp.arange(1.0, 3))[1]


def in_cond(function):
    return lambda *x: lax.cond(x[0].sum() > 0, function, lambda *x: -function(*x), *x)


def in_vmap(function):
    def mapped(x, *rest):
        return jax.vmap(lambda x: function(x, *rest))(jnp.stack([x, -x]))

    return mapped


def in_ensemble(function):
    return lambda *x: jax.vmap(function)(*(jnp.stack([part, 2 * part]) for part in x))


def in_custom_vjp(function):
    """Its rule differs from the true gradient, and must be the one that counts."""
    own = jax.custom_vjp(function)
    own.defvjp(lambda *x: (function(*x), x), lambda x, grad: jax.vjp(function, *x)[1](3 * grad))
    return own


def in_jvp(function):
    return lambda *x: jax.jvp(function, x, tuple(jnp.sin(part) for part in x))[1]


def in_penalty(function):
    return lambda x, *rest: jax.grad(lambda x: jnp.square(function(x, *rest)).sum())(x)


def bare(function):
    return function


NESTINGS = (
    *(bare, bare, jax.jit, jax.checkpoint, in_scan, in_cond),
    *(in_vmap, in_ensemble, in_custom_vjp, in_jvp, in_penalty),
)


# Groups, and a group's inputs and outputs.
CHANNELS = (
    *((1, 3, 5), (1, 9, 17), (1, 8, 4), (1, 12, 2), (1, 2, 9)),
    *((6, 1, 1), (2, 3, 2), (3, 1, 2), (4, 16, 12), (2, 33, 4)),
)


def random_convolution(rng):
    rank, is_usual = pick(rng, 1, 2, 2, 2, 3), rng.random() < 0.4

    def each(*choices):
        return [choices[0] if is_usual else pick(rng, *choices) for _ in range(rank)]

    windows = (
        [pick(rng, *(2, 3, 3, 3, 5, 7)[: 4 if rank == 3 else 6])] * rank
        if is_usual
        else each(1, 2, 3, 3, 4)
    )
    strides, gaps = each(1, 1, 2, 3), [1] * rank
    if rng.random() < 0.25:
        strides, gaps = pick(rng, gaps, gaps, each(1, 2)), strides
    dilations = each(1, 1, 1, 2)
    lengths = rng.integers(1, 10 if rank < 3 else 6, size=rank)
    padding = []
    for length, window, gap, dilation in zip(lengths, windows, gaps, dilations, strict=True):
        low, high = rng.integers(-1 if length > 2 else 0, 4, size=2)
        missing = (window - 1) * dilation - (length - 1) * gap - low - high
        padding.append((int(low), int(high + max(missing, 0))))
    groups, inputs, outputs = pick(rng, *CHANNELS)
    pixels = "DHW"[-rank:]
    maps = [f"N{pixels}C", f"NC{pixels}"] * 3 + [f"C{pixels}N", f"{pixels[::-1]}NC"]
    layouts = pick(rng, *maps), pick(rng, f"{pixels}IO", f"OI{pixels}"), pick(rng, *maps)
    sizes = {"N": pick(rng, 1, 2, 4), "C": groups * inputs, "I": inputs, "O": groups * outputs}
    x, kernel = (
        normal(rng, *((sizes | dict(zip(pixels, own, strict=True)))[axis] for axis in layout))
        for own, layout in zip((lengths, windows), layouts, strict=False)
    )

    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, strides, padding, gaps, dilations, layouts, groups
        )

    def padded_first(x, kernel):
        """XLA's own CPU convolution reads out of bounds with some negative padding."""
        margins = dict(
            zip(
                pixels,
                [(*pair, gap - 1) for pair, gap in zip(padding, gaps, strict=True)],
                strict=True,
            )
        )
        x = lax.pad(x, 0.0, [margins.get(axis, (0, 0, 0)) for axis in layouts[0]])
        return lax.conv_general_dilated(
            x, kernel, strides, "VALID", None, dilations, layouts, groups
        )

    return convolve, padded_first, (x, kernel)


@seeds(30)
def test_a_convolution_keeps_its_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    *versions, inputs = random_convolution(rng)
    nesting, target = pick(rng, *NESTINGS), pick(rng, *TARGETS)
    function, reference = (with_gradients(nesting(version)) for version in versions)
    function = function if target.fast_forms else reference
    assert_unchanged(function, inputs, target, reference=reference)


@seeds(15)
def test_a_product_keeps_its_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    stacked, summed, rows, columns = (
        axes[: pick(rng, 0, 1, 1, 2)] for axes in ("ab", "cd", "ef", "gh")
    )
    sizes = {axis: pick(rng, 1, 2, 3, 9) for axis in "abdfh"} | {
        x: pick(rng, 1, 5, 70) for x in "ceg"
    }
    left, right, result = (
        "".join(rng.permutation(list(axes)))
        for axes in (stacked + summed + rows, stacked + summed + columns, stacked + rows + columns)
    )
    inputs = [normal(rng, *(sizes[axis] for axis in side)) for side in (left, right)]
    multiply = functools.partial(jnp.einsum, f"{left},{right}->{result}")
    assert_unchanged(with_gradients(pick(rng, *NESTINGS)(multiply)), inputs, pick(rng, *TARGETS))


@seeds(15)
def test_pooling_keeps_its_values_and_gradients_even_with_ties(seed):
    rng = np.random.default_rng(seed)
    rank, is_max = pick(rng, 1, 2, 2, 3), rng.random() < 0.5
    axes = []
    for _ in range(rank):
        window = pick(rng, 1, 2, 3, 4 if rank < 3 else 2)
        margins = tuple(map(int, rng.integers(window, size=2)))
        axes.append((window + rng.integers(6), window, pick(rng, 1, 2, 3), margins))
    axes.insert(pick(rng, 0, rank), (3, 1, 1, (0, 0)))
    is_batched = rng.random() < 0.8
    batch = [(2, 1, 1, (0, 0))] if is_batched else []
    shape, windows, strides, padding = zip(*batch, *axes, strict=True)
    start, combine = (-np.inf, lax.max) if is_max else (0.0, lax.add)
    gaps = [
        1 if is_max or not is_batched or n < 2 * w else 2
        for n, w in zip(shape, windows, strict=True)
    ]

    def pool(x):
        return lax.reduce_window(x, start, combine, windows, strides, padding, None, gaps)

    def by_convolution(x):
        """XLA can hang on compiling the gradient of a dilated window."""
        ones = jnp.ones((1, 1, *windows))
        return lax.conv_general_dilated(
            jnp.pad(x, padding)[None, None], ones, strides, "VALID", None, gaps
        )[0, 0]

    x, nesting = normal(rng, *shape), pick(rng, *(x for x in NESTINGS if x is not in_jvp))
    function, reference = (
        with_gradients(nesting(f)) for f in (pool, pool if is_max else by_convolution)
    )
    assert_unchanged(function, [x.round() if seed % 2 else x], reference=reference)


@seeds(8)
def test_a_network_keeps_its_values_and_gradients_in_either_layout(seed):
    """A random chain of layers, which meets the rules for layouts, residuals and sums."""
    rng = np.random.default_rng(seed)
    layout, width = pick(rng, "NHWC", "NCHW", "NCHW"), 16
    channels, pixels = layout.index("C"), (layout.index("H"), layout.index("W"))

    def conv(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, (layout, "OIHW", layout)
        )

    def norm(x, axes):
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1)

    def pool(x, start, combine):
        windows = [2 if axis in pixels else 1 for axis in range(4)]
        return lax.reduce_window(x, start, combine, windows, [1] * 4, "SAME")

    def shuffled(x):
        first, second = jnp.split(x, [5], channels)
        return jnp.concatenate([second, jnp.tanh(first)], channels)

    def shifted(x):
        margins = [(1, 0) if axis == pixels[0] else (0, 0) for axis in range(4)]
        return lax.slice_in_dim(jnp.pad(x, margins), 0, -1, axis=pixels[0])

    layers = (
        lambda x, kernel: conv(jax.nn.relu(x + norm(conv(x, kernel), (0, *pixels))), kernel),
        lambda x, kernel: jax.vmap(lambda one: conv(one[None], kernel)[0])(x),
        lambda x, _: x * jax.nn.sigmoid(x.mean(pixels, keepdims=True)),
        lambda x, _: norm(x, channels) + jax.nn.logsumexp(x, 0),
        lambda x, _: norm(x.reshape(len(x), 2, -1), 2).reshape(x.shape),
        lambda x, _: pool(x, -np.inf, lax.max) + pool(x, 0.0, lax.add),
        lambda x, _: shifted(shuffled(jax.nn.gelu(x))),
        lambda x, _: x.swapaxes(*pixels).swapaxes(*pixels)[::-1],
    )
    chain = [conv, layers[0], *(pick(rng, *layers) for _ in range(4))]

    def network(x, kernels):
        for layer, kernel in zip(chain, kernels, strict=True):
            x = layer(x, kernel)
        return x

    sizes = {"N": pick(rng, 1, 3, 4), "C": width, "H": pick(rng, 1, 4, 8), "W": 5}
    inputs = normal(rng, *map(sizes.get, layout)), normal(rng, len(chain), width, width, 3, 3) / 12
    nesting = pick(rng, bare, bare, jax.checkpoint, in_scan, in_vmap)
    assert_unchanged(with_gradients(nesting(network)), inputs, tolerance=5e-4)


def small_equinox_network():
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [
        *(eqx.nn.Conv2d(8, 16, 3, padding=1, key=keys[0]), jax.nn.relu, eqx.nn.MaxPool2d(2, 2)),
        *(eqx.nn.Conv2d(16, 16, 3, padding=1, key=keys[1]), jax.nn.relu, eqx.nn.AvgPool2d(2, 2)),
        *(eqx.nn.Conv2d(16, 16, 3, padding=1, key=keys[2]), lambda x: x.mean((1, 2))),
    ]
    params, rest = eqx.partition(layers, eqx.is_array)

    def loss(params, x):
        for layer in eqx.combine(params, rest):
            x = jax.vmap(layer)(x)
        return jnp.square(x).mean()

    return jax.grad(loss), (params, normal(np.random.default_rng(0), 5, 8, 12, 12))


@pytest.mark.parametrize("nesting", [bare, jax.jit, jax.checkpoint, in_scan, in_cond, in_vmap])
def test_no_slow_operation_is_left_at_any_depth(nesting):
    def network(x, kernel):
        x = lax.conv_general_dilated(
            x, kernel, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        return nn.avg_pool(nn.max_pool(x, (3, 3), (2, 2), "SAME"), (2, 2))

    function, inputs = (
        with_gradients(nesting(network)),
        (jnp.ones((2, 9, 9, 8)), jnp.ones((3, 3, 8, 8))),
    )
    slow = {
        "conv_general_dilated",
        "reduce_window_max",
        "reduce_window_sum",
        "select_and_scatter_add",
    }

    def left(target):
        return slow & {x.primitive.name for x in equations(for_target(function, target), *inputs)}

    assert left(FLOAT32) == set()
    assert left(Target("cpu", fast_forms=False)) == left(Target("gpu")) == slow
    assert all(x == {"bfloat16"} for x in product_types(for_target(function, GPU), *inputs))


def test_an_equinox_network_is_transposed_only_where_its_images_enter():
    gradient, inputs = small_equinox_network()
    assert_unchanged(gradient, inputs)
    turned = [
        x
        for x in equations(for_target(gradient, FLOAT32), *inputs)
        if x.primitive.name == "transpose"
    ]
    maps = {x.invars[0].aval.shape for x in turned if x.invars[0].aval.shape[0] == 5}
    assert not {shape for shape in maps if shape[-1] == 16} and (5, 8, 12, 12) in maps


@pytest.mark.parametrize("target", [BFLOAT16, PLAIN_BFLOAT16, EMULATED, GPU])
def test_mixed_precision_rounds_the_operands_and_nothing_else(target):
    rng = np.random.default_rng(0)
    x, weights, targets = normal(rng, 32, 40), normal(rng, 40, 1), 1000 + normal(rng, 32, 1)

    def errors(x, weights):
        return jnp.cumsum(x @ weights + 1000 - targets, 0)

    def rounded(array):
        return array.astype(jnp.bfloat16).astype("f8")

    found = jax.jit(for_target(errors, target))(x, weights)
    assert found.dtype == np.float32
    np.testing.assert_allclose(
        found, np.cumsum(rounded(x) @ rounded(weights) + 1000 - targets, 0), atol=1e-3
    )
    assert abs(found - errors(x, weights)).max() > 5e-3


@pytest.mark.parametrize("target", [FLOAT32, BFLOAT16, EMULATED, GPU])
@pytest.mark.parametrize("seed", [1])
def test_a_precision_that_the_user_set_stands(target, seed):
    rng = np.random.default_rng(seed)
    inputs = normal(rng, 2, 4, 12, 12), normal(rng, 4, 4, 3, 3), normal(rng, 12, 20)

    def by_argument(x, kernel, weights):
        y = lax.conv(x, kernel, (1, 1), "SAME", precision="highest")
        return jnp.matmul(y, weights, precision="highest")

    def by_context(x, kernel, weights):
        with jax.default_matmul_precision("float32"):
            return lax.conv(x, kernel, (1, 1), "SAME") @ weights

    def after_a_residual(x, _, weights):
        return jnp.matmul(jax.nn.relu(x + x[::-1]), weights, precision="highest")

    for function in (by_argument, by_context, after_a_residual):
        assert_unchanged(with_gradients(function), inputs, target, tolerance=1e-6)


def test_on_gpus_relus_and_pooling_between_products_run_in_bfloat16():
    def network(x, kernel):
        def convolved(x):
            return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layouts)

        layouts = ("NHWC", "HWIO", "NHWC")
        x = nn.max_pool(nn.relu(convolved(x)), (3, 3), (2, 2), "SAME")
        x = nn.relu(x + convolved(nn.relu(convolved(x))))
        return nn.relu(convolved(x) + 1000) - 1000  # No product reads this one.

    # Small whole numbers are exact in bfloat16, so both forms pick the same values.
    rng = np.random.default_rng(0)
    kernel = np.float32(rng.integers(-1, 2, (1, 1, 16, 16)) * (rng.random((16, 16)) < 0.2))
    inputs = np.float32(rng.integers(-3, 4, (2, 7, 7, 16))), kernel
    assert_unchanged(network, inputs, GPU, tolerance=1e-7)
    assert_unchanged(with_gradients(network), inputs, GPU, tolerance=0.01)

    choosing = ("max", "select_n", "reduce_window_max", "select_and_scatter_add")
    found = equations(for_target(with_gradients(network), GPU), *inputs)
    types = [str(x.outvars[0].aval.dtype) for x in found if x.primitive.name in choosing]
    assert types == ["bfloat16"] * 4 + ["float32"] * 2 + ["bfloat16"] * 4


def test_angles_sums_and_other_types_are_not_rounded():
    def function(positions, counts, waves):
        angles = jnp.einsum("i,j->ij", positions, positions)
        return angles, positions @ positions, counts @ counts, waves @ waves

    square = np.arange(16).reshape(4, 4)
    inputs = np.arange(1000, 1020, dtype="f4"), square + 1001, (square + 1001j).astype("c8")
    assert_unchanged(function, inputs, BFLOAT16, tolerance=1e-6)


def test_a_loop_still_reaches_its_tolerance_in_bfloat16():
    rng = np.random.default_rng(0)

    def fixed_point(x, weights):
        def iterate(carried):
            new = jnp.tanh(carried[0] @ weights + x)
            return new, abs(new - carried[0]).max(), carried[2] + 1

        return lax.while_loop(lambda s: (s[1] > 1e-5) & (s[2] < 500), iterate, (x, 1.0, 0))[2]

    assert bspmpi.jit(fixed_point, "bf16")(normal(rng, 64, 16), 0.15 * normal(rng, 16, 16)) < 50


@pytest.mark.parametrize("target", [FLOAT32, BFLOAT16])
def test_refs_are_read_and_written_in_order(target):
    def function(x):
        total = jax.new_ref(jnp.zeros(20))
        total[...] += jax.nn.relu(x @ x).sum(0)
        before = total[...]
        jax.jit(lambda total: total.__setitem__(..., x[0]))(total)
        return before, jax.freeze(total)

    assert_unchanged(function, [normal(np.random.default_rng(0), 20, 20)], target)


def test_a_large_window_on_a_large_map_does_not_crowd_memory():
    def loss(x, kernel):
        return jnp.square(lax.conv(x, kernel, (1, 1), "SAME")).sum()

    x, kernel = (jax.ShapeDtypeStruct(shape, "f4") for shape in ((1, 32, 512, 512), (32, 32, 9, 9)))
    compiled = bspmpi.jit(jax.grad(loss, (0, 1))).lower(x, kernel).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 4 * x.size


def test_effects_keep_their_order():
    seen = []

    def function(x):
        jax.debug.callback(lambda _: seen.append("late value"), (x @ x).sum(0), ordered=True)
        jax.debug.callback(lambda _: seen.append("early value"), x, ordered=True)
        return x

    jax.block_until_ready(jax.jit(for_target(function, BFLOAT16))(jnp.ones((20, 20))))
    jax.effects_barrier()
    assert seen == ["late value", "early value"]


def test_the_public_function_takes_a_gradient_and_refuses_to_be_differentiated():
    gradient, inputs = small_equinox_network()
    found = bspmpi.jit(gradient)(*inputs)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, gradient(*inputs))
    mixed = bspmpi.jit(gradient, "bf16")(*inputs)
    assert 1e-4 < abs(mixed[0].weight - found[0].weight).max() / abs(found[0].weight).max() < 0.2
    with pytest.raises(bspmpi.UsageError, match="differentiate first"):
        jax.grad(bspmpi.jit(jnp.sin))(1.0)
