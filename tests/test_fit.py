"""One rank, in this process: the run folder, resuming, and what a plug-in may get wrong."""

import dataclasses
import errno
import shutil
import tomllib

import flax.linen as nn
import h5py
import jax
import jax.numpy as jnp
import launch
import numpy as np
import optax
import pytest
import regression
from jax._src.compilation_cache import compress_executable
from launch import checkpoints

import bspmpi
from bspmpi.compiler.xla import drop_torn_entries
from bspmpi.errors import JobError
from bspmpi.storage import checkpoint
from bspmpi.training import checkpoints as saving
from bspmpi.training.optimizers import nesterov


def test_metrics_cover_every_sample_once_and_few_checkpoints_stay(fit, out):
    fit(steps=10, log_every=3, eval_every=7, checkpoint_every=2)
    train = launch.metrics(out, "train")
    assert [line["step"] for line in train] == [3, 4, 6, 8, 9, 10]
    assert [line["epoch"] for line in train] == [1, 1, 2, 2, 3, 3]
    assert sum(line["samples"] for line in train) == 600
    seen = [regression.losses(regression.one_process(k), regression.batch_of(k)) for k in range(3)]
    assert train[0]["loss"] == pytest.approx(np.mean(seen), 1e-5)
    assert [line["step"] for line in launch.metrics(out, "val")] == [7, 10]
    assert set(launch.saved_steps(out)) - {7} == {6, 8, 10}
    with h5py.File(checkpoints(out)[-1]) as file:
        assert (file.attrs["format_version"], file.attrs["step"]) == (2, 10)


def test_checkpoints_are_also_written_by_the_clock(fit, out, monkeypatch):
    monkeypatch.setattr(saving, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    fit(steps=3)
    assert len(checkpoints(out)) == 3


def test_the_default_rate_scales_with_the_batch_and_warms_up(fit, out):
    fit(
        bspmpi.Model(regression.init, regression.loss, optax.sgd),
        batch_size=120,
        steps=20,
        log_every=1,
    )
    rates, peak = [line["lr"] for line in launch.metrics(out, "train")], 0.1 * 120 / 256
    np.testing.assert_allclose(rates[:5], np.array([0.25, 0.5, 0.75, 1, 1]) * peak)
    assert rates[12] == pytest.approx(peak / 2)
    assert tomllib.loads((out / "config.toml").read_text())["lr"] == peak


def test_the_recipe_is_optaxs_nesterov_with_decay_on_matrices_only():
    schedule = optax.linear_schedule(0.5, 0.1, 4)
    decay = optax.add_decayed_weights(0.1, mask={"kernel": True, "scale": False})
    reference = optax.chain(decay, optax.sgd(schedule, 0.9, nesterov=True))
    results = []
    for optimizer in (nesterov(schedule, weight_decay=0.1), reference):
        params = {"kernel": jnp.ones((2, 2)), "scale": jnp.ones(2)}
        state = optimizer.init(params)
        for _ in range(4):
            updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        results.append(np.append(*params.values()))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_a_slow_step_never_sees_a_reused_slot(fit):
    def slow(params, state, batch, key, train):
        delay = jax.lax.fori_loop(0, 3_000_000, lambda _, x: jnp.sin(x), params["dense"]["b"])
        _, late = jax.lax.optimization_barrier((jax.lax.stop_gradient(delay), batch))
        late["y"] += 0 * jax.lax.stop_gradient(delay)
        return regression.loss(params, state, late, key, train)

    result = fit(regression.build(None, slow), steps=10)
    np.testing.assert_allclose(
        regression.flat(result.params), regression.one_process(10), atol=1e-5
    )


@pytest.mark.parametrize("damage", ["cut short", "zeroed weights"])
def test_resume_passes_over_a_damaged_checkpoint(fit, out, capsys, damage):
    whole = fit(steps=6, checkpoint_every=3)
    newest = checkpoints(out)[-1]
    content, weights = newest.read_bytes(), np.asarray(whole.params["dense"]["w"]).tobytes()
    newest.write_bytes(
        content[:999] if damage == "cut short" else content.replace(weights, bytes(20))
    )
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"split": "tra')

    resumed = fit(resume=True)
    assert "step-00000006.h5 is damaged" in capsys.readouterr().out
    np.testing.assert_array_equal(resumed.params["dense"]["w"], whole.params["dense"]["w"])
    assert [line["step"] for line in launch.metrics(out, "train")] == [4, 6]


def test_a_failed_save_leaves_the_previous_checkpoint(fit, out, monkeypatch):
    fit(steps=2)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoint, "add", full)
    with pytest.raises(JobError, match="No space left"):
        fit(resume=True, steps=4)
    assert [checkpoint.verify(path).step for path in checkpoints(out)] == [2]


