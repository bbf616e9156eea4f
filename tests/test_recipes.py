"""The training options, each against its statement in NumPy."""

import dataclasses
import tomllib

import jax
import jax.numpy as jnp
import launch
import numpy as np
import optax
import pytest
import regression
from regression import START, flat

import bspmpi
from bspmpi.compiler import rewriting
from bspmpi.options import JobOptions
from bspmpi.text import parse_duration
from bspmpi.training import optimizers
from bspmpi.training.step import with_label_smoothing


@pytest.mark.parametrize(
    ("model", "by"), [(regression.build, None), (regression.weighted, "tokens")]
)
def test_accumulating_and_clipping_match_one_whole_batch(fit, out, model, by):
    result = fit(model, accumulate=4, clip=3, steps=5)
    np.testing.assert_allclose(flat(result.params), regression.one_process(5, by, 3), atol=1e-5)
    assert result.state["calls"] == 20
    assert sum(line["samples"] for line in launch.metrics(out, "train")) == 300


def test_adamw_and_lars_follow_their_papers_and_spare_vectors():
    params = {"kernel": jnp.array([[3.0, 4.0]]), "bias": jnp.array([2.0])}
    grads = {"kernel": jnp.array([[1.0, -2.0]]), "bias": jnp.array([-5.0])}
    found = [x(lambda _: 0.1, 0.5, optimizers.decayed) for x in (optimizers.adamw, optimizers.lars)]
    found = [x.update(grads, x.init(params), params)[0] for x in found]
    np.testing.assert_allclose(found[0]["kernel"], [[-0.1 * (1 + 1.5), -0.1 * (-1 + 2)]], 1e-4)
    np.testing.assert_allclose(found[0]["bias"], [0.1], 1e-4)
    decayed = np.array([[1 + 1.5, -2 + 2]])
    np.testing.assert_allclose(found[1]["kernel"], -0.1 * 0.001 * 5 / 2.5 * decayed, 1e-5)
    np.testing.assert_allclose(found[1]["bias"], [0.5], 1e-5)


def test_the_step_schedule_drops_three_times_and_the_optimizer_follows_it(fit, out):
    model = bspmpi.Model(regression.init, regression.loss, optax.sgd)
    result = fit(model, schedule="step", lr=0.1, warmup_steps=2, steps=9, log_every=1)
    rates = [0.05, 0.1, 0.1, 0.01, 0.01, 0.01, 0.001, 0.001, 0.0001]
    np.testing.assert_allclose([line["lr"] for line in launch.metrics(out, "train")], rates)
    weights = START
    for step, rate in enumerate(rates):
        weights = weights - rate * regression.gradient(weights, regression.batch_of(step))
    np.testing.assert_allclose(flat(result.params), weights, atol=1e-5)


def test_another_optimizer_brings_its_own_rate(fit, out):
    recipe = bspmpi.Recipe(lr=5.0, weight_decay=0.3)
    fit(bspmpi.Model(regression.init, regression.loss, recipe=recipe), optimizer="adamw", steps=1)
    config = tomllib.loads((out / "config.toml").read_text())
    assert (config["optimizer"], config["lr"], config["weight_decay"]) == ("adamw", 1e-3, 0.01)


def test_smoothing_is_for_training_only_and_top5_counts_ties_against_it():
    scores = np.random.default_rng(0).normal(size=(50, 9)).astype("f4")
    scores[:9], labels = 0, np.arange(50) % 9
    network = bspmpi.Network(None, lambda params, state, x, key, train: (jnp.asarray(x), state))
    loss = with_label_smoothing(bspmpi.classifier(network), JobOptions(label_smoothing=0.2)).loss
    logs = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    for train, targets in ((True, 0.8 * np.eye(9) + 0.2 / 9), (False, np.eye(9))):
        losses, (_, metrics) = loss({}, {}, {"image": scores, "label": labels}, None, train)
        np.testing.assert_allclose(losses, -(targets[labels] * logs).sum(1), 1e-5)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :5]
    np.testing.assert_array_equal(metrics["top5"], (best == labels[:, None]).any(1))


def test_bf16_needs_no_casts_and_keeps_updates_too_small_for_it(fit):
    result = fit(
        bspmpi.Model(regression.init, regression.loss, optax.sgd(1e-4)), precision="bf16", steps=1
    )
    assert result.params["dense"]["w"].dtype == jnp.float32
    expected = -1e-4 * regression.gradient(START, regression.batch_of(0))
    np.testing.assert_allclose(flat(result.params) - START, expected, 0.02, 1e-6)


@pytest.mark.parametrize("has_instructions", [True, False])
def test_bf16_rounds_a_plain_models_products_and_says_if_that_gains_nothing(
    fit, monkeypatch, capfd, has_instructions
):
    monkeypatch.setattr(rewriting, "cpu_multiplies_bfloat16", lambda: has_instructions)
    result = fit(
        bspmpi.Model(regression.init, regression.loss, optax.sgd(1.0)), precision="bf16", steps=1
    )
    exact = regression.gradient(START, regression.batch_of(0))
    assert 1e-5 < abs(START - flat(result.params) - exact).max() / abs(exact).max() < 0.02
    assert ("gains nothing" in capfd.readouterr().out) != has_instructions


