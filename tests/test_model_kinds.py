"""Models and optimizers that are out of the ordinary, each against an independent answer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import launch
import numpy as np
import optax
import pytest
import reading

import bspmpi
from bspmpi.compiler.rewriting import Target
from bspmpi.exchanger.cutting import MarkingLink
from bspmpi.exchanger.rules import Averaging, MeanGradients
from bspmpi.models.layers import BatchNorm
from bspmpi.training import checkpoints
from bspmpi.training.config import RunConfig
from bspmpi.training.optimizers import decayed, make_optimizers
from bspmpi.training.state import TrainState
from bspmpi.training.step import make_step

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3)).astype("f4")
LOWEST = np.finfo("f4").min


def first_step(model, rows=4, rule=None, **options):
    """The pure step, its first state, and its other arguments."""
    recipe = {"optimizer": "sgd", "weight_decay": 0.0, "lr": 0.1, "schedule": "constant"}
    config = RunConfig(
        batch_size=rows * options.get("ranks", 1), train_samples=99, steps=9, **recipe | options
    )
    optimizers = make_optimizers(model, config)
    step = make_step(model, optimizers, rule or MeanGradients(), config, Target("cpu"))
    batch = {"x": X[:rows], "label": np.arange(rows) % 2}
    state = TrainState(np.int32(0), *model.init(KEY, batch), None, None, {})
    return step, step.completed(state), (batch, np.zeros(2, "f4"))


def trained(model, steps=1, **options):
    step, state, inputs = first_step(model, **options)
    train = jax.jit(lambda state: step.train(MarkingLink(1, jnp.int32(0), 32), state, *inputs))
    for _ in range(steps):
        state, *_ = train(state)
    return state


def bytes_sent(model, rule=None, **options):
    """By a step and by a consensus, on two ranks. Nothing is compiled."""
    step, state, inputs = first_step(model, rule=rule, ranks=2, **options)
    links = [MarkingLink(2, jnp.int32(0), 32) for _ in range(2)]
    jax.make_jaxpr(lambda *given: step.train(links[0], *given))(state, *inputs)
    jax.make_jaxpr(lambda state: step.consensus(links[1], state))(state)
    return [sum(size for _, size in link.traffic) for link in links]


def linen(body):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(4, name="out")(body(self, x, train))

    return Net()


def on_rows(body):
    return bspmpi.classifier(linen(body), arrays=("x", "label"))


def of_weight(function, optimizer=None, start=1.0, state=None, change=lambda state, x: state):
    def loss(params, state, batch, key, train):
        losses = function(params["w"]) * jnp.ones(len(batch["x"]))
        return losses, (change(state, batch["x"]), {})

    return bspmpi.Model(lambda *_: ({"w": jnp.asarray(start)}, state or {}), loss, optimizer)


def nnx_norm(self, x, train):
    try:
        from flax import nnx
    except Exception:
        pytest.skip("this JAX has no NNX")
    return nnx.BatchNorm(3, rngs=nnx.Rngs(0))(x)


def equinox_norm(self, x, train):
    eqx = pytest.importorskip("equinox")
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    return jax.vmap(lambda row: norm(row, state)[0], axis_name="batch")(x)


NORMS = {
    "tuned": lambda self, x, train: BatchNorm(train)(x),
    "tuned, on a 1x1 map": lambda self, x, train: BatchNorm(train)(x[:, None, None])[:, 0, 0],
    "linen": lambda self, x, train: nn.BatchNorm(not train)(x),
    "masked": lambda self, x, train: nn.BatchNorm(not train)(x, mask=x > -9),
    "nnx": nnx_norm,
    "equinox": equinox_norm,
    "by hand": lambda self, x, train: (x - x.mean(0)) / (x.std(0) + 1e-5),
}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norm_of_one_value_is_refused(name):
    with pytest.raises(bspmpi.UsageError, match=r"--batch-size 4 or more.*--sync-bn"):
        bytes_sent(on_rows(NORMS[name]), rows=1)


def test_the_advice_for_batch_norm_of_one_value_works():
    model = on_rows(NORMS["tuned"])
    with pytest.raises(bspmpi.UsageError, match="leave out --accumulate"):
        bytes_sent(model, rows=2, accumulate=2)
    with pytest.raises(bspmpi.UsageError, match="--sync-bn would not help"):
        trained(model, rows=1, sync_bn=True)
    bytes_sent(model, rows=2)
    bytes_sent(model, rows=1, sync_bn=True)


def test_other_norms_take_one_sample():
    def body(self, x, train):
        x = BatchNorm(train)(nn.LayerNorm()(nn.Dense(4)(x)).reshape(-1, 2, 2)).reshape(-1, 4)
        return nn.BatchNorm(True)(nn.GroupNorm(2)(x)) + jnp.sqrt(x.var(0) + 1)

    bytes_sent(on_rows(body), rows=1)


CONJUGATE = optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))


@pytest.mark.parametrize(
    ("optimizer", "steps", "rate"),
    [
        (None, 1, 0.19),
        (optax.sgd, 1, 0.1),
        (optax.chain(CONJUGATE, optax.sgd(0.1)), 1, 0.1),
        (optax.chain(CONJUGATE, optax.sgd(lambda count: 0.1 * count)), 2, 0.1),
    ],
)
def test_complex_weights_descend(optimizer, steps, rate):
    model = of_weight(lambda w: abs(w - (1 + 2j)) ** 2, optimizer, start=0j)
    assert complex(trained(model, steps).params["w"]) == pytest.approx(2 * rate * (1 + 2j))


def changing_one_leaf(state, x):
    def add(state, row):
        return {**state, "sum": state["sum"] + row[0], "count": state["count"] + 1}, None

    return jax.jit(lambda state: jax.lax.scan(add, state, x)[0])(state)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"rule": Averaging()}])
def test_only_state_that_can_differ_is_sent(options):
    state = {"sum": jnp.zeros(()), "count": jnp.zeros((), int), "mask": jnp.full(50, LOWEST)}
    model = of_weight(jnp.square, state=state, change=changing_one_leaf)
    extra = np.subtract(bytes_sent(model, **options), bytes_sent(of_weight(jnp.square), **options))
    assert list(extra) == ([0, 4] if "rule" in options else [4, 0])


def test_state_that_depends_on_the_batch_through_other_state_is_sent():
    def shifted(state, x):
        return jax.lax.scan(lambda pair, row: ([row[0], pair[0]], None), state, x)[0]

    model = of_weight(jnp.square, state=[jnp.zeros(())] * 2, change=shifted)
    assert bytes_sent(model)[0] - bytes_sent(of_weight(jnp.square))[0] == 8


def test_a_constant_linen_collection_is_not_sent():
    def masked(self, x, train):
        return x + self.variable("constants", "mask", jnp.zeros, 3).value

    assert bytes_sent(on_rows(masked)) == bytes_sent(on_rows(lambda self, x, train: x))


def test_biases_and_norm_weights_of_several_axes_do_not_decay():
    eqx = pytest.importorskip("equinox")

    def layers():
        own = [eqx.nn.Conv2d(2, 3, 1, key=KEY), eqx.nn.LayerNorm((2, 3))]
        own += [eqx.nn.Linear(3, 1, key=KEY), {"a": X, "b": X}]
        attention = nn.MultiHeadAttention(2, qkv_features=4).init(KEY, X)
        return own, attention, nn.LayerNorm(feature_axes=(0, 1)).init(KEY, X)

    flags = bspmpi.trees.named_leaves(decayed(jax.eval_shape(layers)))
    kernels = {f"1/params/{name}/kernel" for name in ("query", "key", "value", "out")}
    expected = {"0/0/weight", "0/2/weight", "0/3/a", "0/3/b", *kernels}
    assert {name for name, flag in flags.items() if flag} == expected


@pytest.mark.parametrize(
    ("name", "version", "bias"), [("sgd", 2, 1), ("adamw", 2, 1), ("lars", 2, 1), ("adamw", 1, 0.9)]
)
def test_such_a_bias_decays_only_in_a_run_of_the_first_format(name, version, bias):
    model = of_weight(lambda w: 0.0)
    config = RunConfig(
        batch_size=1, steps=1, optimizer=name, weight_decay=1.0, lr=0.1, first_version=version
    )
    (optimizer,), params = make_optimizers(model, config), {"bias": X, "kernel": X}
    zeros = optax.tree_utils.tree_zeros_like(params)
    updates, _ = jax.jit(optimizer.update)(zeros, optimizer.init(params), params, value=0, step=0)
    np.testing.assert_allclose(X + updates["bias"], bias * X, rtol=1e-6)
    assert np.all(updates["kernel"] * X < 0)
    table = config.to_table() | {"exchange": "cdd"}
    assert RunConfig.from_table(table, None).first_version == version


def test_multisteps_applies_the_learning_rate_that_is_logged(fit):
    seen = []
    model = of_weight(lambda w: w, lambda schedule: optax.MultiSteps(optax.sgd(schedule), 2))
    fit(model, steps=4, lr=0.1, warmup_steps=0, log_every=1, callbacks=[seen.append])
    rate = 0.05 * (1 + np.cos(np.pi * 3 / 4))
    assert seen[3].metrics["lr"] == pytest.approx(rate, rel=1e-5)
    assert seen[2].params["w"] - seen[3].params["w"] == pytest.approx(rate, rel=1e-4)


def test_a_schedule_free_run_validates_and_saves_the_average_and_resumes(fit, out, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MOST_BYTES_COPIED", 0)  # As a large model is saved.
    free, params = optax.contrib.schedule_free_sgd(0.1), jnp.ones(())
    state = free.init(params)
    for _ in range(6):
        updates, state = free.update(2 * params, state, params)
        params += updates
    average = float(optax.contrib.schedule_free_eval_params(state, params))

    model = of_weight(jnp.square, optax.chain(optax.identity(), free))
    fit(model, steps=3)
    result = fit(model, steps=6, resume=True)
    assert result.validation["loss"] == pytest.approx(average**2, rel=1e-5)
    assert launch.saved(out)["params/w"] == result.params["w"] == pytest.approx(average, rel=1e-5)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: optax.MultiSteps(x, 1)])
def test_an_optimizer_is_given_the_loss(wrap):
    model = of_weight(jnp.square, wrap(optax.polyak_sgd()), start=3.0)
    assert trained(model, accumulate=2).params["w"] == pytest.approx(3 - 9 / 36 * 6)


def test_a_line_search_is_refused_and_the_advice_works(fit, out):
    with pytest.raises(bspmpi.UsageError, match="linesearch=None"):
        fit(of_weight(jnp.square, optax.lbfgs))
    assert not out.exists()
    assert 0 < trained(of_weight(jnp.square, optax.lbfgs(0.1, linesearch=None))).params["w"] < 1


def test_a_run_stops_once_apply_if_finite_gives_up(fit, out):
    model = of_weight(jnp.sqrt, optax.apply_if_finite(optax.sgd(4.0), 2))
    with pytest.raises(bspmpi.errors.JobError, match=r"not finite .* at step 4"):
        fit(model, steps=9, checkpoint_every=1)
    assert launch.saved(out)["params/w"] == -1


def test_linen_may_sow_drop_out_always_and_have_layers_for_training(out):
    def body(self, x, train):
        x = nn.Dropout(0.1, deterministic=False)(x.mean((1, 2)))
        calls = self.variable("batch_stats", "calls", jnp.zeros, ())
        for collection in ("aux", "batch_stats", "intermediates"):
            self.sow(collection, f"{collection}_x", x)
        self.sow("aux", "last", x, reduce_fn=lambda _, new: new)
        if train:
            calls.value += 1
            self.sow("batch_stats", "in_training", x)
            x += nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros, name="side")(x)
        return x

    model = bspmpi.classifier(linen(body))
    result = bspmpi.fit(model, data=reading.CLEAN, out=out, batch_size=8, steps=2)
    assert np.any(result.params["side"]["kernel"])
    assert result.state["batch_stats"]["calls"] == 2
    assert np.isfinite(result.validation["loss"])


def test_an_unnamed_layer_for_training_must_not_shift_the_others():
    def shifting(self, x, train, name=None):
        if train:
            x = nn.Dense(3, name=name)(x)
        return nn.Dense(3)(x)

    def last(self, x, train):
        x = nn.Dense(3)(x)
        return nn.Dense(3)(x) if train else x

    with pytest.raises(bspmpi.UsageError, match=r"Dense_0 is one layer in training.*name="):
        jax.eval_shape(on_rows(shifting).init, KEY, {"x": X})
    for body in (lambda *given: shifting(*given, name="side"), last):
        assert len(jax.eval_shape(on_rows(body).init, KEY, {"x": X})[0]) == 3


def test_a_linen_variable_that_changes_shape_is_still_refused():
    def body(self, x, train):
        last = self.variable("cache", "last", lambda: x)
        if train:
            last.value = x
        return x

    with pytest.raises(bspmpi.UsageError, match="cache/last starts as"):
        bytes_sent(on_rows(body))


def test_an_axis_name_is_refused_with_advice():
    with pytest.raises(bspmpi.UsageError, match=r"axis_name.*--sync-bn"):
        bytes_sent(on_rows(lambda self, x, train: nn.BatchNorm(not train, axis_name="batch")(x)))