def test_resume_starts_in_an_empty_folder_and_leaves_a_finished_run_alone(fit, out):
    first = fit(resume=True, steps=3)
    before = launch.metrics(out)
    again = fit(resume=True, steps=3)
    assert launch.metrics(out) == before
    assert (again.step, again.validation) == (3, first.validation)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, "--seed is 1, but the run was started with 0"),
        ({"resume": True, "batch_size": 30}, "--batch-size is 30"),
        ({"resume": True, "arrays": ["x", "y"]}, "--arrays is .* started without it"),
        ({"resume": True, "exchange": "ring16"}, "sends 16 bits, but the run was started with 32"),
        ({"resume": True, "accumulate": 2}, "--accumulate is 2"),
        ({"resume": True, "monitor": "y:max"}, "picked by --monitor loss:min"),
        ({"resume": True, "steps": 1}, "at step 2, past the 1"),
        ({"resume": True, "exchange": "avg"}, "the rule is avg,every=8, not cdd"),
    ],
)
def test_a_run_is_never_overwritten_or_turned_into_another(fit, out, options, message):
    fit(steps=2)
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    with pytest.raises(bspmpi.UsageError, match=message):
        fit(**options)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


def test_bfloat16_weights_survive_a_checkpoint(fit, out):
    def init(key, batch):
        params, state = regression.init(key, batch)
        return jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params), state

    model = dataclasses.replace(regression.build(None), init=init)
    whole = fit(model, steps=4, checkpoint_every=2)
    checkpoints(out)[-1].unlink()
    resumed = fit(model, resume=True)
    assert resumed.params["dense"]["w"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(resumed.params["dense"]["w"], whole.params["dense"]["w"])


def test_a_diverging_run_stops_and_saves_nothing_non_finite(fit, out):
    with pytest.raises(JobError, match=r"finite|nan|inf"):
        fit(bspmpi.Model(regression.init, regression.loss, optax.sgd(1e6)), checkpoint_every=1)
    assert all(np.isfinite(array).all() for array in launch.saved(out).values())


def test_state_that_overflows_is_not_saved(fit, out):
    overflowing = with_loss(lambda x, rest: (x, ({**rest[0], "last_y": jnp.inf}, {})))
    with pytest.raises(JobError, match="model_state/last_y is not finite"):
        fit(overflowing, steps=2)
    assert not checkpoints(out)


class TwoLogits(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(x.mean((1, 2))))


def with_state(**changed):
    return with_loss(lambda losses, rest: (losses, ({**rest[0], **changed}, {})))


def with_loss(change):
    return regression.build(None, lambda *arguments: change(*regression.loss(*arguments)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "--lr would have no effect"),
        ({"lr": 0.1, "model": bspmpi.Model(0, 0, lambda _: optax.sgd(1))}, "--lr would have no"),
        ({"exchange": "bspmpi:Rule"}, "must define gradients"),
        ({"model": bspmpi.Model(lambda *_: ({"n": 1}, {}), 0)}, "params/n is int32"),
        ({"image_size": 32}, "--image-size would have no effect"),
        ({"sync_every": 2}, "--sync-every would have no effect"),
        ({"exchange": "gosgd,ps"}, "peer to peer"),
        ({"exchange": "ring,ar"}, "more than one transport"),
        ({"exchange": "avg16"}, "write avg,auto16"),
        ({"exchange": "avg,evry=4"}, "avg has no setting 'evry'.*every, delay"),
        ({"exchange": "cdd,every=4"}, "cdd has no setting 'every'"),
        ({"exchange": "avg,every=0"}, "every must be a whole number of steps"),
        ({"exchange": "avg,every=4,every=5"}, "sets every twice"),
        ({"exchange": "avg,every=4", "sync_every": 5}, "Give only one"),
        ({"exchange": "cdd,delay=-1"}, "delay must be from 0 to 64"),
        ({"exchange": "avg,delay=1,xla"}, "cannot run an exchange in the background"),
        ({"exchange": "powersgd,rank=1.5"}, "rank must be a whole number"),
        ({"exchange": "topk,fraction=nan"}, "fraction must be above 0"),
        ({"exchange": "avg", "shard_optimizer": True}, "only under cdd"),
        ({"batch_size": 241}, "more than the 240 training samples"),
        ({"steps": 0}, "--steps must be a whole number, at least 1"),
        ({"steps": 1, "epochs": 1}, "Give one"),
        ({"data": "nowhere.h5"}, "no data file nowhere.h5"),
        ({"model": "nowhere.py"}, "no file nowhere.py"),
        ({"model": "no.such:thing"}, "no module no.such"),
        ({"model": "regression:biuld"}, "Did you mean build"),
        ({"model": lambda data: 3}, "not a bspmpi.Model"),
        ({"model": with_loss(lambda losses, rest: (losses.mean(), rest))}, "one value for each"),
        ({"model": with_loss(lambda losses, rest: losses)}, "must return"),
        ({"model": with_loss(lambda losses, rest: (losses, ({}, {})))}, "model_state starts as"),
        ({"model": bspmpi.classifier(TwoLogits()), "data": None}, "the data has 10 classes"),
        ({"model": "resnet50", "data": None, "classes": 9}, "Pass --classes 10"),
        ({"model": bspmpi.Model(lambda *_: ({"f": abs}, {}), 0)}, "params/f is a builtin"),
        ({"model": with_loss(lambda losses, rest: (losses > 1, rest))}, "bool, which has no grad"),
        ({"model": with_state(last_y=jnp.zeros(2))}, r"last_y starts as float32\[\], and a step"),
        ({"model": with_state(last_y=jnp.zeros(2)), "accumulate": 2}, "last_y starts as"),
        (
            {"model": lambda data: bspmpi.classifier(nn.Dense(3)), "data": None},
            "Dense must take `train`",
        ),
        ({"model": lambda data: bspmpi.classifier(TwoLogits)}, "not the class TwoLogits"),
        ({"model": lambda data: bspmpi.classifier(TwoLogits(), optax.sgd(1))}, "optimizer=..."),
        ({"model": "mlp", "set": ["dropout=1.5"]}, "dropout must be at least 0 and under 1"),
        ({"accumulate": 7}, "in 7 micro-batches each .* Pass 56 or 63"),
        ({"optimizer": "adamw"}, "--optimizer would have no effect"),
        ({"schedule": "step"}, "--schedule would have no effect"),
        ({"label_smoothing": 0.1}, "--label-smoothing would have no effect"),
        ({"sync_bn": True}, "--sync-bn would have no effect"),
        ({"sync_bn": True, "exchange": "avg"}, "at every step with the same weights"),
        ({"precision": "fp16"}, "one of float32, bf16"),
        ({"monitor": "los"}, "Did you mean loss"),
        ({"monitor": "y"}, "y:min or y:max"),
        ({"time_limit": "soon"}, "not a length of time"),
        ({"model": "mlp", "set": ["widht=3"]}, "Did you mean width"),
        ({"model": "mlp", "set": ["width=wide"]}, "width must be a whole number"),
    ],
)
def test_bad_input_is_refused_by_name_and_leaves_no_folder(fit, out, options, message):
    with pytest.raises(bspmpi.UsageError, match=message):
        fit(**options)
    assert not out.exists()


