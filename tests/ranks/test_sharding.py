"""`--shard-optimizer` against Optax on one process's gradients."""

import functools

import jax
import launch
import numpy as np
import optax
import pytest
import regression
from regression import WIDE_START
from test_rules import COMPILED

import bspmpi

STEPS = 5


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def by_largest():
    def update(grads, state, params):
        return jax.tree.map(lambda x: -0.1 * x / (x.max() - x.min() + 1), grads), state

    return optax.GradientTransformation(lambda _: (), update)


OPTIMIZERS = {
    "adamw": optax.adamw(0.01, weight_decay=1.0, mask=matrices),
    "lars": optax.chain(optax.clip_by_global_norm(0.1), optax.lars(20.0, 0.1, matrices)),
    "wrapped": optax.apply_if_finite(optax.MultiSteps(optax.lamb(0.1), 2), 3),
    "largest": by_largest(),
    "schedule-free": optax.contrib.schedule_free_sgd(0.5),
}


def fit(table, out, optimizer, **options):
    model = functools.partial(regression.wide, optimizer=optimizer)
    given = {"batch_size": 60, "steps": STEPS, "shard_optimizer": True} | options
    return bspmpi.fit(lambda data: model(data), data=table, out=out, **given)


def on_one_process(optimizer):
    params = jax.tree.map(np.float32, WIDE_START)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for batch in map(regression.batch_of, range(STEPS)):
        updates, state = update(regression.wide_gradient(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize(
    ("name", "transport"),
    [("adamw", "shm"), ("lars", "ring"), ("lars", COMPILED), ("wrapped", "ps"), ("largest", "ar")],
)
def test_shares_give_one_processs_result(table, folder, name, transport):
    result = fit(table, folder / "run", OPTIMIZERS[name], exchange=transport)
    for key, expected in on_one_process(OPTIMIZERS[name]).items():
        np.testing.assert_allclose(result.params[key], expected, atol=2e-5, err_msg=key)


@pytest.mark.parametrize("name", ["adamw", "schedule-free"])
def test_checkpoints_are_whole_so_sharding_may_change_on_a_resume(table, folder, name):
    fit(table, folder / "plain", OPTIMIZERS[name], shard_optimizer=False)
    for steps, sharded in ((2, True), (3, False), (STEPS, True)):
        options = {"steps": steps, "shard_optimizer": sharded, "resume": True}
        fit(table, folder / "mixed", OPTIMIZERS[name], **options)
    plain, mixed = launch.saved(folder / "plain"), launch.saved(folder / "mixed")
    assert plain.keys() == mixed.keys()
    for key, expected in plain.items():
        np.testing.assert_allclose(mixed[key], expected, atol=1e-5, err_msg=key, strict=True)


def test_an_optimizer_that_needs_whole_rows_is_refused(table, folder):
    with pytest.raises(bspmpi.UsageError, match="cannot split the model's optimizer"):
        fit(table, folder / "run", optax.adafactor(0.1, min_dim_size_to_factor=8))
    assert not (folder / "run").exists()
