"""What a model may do that reaches across the ranks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reading
import regression
from test_rules import COMPILED
from test_transports import bits

import bspmpi
from bspmpi.loaders.sampler import Sampler
from bspmpi.models.resnet import ResNet
from bspmpi.training.state import INIT, key_for

RESNET = bspmpi.classifier(ResNet((1,), 10, bottleneck=False), optimizer=optax.sgd(0.1))


@pytest.fixture(scope="module")
def one_process(cluster):
    """Two steps of the ResNet on whole batches, in plain JAX."""

    def train():
        levels = reading.as_images(reading.CLEAN).spec.normalisation.arrays()
        images = (reading.X - levels["mean"]) / levels["std"]
        rows = [Sampler(48, 6, 0, 0, 1, True).indices(step) for step in range(2)]
        batches = [{"image": images[x], "label": reading.Y[x]} for x in rows]
        params, state = RESNET.init(key_for(0, INIT), batches[0])

        @jax.jit
        def step(params, state, batch):
            def mean_loss(params):
                losses, (new, _) = RESNET.loss(params, state, batch, key_for(0), True)
                return losses.mean(), new

            grads, new = jax.grad(mean_loss, has_aux=True)(params)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), new

        for batch in batches:
            params, state = step(params, state, batch)
        return jax.device_get((params, state))

    return cluster.from_first(train)


@pytest.mark.parametrize("transport", ["auto", COMPILED])
def test_with_sync_bn_a_resnet_matches_one_process(cluster, folder, one_process, transport):
    only_training = dict(list(reading.form().items())[:2])
    path = cluster.from_first(lambda: reading.write(folder / "train.h5", only_training))
    options = {"batch_size": 6, "steps": 2, "augment": False, "exchange": transport}
    result = bspmpi.fit(RESNET, data=path, out=folder / "run", sync_bn=True, **options)
    for found, expected in zip(
        *map(jax.tree.leaves, ((result.params, result.state), one_process)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=2e-5)


def test_clipping_follows_the_exchange_of_accumulated_weighted_gradients(table, folder):
    options = {"batch_size": 60, "steps": 3, "accumulate": 2, "clip": 2}
    result = bspmpi.fit(regression.weighted, data=table, out=folder / "run", **options)
    expected = regression.one_process(3, "tokens", clip=2)
    np.testing.assert_allclose(regression.flat(result.params), expected, atol=1e-5)


@pytest.mark.parametrize("exchange", ["cdd", "avg", COMPILED])
def test_one_ranks_nan_is_skipped_and_constants_keep_their_bits(cluster, table, folder, exchange):
    mask = np.array([np.finfo("f4").min, 0.1, 0.7, 1e-30], "f4")
    cursed = regression.batch_of(1, 0, cluster.size)["x"][
        0, 0
    ]  # Rank 0 has it, in the second step.

    def init(key, batch):
        return {"w": jnp.zeros((), "c8")}, {"mask": mask, "steps": 0}

    def loss(params, state, batch, key, train):
        losses = abs(params["w"] - 1j) ** 2 + jnp.where(batch["x"][:, 0] == cursed, jnp.nan, 0)
        return losses, ({**state, "steps": state["steps"] + 1}, {})

    seen, model = [], bspmpi.Model(init, loss, optax.apply_if_finite(optax.sgd(0.25), 1))
    options = {"batch_size": 60, "steps": 3, "exchange": exchange, "callbacks": [seen.append]}
    result = bspmpi.fit(model, data=table, out=folder / "run", **options)
    others = cluster.size - 1 if exchange == "avg" else 0  # Under a local rule they skip nothing.
    assert complex(result.params["w"]) == pytest.approx(0.75j + 0.125j * others / cluster.size)
    assert result.state["steps"] == (3 if others else 2)
    assert bits(result.state["mask"]) == bits(mask)
    losses = [1, 0.25] * cluster.size + [0.0625] * others
    assert seen[0].metrics["loss"] == pytest.approx(np.mean(losses))


def test_a_gans_generator_and_critic_both_learn_and_stay_identical(cluster, folder):
    seen = []
    options = {"set": {"width": 2}, "image_size": 8, "batch_size": 6, "steps": 2, "log_every": 1}
    result = bspmpi.fit(
        "lsgan", data=reading.CLEAN, out=folder / "run", callbacks=[seen.append], **options
    )
    assert cluster.first_to_differ(bits((result.params, result.state))) is None
    for part in ("generator", "critic"):
        assert bits(seen[0].params[part]) != bits(result.params[part])


def test_one_ranks_callback_finishes_the_run_for_all(cluster, table, folder):
    callbacks = [lambda progress: progress.step == 4] * (cluster.rank == 1)
    result = bspmpi.fit(
        regression.build, data=table, out=folder / "run", batch_size=60, callbacks=callbacks
    )
    assert (result.step, result.rank) == (4, cluster.rank)