def test_an_import_error_in_the_users_file_is_not_hidden(fit, tmp_path):
    (tmp_path / "net.py").write_text("import not_installed_anywhere")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        fit(str(tmp_path / "net.py"))


def test_a_resume_on_other_data_of_the_same_shape_is_refused(fit, table):
    fit(steps=2)
    with h5py.File(table, "r+") as file:
        file["train/x"][...] *= 2
    with pytest.raises(bspmpi.UsageError, match="the checksum of the training x"):
        fit(resume=True, steps=4)


def test_a_job_that_another_overtook_while_it_started_changes_nothing(fit, out):
    def overtaken(data):
        fit(steps=8)
        return regression.build(data)

    with pytest.raises(bspmpi.UsageError, match="another job wrote"):
        fit(overtaken, resume=True, steps=4)
    assert [line["step"] for line in launch.metrics(out, "val")] == [4, 8]


def test_a_run_that_died_before_its_first_checkpoint_starts_again_by_its_config(fit, out):
    whole = fit(launch.REGRESSION, steps=3, seed=5)
    checkpoints(out)[0].unlink()
    again = bspmpi.fit(resume=True, out=out)
    np.testing.assert_array_equal(regression.flat(again.params), regression.flat(whole.params))
    with pytest.raises(bspmpi.UsageError, match=r"MODEL is .*weighted"):
        fit(f"{launch.REGRESSION}:weighted", resume=True)


