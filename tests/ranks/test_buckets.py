"""The step as GPUs run it: sums in buckets, batches placed ahead, and reports read late."""

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from test_rules import COMPILED
from test_transports import bits

import bspmpi
from bspmpi.exchanger import overlap
from bspmpi.exchanger.transports.xla import Xla

WIDTH, DEPTH, STEPS, RATE = 384, 5, 3, 0.1


@pytest.fixture
def buckets(monkeypatch):
    """The count of each large sum's buckets. CPUs are passed off as GPUs."""
    counts, add = [], overlap._Interleaver.add_in_buckets

    def counting(writer, call, buckets):
        counts.append(len(buckets))
        add(writer, call, buckets)

    monkeypatch.setattr(Xla, "platform", "gpu")
    monkeypatch.setattr(overlap._Interleaver, "add_in_buckets", counting)
    return counts


def first_weights():
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(0, 0.05, (WIDTH, WIDTH)), rng.normal(0, 0.1, WIDTH)) for _ in range(DEPTH)
    ]
    return jax.tree.map(np.float32, {"table": rng.normal(size=(500, WIDTH)), "layers": layers})


def block(x, layer):
    return x + jnp.tanh(x @ layer[0] + layer[1])


def losses(params, tokens, form="plain"):
    x, step = params["table"][tokens], jax.checkpoint(block) if form == "checkpoint" else block
    if form == "scan":
        stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *params["layers"])
        x, _ = jax.lax.scan(lambda x, layer: (block(x, layer), None), x, stacked)
    for layer in params["layers"] if form != "scan" else ():
        x = step(x, layer)
    return jnp.square(x).mean((1, 2))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("plain", {}),
        ("checkpoint", {"exchange": f"{COMPILED}16"}),
        ("scan", {"accumulate": 2}),
        ("plain", {"exchange": f"avg,{COMPILED}", "sync_every": 1}),
    ],
)
def test_a_step_in_buckets_matches_one_process(cluster, folder, buckets, form, options):
    tokens = np.random.default_rng(1).integers(500, size=(12, 3))

    def write():
        with h5py.File(folder / "tokens.h5", "w") as file:
            file["train/x"], file["val/x"] = tokens, np.concatenate([tokens[:, ::-1] // 2] * 4)[:41]

    def loss(params, state, batch, key, train):
        return losses(params, batch["x"], form), (state, {})

    cluster.from_first(write)
    model = bspmpi.Model(lambda *_: (first_weights(), {}), loss, optax.sgd(RATE))
    given = {"data": folder / "tokens.h5", "out": folder / "run", "exchange": COMPILED} | options
    result = bspmpi.fit(model, batch_size=12, steps=STEPS, **given)

    expected, gradient = first_weights(), jax.jit(jax.grad(lambda p: losses(p, tokens).mean()))
    for _ in range(STEPS):
        expected = jax.tree.map(lambda x, grad: x - RATE * grad, expected, gradient(expected))
    tolerance = 1e-4 if given["exchange"].endswith("16") else 1e-6
    for found, true in zip(*map(jax.tree.leaves, (result.params, expected)), strict=True):
        np.testing.assert_allclose(found, true, atol=tolerance)
    held_out = np.concatenate([tokens[:, ::-1] // 2] * 4)[:41]
    assert result.validation["loss"] == pytest.approx(
        float(losses(expected, held_out).mean()), 1e-3
    )
    assert cluster.first_to_differ(bits(result.params)) is None
    assert cluster.size == 1 or buckets[0] >= 3