def test_the_fast_forms_can_be_turned_off(fit, monkeypatch, capfd):
    monkeypatch.delattr(rewriting, "with_fast_forms")
    result = fit(
        bspmpi.Model(regression.init, regression.loss, optax.sgd(1.0)), fast_forms=False, steps=1
    )
    exact = regression.gradient(START, regression.batch_of(0))
    np.testing.assert_allclose(START - flat(result.params), exact, atol=1e-5)
    assert "no fast forms" in capfd.readouterr().out


def scripted(*values):
    """A model whose metric `score` takes these values after steps 1, 2..."""

    def loss(params, state, batch, key, train):
        losses, (new, _) = regression.loss(params, state, batch, key, train)
        return losses, (new, {"score": jnp.array([0, *values])[state["calls"]] + 0 * losses})

    return regression.build(None, loss)


def test_the_best_checkpoint_outlives_newer_ones_and_a_resume(fit, out):
    model = scripted(1, 2, 5, 4, 3, 2, 4.5, 1)
    fit(model, monitor="score:max", eval_every=1, checkpoint_every=2, keep=2, steps=6)
    assert launch.saved_steps(out) == [3, 4, 6]
    fit(model, resume=True, steps=8)
    assert launch.saved_steps(out) == [3, 6, 8]
    assert (bspmpi.load(out).step, bspmpi.load(out, best=True).step) == (8, 3)


def test_stop_at_finishes_the_run_for_good(fit, out):
    for _ in range(2):
        options = {"monitor": "score:min", "stop_at": 2, "eval_every": 1, "steps": 9}
        result = fit(scripted(5, 4, 2, 1), resume=True, **options)
        assert (result.step, result.finished, launch.saved_steps(out)) == (3, True, [3])
        assert sum(line["samples"] for line in launch.metrics(out, "train")) == 180


def test_callbacks_see_each_line_with_its_weights_and_may_finish_the_run(fit, out):
    seen = []
    result = fit(callbacks=[seen.append, lambda _: 7, lambda x: x.step == 6], log_every=3)
    assert (result.step, result.finished) == (6, True)
    assert [progress.metrics for progress in seen] == launch.metrics(out)
    assert seen[-1].split == "val"
    for progress in seen:
        expected = regression.one_process(progress.step)
        np.testing.assert_allclose(flat(progress.params), expected, atol=1e-5)


def test_a_models_options_come_from_the_config_and_the_arguments(fit, out, tmp_path):
    def build(data, name="x", sizes=(1,), rate=0.5, deep=False, count=None):
        given.append((name, sizes, rate, deep, count))
        return regression.build(data)

    given, config = [], tmp_path / "recipe.toml"
    config.write_text("[set]\nrate = 2\ncount = 1\n")
    fit(build, config=config, set=["name=007", "sizes=3,4", "deep=True", "count=5"], steps=1)
    fit(build, resume=True, steps=2)
    assert given == [("007", (3, 4), 2.0, True, 5)] * 2
    with pytest.raises(bspmpi.UsageError, match="--set is"):
        fit(build, resume=True, set={"count": 6})


def test_objectives_take_turns_each_on_its_own_part(fit, out):
    def init(key, batch):
        return {"w": jnp.array(START[:-1]), "b": jnp.array(START[-1])}, {}

    def loss(params, state, batch, key, train):
        return (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2, (state, {})

    objectives = [
        bspmpi.Objective("w", loss, optax.sgd(0.1), repeats=2),
        bspmpi.Objective("b", loss, optax.sgd(0.3)),
    ]
    result = fit(bspmpi.Model(init, objectives=objectives), steps=3)
    weights = START.copy()
    for batch in map(regression.batch_of, range(3)):
        for part, rate in ((slice(-1), 0.1), (slice(-1), 0.1), (-1, 0.3)):
            weights[part] -= rate * regression.gradient(weights, batch)[part]
    np.testing.assert_allclose(flat({"dense": result.params}), weights, atol=1e-5)
    true = regression.losses(weights, regression.arrays(regression.VAL)).mean()
    expected = {"samples": 101, "loss": 2 * true, "w/loss": true, "b/loss": true}
    assert result.validation == pytest.approx(expected, 1e-4)


def test_a_summary_is_of_the_whole_sets_sums(fit):
    def loss(params, state, batch, key, train):
        losses, (state, _) = regression.loss(params, state, batch, key, train)
        return losses, (state, {"kinds": jax.nn.one_hot(batch["tokens"], 4)})

    model = regression.build(None, loss)
    with pytest.raises(bspmpi.UsageError, match="summarise"):
        fit(model)
    model = dataclasses.replace(model, summarise=lambda sums: {"most": sums["kinds"].max()})
    most = np.bincount(regression.arrays(regression.VAL)["tokens"]).max()
    assert fit(model, steps=1).validation["most"] == most


def test_lengths_of_time_read_as_people_write_them():
    texts = ("90", "1.5m", "0:01:30", "1h30m", "2-00:00:01")
    assert list(map(parse_duration, texts)) == [90, 90, 90, 5400, 172801]