def test_a_longer_run_says_what_becomes_of_the_rate(fit, out, capsys):
    fit(regression.noisy, steps=4, lr=0.1, log_every=1)
    fit(regression.noisy, resume=True, steps=8)
    assert "the run was 4 steps long" in (shown := capsys.readouterr().out)
    assert "goes on at 0.05," in shown
    assert launch.metrics(out, "train")[4]["lr"] == pytest.approx(0.05)


def test_the_time_limit_stops_a_run_and_an_unfinished_validation_is_made_up(fit, out):
    whole = fit(steps=2, eval_every=1, out=out.with_name("whole"))
    stopped = fit(steps=2, eval_every=1, time_limit=0.001)
    assert (stopped.step, stopped.finished, launch.metrics(out, "val")) == (1, False, [])
    with (out / "metrics.jsonl").open("a") as file:  # as a resume that was killed would leave it
        file.write('{"split": "val", "step": 1}\n')
    assert fit(resume=True).finished
    timeless = [[{**x, "seconds": 0} for x in launch.metrics(path)] for path in (out, whole.out)]
    assert timeless[0] == timeless[1]


def test_a_torn_cache_entry_is_dropped(tmp_path):
    whole = compress_executable(bytes(range(256)))
    for name, content in {"whole": whole, "torn": whole[:-9], "empty": b""}.items():
        (tmp_path / f"{name}-cache").write_bytes(content)
        (tmp_path / f"{name}-atime").write_bytes(bytes(8))
    drop_torn_entries(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]


def test_a_config_file_saved_on_windows_works_and_arguments_win(fit, out, tmp_path):
    config = tmp_path / "recipe.toml"
    config.write_bytes(b"\xef\xbb\xbfepochs = 9\r\nlog-every = 1\r\n")
    fit(config=config, steps=2)
    assert [line["step"] for line in launch.metrics(out, "train")] == [1, 2]

    config.write_text("batchsize = 3")
    with pytest.raises(bspmpi.UsageError, match="Did you mean batch_size"):
        fit(config=config)


def test_a_checkpoint_of_format_1_resumes(table, out):
    """The file holds the first 3 of these 6 steps. It must never be written again."""
    model = bspmpi.Model(regression.init, regression.loss)
    whole = bspmpi.fit(model, data=table, out=out.with_name("whole"), batch_size=60, steps=6)
    shutil.copytree(launch.ROOT / "tests/data/run-v1", out)
    resumed = bspmpi.fit(model, data=table, out=out, resume=True)
    np.testing.assert_allclose(*(regression.flat(x.params) for x in (resumed, whole)), atol=1e-6)
    assert launch.metrics(out, "train")[0]["samples"] == 240
