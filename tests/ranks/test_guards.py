"""Faults that all ranks find out together."""

import dataclasses
import subprocess
import sys

import jax.numpy as jnp
import launch
import numpy as np
import optax
import pytest
import regression
from test_rules import COMPILED

import bspmpi
from bspmpi.cluster import ranks
from bspmpi.cluster.launcher import environment_for_children
from bspmpi.errors import JobError
from bspmpi.loaders.sampler import Sampler


@pytest.fixture
def fit(table, folder):
    def fit(model=regression.build, **options):
        return bspmpi.fit(
            model, **{"data": table, "out": folder / "run", "batch_size": 60, **options}
        )

    return fit


@pytest.mark.parametrize(
    ("what", "exchange"), [("loss", "cdd"), ("gradient", COMPILED), ("gradient", "avg")]
)
def test_a_non_finite_value_names_its_rank_and_step_and_is_never_saved(
    cluster, fit, folder, what, exchange
):
    poisoned = regression.arrays(regression.TRAIN)["x"][
        Sampler(240, 60, 0, 1, cluster.size, True).indices(2)[0], 0
    ]

    def loss(params, state, batch, key, train):
        losses, rest = regression.loss(params, state, batch, key, train)
        hit, bias = batch["x"][:, 0] == poisoned, params["dense"]["b"]
        extra = jnp.where(hit, jnp.nan, 0) if what == "loss" else jnp.sqrt(0 * bias + ~hit)
        return losses + extra, rest

    with pytest.raises(JobError, match=f"the {what} is not finite .* on rank 1 at step 3"):
        fit(regression.build(None, loss), exchange=exchange, checkpoint_every=1)
    assert launch.saved_steps(folder / "run") == [1, 2]


def test_replicas_that_drift_apart_are_not_saved(cluster, fit, folder):
    model = dataclasses.replace(
        regression.build(None), optimizer=optax.sgd(0.01 + 1e-5 * (cluster.rank == 2))
    )
    with pytest.raises(JobError, match=r"params/dense/. differs between ranks 0 and 2"):
        fit(model, steps=2)
    assert not launch.checkpoints(folder / "run")


def test_ranks_that_built_different_models_are_refused(cluster, fit):
    model = bspmpi.Model(lambda *_: ({"w": jnp.zeros(1 + cluster.rank // 2)}, {}), regression.loss)
    with pytest.raises(
        bspmpi.UsageError, match=r"on 2, params/w is float32\[2\], not float32\[1\]"
    ):
        fit(model)


def test_ranks_with_other_options_data_or_versions_are_refused(
    cluster, fit, table, folder, monkeypatch
):
    odd = cluster.rank == 1
    with pytest.raises(bspmpi.UsageError, match=r"--seed is 0 on rank 0 .* but 1 on rank 1"):
        fit(seed=int(odd))
    with pytest.raises(bspmpi.UsageError, match="--resume is not given on rank 0"):
        fit(resume=odd or None)
    with pytest.raises(bspmpi.UsageError, match=r"--data is .* but .*other\.h5 on rank 1"):
        fit(data=folder / "other.h5" if odd else table)
    versions = ranks.versions() | ({"jax": "9"} if odd else {})
    monkeypatch.setattr(ranks, "versions", lambda: versions)
    with pytest.raises(bspmpi.UsageError, match=r"jax is .* but 9 on rank 1"):
        fit()
    assert not (folder / "run").exists()


def test_a_run_resumes_on_a_rank_count_that_does_not_divide_its_batch(cluster, fit, table, folder):
    def on_one_rank():
        options = ["--data", table, "--out", folder / "run", "--batch-size", 10, "--steps", 2]
        command = [sys.executable, "-m", "bspmpi.train", launch.REGRESSION, *map(str, options)]
        subprocess.run(
            command, env=environment_for_children(), check=True, timeout=60, capture_output=True
        )

    cluster.from_first(on_one_rank)
    result = fit(resume=True, batch_size=None, steps=5)
    weights, velocity, everything = regression.START, 0, regression.arrays(regression.TRAIN)
    for step in range(5):
        batch = {
            name: x[Sampler(240, 10, 0, 0, 1, True).indices(step)] for name, x in everything.items()
        }
        velocity = regression.MOMENTUM * velocity + regression.gradient(weights, batch)
        weights = weights - regression.RATE * velocity
    np.testing.assert_allclose(regression.flat(result.params), weights, atol=1e-5)
    assert result.validation["samples"] == regression.VAL
