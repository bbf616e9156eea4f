"""Every zoo network takes a real step, a GAN learns, and a classifier learns in bfloat16."""

import functools

import jax
import launch
import numpy as np
import pytest
from commands import evaluated, probabilities
from reading import write

import bspmpi
from bspmpi.model import build_model
from bspmpi.models import ZOO

QUICK = ("mlp", "lenet", "resnet18", "lsgan")

# Compiling takes far longer than these few steps do.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def built(name, shape, **settings):
    answers = {"classes": 3, "image_shape": shape, "classifier_arrays": None}
    return build_model(name, settings, bspmpi.DataInfo(answers.get))


def assert_a_step_descends(loss, params, state, batch, key):
    """To first order, a step lowers the loss by its rate times the gradient's squared norm."""

    @quick_jit
    @jax.value_and_grad
    def loss_and_gradient(params, state, batch, key):
        return loss(params, state, batch, key, True)[0].mean()

    before, grads = jax.device_get(loss_and_gradient(params, state, batch, key))
    squared_norm = sum(float(np.square(grad).sum()) for grad in jax.tree.leaves(grads))
    assert np.isfinite(before)
    assert 0 < squared_norm < np.inf

    drop = 1e-3
    stepped = jax.tree.map(lambda x, grad: x - drop / squared_norm * grad, params, grads)
    after, _ = loss_and_gradient(stepped, state, batch, key)
    assert float(before - after) == pytest.approx(drop, rel=0.3)


@pytest.mark.parametrize("name", [x if x in QUICK else launch.slow(x) for x in ZOO])
def test_a_training_step_lowers_a_zoo_networks_loss(name):
    model = built(name, (32, 32, 3))
    images = np.random.default_rng(0).normal(size=(4, 32, 32, 3)).astype("f4")
    batch, key = {"image": images, "label": np.array([0, 1, 2, 0], "i4")}, jax.random.key(0)
    params, state = jax.device_get(quick_jit(model.init)(key, batch))
    for loss in [objective.loss for objective in model.objectives] or [model.loss]:
        assert_a_step_descends(loss, params, state, batch, key)


def test_a_gan_learns_to_draw_a_bright_square_with_the_datas_noise(tmp_path):
    square, noise = np.full((8, 8, 1), 40.0), 10
    square[2:6, 2:6] = 200
    images = np.random.default_rng(0).normal(square, noise, (256, 8, 8, 1)).clip(0, 255)
    path = write(tmp_path / "squares.h5", {"images": images.astype("u1")})

    def samples(name, **options):
        options |= {"set": {"width": 8}, "batch_size": 32, "eval_every": options["steps"]}
        result = bspmpi.fit("lsgan", data=path, out=tmp_path / name, **options)
        batch = {"image": np.zeros((1, *square.shape), "f4")}
        sample = built("lsgan", square.shape, width=8).sample
        drawn = np.asarray(sample(result.params, result.state, batch, jax.random.key(1)))
        normalisation = bspmpi.load(result.out).normalisation
        return drawn * normalisation["std"] + normalisation["mean"]

    untrained, trained = samples("untrained", steps=1, lr=0), samples("trained", steps=400, lr=5e-3)
    assert abs(untrained.mean(0) - square).mean() > 40
    assert abs(trained.mean(0) - square).mean() < 10
    assert noise / 2 < trained.std(0).mean() < noise * 2


def test_a_classifier_learns_in_bfloat16_and_evaluates_as_it_validated(tmp_path):
    rng = np.random.default_rng(0)
    patterns, labels = rng.integers(60, size=(4, 8, 8, 3)), np.arange(192) % 4
    images = (patterns[labels] + rng.integers(190, size=(192, 8, 8, 3))).astype("u1")
    arrays = {"train/images": images[:128], "train/labels": labels[:128]}
    arrays |= {"val/images": images[128:], "val/labels": labels[128:]}
    path = write(tmp_path / "patterns.h5", arrays)
    options = {"set": {"depth": 1, "width": 32}, "batch_size": 32, "lr": 0.005, "steps": 40}

    errors, weights = {}, {}
    for precision in ("float32", "bf16"):
        out = tmp_path / precision
        result = bspmpi.fit("mlp", data=path, out=out, precision=precision, **options)
        assert result.validation["accuracy"] > 0.85
        found = evaluated(out)
        assert {x: found[x] for x in result.validation} == pytest.approx(result.validation, 1e-5)

        trained = bspmpi.load(out)
        hidden, last = trained.params["Dense_0"], trained.params["fc"]
        x = (images[128:] - trained.normalisation["mean"]) / trained.normalisation["std"]
        x = np.maximum(x.reshape(64, -1) @ hidden["kernel"] + hidden["bias"], 0)
        odds = np.exp(x @ last["kernel"] + last["bias"])
        errors[precision] = abs(probabilities(out, path) - odds / odds.sum(1, keepdims=True)).max()
        weights[precision] = hidden["kernel"]

    # bfloat16 has 8 significant bits, so its rounding shows in the predictions and the training.
    assert errors["float32"] < 1e-5 < 1e-4 < errors["bf16"] < 0.05
    assert abs(weights["bf16"] - weights["float32"]).max() > 1e-5
    assert weights["bf16"].dtype == np.float32
