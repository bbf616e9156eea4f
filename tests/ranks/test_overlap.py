"""Across nodes, large gradients leave during the backward pass."""

import json
from itertools import pairwise

import jax
import jax.numpy as jnp
import launch
import numpy as np
import pytest
import regression
from test_transports import bits

import bspmpi
from bspmpi.exchanger.strategy import parse_exchange
from bspmpi.training import checkpoints

WIDTHS = (400, 410, 420, 430)


def weights():
    rng = np.random.default_rng(0)
    return [
        (rng.normal(0, 0.05, x).astype("f4"), np.ones(x[1], "f4")) for x in pairwise((5, *WIDTHS))
    ]


@jax.jit
def losses(params, x):
    for kernel, bias in params:
        x = jnp.tanh(x @ kernel + bias)
    return (x**2).mean(1)


def step(link, params, x):
    return link.mean(jax.grad(lambda params: losses(params, x).mean())(params))


@pytest.mark.parametrize("name", ["ring", "shm"])
def test_the_last_layer_leaves_first_and_the_mean_is_unchanged(cluster, name):
    transport = parse_exchange(name).open(cluster).transport
    x = np.random.default_rng(cluster.rank).normal(size=(4, 5)).astype("f4")
    plain = jax.device_get(transport.trace(step, weights(), x)(weights(), x))
    program = transport.trace(step, weights(), x, donate=True)
    early = [move.sent.aval.shape for x in program._code.pieces if x.early for move in x.moves]
    assert early == [(420, 430), (410, 420), (400, 410)]
    for _ in range(3):
        found = jax.device_get(program(jax.device_put(weights()), x))
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-8), found, plain)
        assert name == "shm" or bits(found) == bits(plain)
        assert cluster.first_to_differ(bits(found)) is None


def test_the_profile_shows_every_ranks_exchange_and_loader(cluster, table, folder):
    def loss(params, state, batch, key, train):
        return losses(params, batch["x"]), (state, {})

    model = bspmpi.Model(lambda *_: (weights(), {}), loss)
    bspmpi.fit(model, data=table, out=folder / "run", steps=3, profile=True)
    events = json.loads((folder / "run/profile.json").read_text())["traceEvents"]
    threads = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    seen = {(x["pid"], threads[x["tid"]], x["name"]) for x in events if x.get("dur", -1) >= 0}
    for process in range(1, cluster.size + 1):
        expected = {
            ("MainThread", "compute"),
            ("exchange_0", "exchange"),
            ("loader 0", "training batch"),
        }
        assert {(process, *pair) for pair in expected} <= seen


def test_a_best_checkpoint_spares_the_link_and_a_resume_passes_over_it(
    cluster, table, folder, monkeypatch
):
    monkeypatch.setattr(checkpoints, "_MOST_BYTES_FOR_A_BEST", 0)
    whole, broken = folder / "whole", folder / "broken"
    given = {"data": table, "exchange": "avg,every=2,delay=1", "batch_size": 60, "steps": 6}
    given |= {"eval_every": 1, "checkpoint_every": 2}

    def crash(progress):
        if progress.step == 4:
            launch.eventually((broken / "checkpoints/step-00000003.h5").exists)
            raise ZeroDivisionError

    bspmpi.fit(regression.build, out=whole, **given)
    with pytest.raises(ZeroDivisionError):
        bspmpi.fit(regression.build, out=broken, callbacks=[crash], log_every=1, **given)
    assert not any(name.startswith("ranks/") for name in launch.saved(broken))
    assert bspmpi.load(broken, best=True).step == 3
    bspmpi.fit(regression.build, out=broken, resume=True)
    np.testing.assert_equal(launch.saved(broken), launch.saved(whole))
    assert (broken / "checkpoints/best-before-resume.h5").exists()
