"""A run means the same to train, --config, --resume, evaluate, predict and prepare."""

import dataclasses
import shutil
import sys
import tomllib

import h5py
import jax.numpy as jnp
import launch
import numpy as np
import optax
import pytest
import regression
import tomli_w
from commands import evaluated, prepared, probabilities
from reading import write

import bspmpi
from bspmpi import Recipe, UsageError
from bspmpi.errors import JobError

LINEAR = {"set": {"depth": 0}, "batch_size": 20, "lr": 0.02, "steps": 20}
# With the whole table in each batch and a constant learning rate, `descent` gives the weights.
DESCENT = {"batch_size": regression.TRAIN, "schedule": "constant", "warmup_steps": 0}
NET = """
import optax
import regression
from factors import HELPER_FACTOR

import bspmpi

MODEL_FACTOR = 1

def loss(params, state, batch, key, train):
    losses, rest = regression.loss(params, state, batch, key, train)
    return MODEL_FACTOR * HELPER_FACTOR * losses, rest

def build(data):
    return bspmpi.Model(regression.init, loss, optimizer=optax.sgd)
"""
ROWS = """
import numpy as np

def data(split):
    index = np.arange({{"train": 80, "val": 40}}[split]) % 2
    x = np.random.default_rng(len(index)).normal(size=(len(index), 4)) + 3 * index[:, None] - 1.5
    labels = np.array({values})[index]
    return [{{"x": row, "labels": label}} for row, label in zip(x.astype("f4"), labels)]
"""
RULE = """
import jax

import bspmpi

class Halved(bspmpi.Rule):
    def gradients(self, link, grads, state):
        return jax.tree.map(lambda grad: grad / 2, link.mean(grads)), state
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with a least-squares model, a module that it imports, and its data."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "net.py").write_text(NET)
    (folder / "factors.py").write_text("HELPER_FACTOR = 1\n")
    regression.write_table(folder / "table.h5")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    sys.modules.pop("factors", None)


def train(project, run="run", **options):
    options = {"data": project / "table.h5", "out": project / run, **DESCENT, **options}
    bspmpi.fit(str(project / "net.py"), **options)
    return project / run


def descent(rates, weights=regression.START, clip=np.inf):
    for rate in rates:
        gradient = regression.gradient(weights, regression.arrays(regression.TRAIN))
        weights = weights - rate * gradient * min(1, clip / np.linalg.norm(gradient))
    return weights


def validation_loss(weights):
    return regression.losses(weights, regression.arrays(regression.VAL)).mean()


def weights_of(run):
    return regression.flat(bspmpi.load(run).params)


def assert_weights(run, expected):
    np.testing.assert_allclose(weights_of(run), expected, rtol=1e-4, atol=1e-5)


def config_of(run):
    return tomllib.loads((run / "config.toml").read_text())


def edit_config(run, **values):
    (run / "config.toml").write_text(tomli_w.dumps(config_of(run) | values))


def double_the_loss(path):
    """The file keeps its size, so that a stale .pyc could pass for it."""
    path.write_text(path.read_text().replace("_FACTOR = 1", "_FACTOR = 2"))


def pictures(count, classes):
    """Noisy images with a pattern for each class, and their class indices."""
    patterns = np.random.default_rng(0).integers(128, size=(classes, 8, 8, 3))
    index = np.arange(count) % classes
    noise = np.random.default_rng(count).integers(128, size=(count, 8, 8, 3))
    return (patterns[index] + noise).astype("u1"), index


def write_pictures(path, counts, classes=4, first=0):
    arrays = {}
    for split, count in counts.items():
        images, index = pictures(count, classes)
        arrays |= {f"{split}/images": images, f"{split}/labels": index + first}
    return write(path, arrays)


def linear_probabilities(run, images):
    trained = bspmpi.load(run)
    x = (images - trained.normalisation["mean"]) / trained.normalisation["std"]
    odds = np.exp(x.reshape(len(x), -1) @ trained.params["fc"]["kernel"])
    odds *= np.exp(trained.params["fc"]["bias"])
    return odds / odds.sum(1, keepdims=True)


def assert_scores(found, run, images, index):
    expected = linear_probabilities(run, images)
    loss = -np.log(expected[np.arange(len(index)), index]).mean()
    assert found["loss"] == pytest.approx(loss, rel=1e-3, abs=1e-6)
    assert found["accuracy"] == pytest.approx((expected.argmax(1) == index).mean())


def keeper(**how):
    """A model whose state is the last batch that it trained on."""

    def init(key, batch):
        return {"w": jnp.ones(())}, {name: jnp.zeros_like(x) for name, x in batch.items()}

    def loss(params, state, batch, key, train):
        losses = params["w"] ** 2 * jnp.ones(len(batch["row"]))
        return losses, (dict(batch) if train else state, {})

    return bspmpi.Model(init, loss, **how)


def place_of(window, image):
    """Where the window lies in the image, as (top, left, mirrored)."""
    rows, columns = window.shape[:2]
    for top in range(image.shape[0] - rows + 1):
        for left in range(image.shape[1] - columns + 1):
            part = image[top : top + rows, left : left + columns]
            if np.array_equal(window, part):
                return top, left, False
            if np.array_equal(window, part[:, ::-1]):
                return top, left, True
    raise AssertionError("the window is no part of the image")


# Labels


@pytest.mark.parametrize("values", [(-1, 1), (1, 2)], ids=str)
def test_a_python_data_sets_labels_mean_the_same_to_every_command(tmp_path, out, values):
    (tmp_path / "rows.py").write_text(ROWS.format(values=values))
    data = f"{tmp_path}/rows.py:data"
    first = bspmpi.fit("mlp", data=data, out=out, checkpoint_every=10, **LINEAR | {"lr": 0.2})
    assert first.validation["accuracy"] > 0.95
    assert bspmpi.load(out).class_names == tuple(map(str, values))

    again = bspmpi.fit(config=out / "config.toml", out=tmp_path / "again")
    assert again.validation == pytest.approx(first.validation)
    found = evaluated(out)
    assert {name: found[name] for name in first.validation} == pytest.approx(first.validation)
    right = probabilities(out, data).argmax(1) == np.arange(40) % 2
    assert right.mean() == pytest.approx(first.validation["accuracy"])

    launch.checkpoints(out)[-1].unlink()
    assert bspmpi.fit(out=out, resume=True).validation == pytest.approx(first.validation)


def test_a_run_on_a_prepared_file_reads_a_raw_file_that_lacks_a_class(tmp_path, out):
    raw = write_pictures(tmp_path / "raw.h5", {"train": 100}, classes=10, first=1)
    bspmpi.fit("mlp", data=prepared(raw, tmp_path / "set.h5"), out=out, **LINEAR)
    images, index = pictures(50, 10)
    for absent in (0, 9):
        kept = index != absent
        arrays = {"images": images[kept], "labels": index[kept] + 1}
        found = evaluated(out, data=write(tmp_path / f"without-{absent}.h5", arrays))
        assert found["accuracy"] > 0.9
        assert_scores(found, out, images[kept], index[kept])


@pytest.mark.parametrize(
    ("stored", "indices"),
    [
        (np.array([-1, 1], "i4"), np.array([0, 1], "i4")),
        (np.array([1, 2, 3], "u1"), np.array([0, 1, 2], "u1")),
        (np.array([[-1], [1]], "f4"), np.array([[0], [1]], "f4")),
        (np.eye(3, dtype="f4"), np.eye(3, dtype="f4")),
    ],
    ids=["signs", "from 1", "a column of floats", "one-hot"],
)
def test_a_plain_model_gets_class_indices_only_if_it_asks_for_classes(tmp_path, stored, indices):
    row = np.arange(12)
    path = write(tmp_path / "a.h5", {"row": row, "labels": stored[row % len(stored)]})

    def asking(data):
        assert data.classes == len(stored)
        return keeper()

    for name, model, expected in (("asks", asking, indices), ("silent", keeper(), stored)):
        batch = bspmpi.fit(model, data=path, out=tmp_path / name, batch_size=12, steps=1).state
        wanted = expected[np.asarray(batch["row"]) % len(stored)]
        np.testing.assert_array_equal(np.asarray(batch["labels"]), wanted, strict=True)


def test_a_plain_model_learns_labels_of_minus_one_and_one(tmp_path, out):
    (tmp_path / "rows.py").write_text(ROWS.format(values=(-1, 1)))
    (tmp_path / "softmax.py").write_text(
        "import jax.numpy as jnp, optax, bspmpi\n"
        "def build(data):\n"
        "    shape = (4, data.classes)\n"
        "    def loss(params, state, batch, key, train):\n"
        "        logits, labels = batch['x'] @ params['w'], batch['labels']\n"
        "        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)\n"
        "        return losses, (state, {'accuracy': logits.argmax(-1) == labels})\n"
        "    return bspmpi.Model(lambda key, batch: ({'w': jnp.zeros(shape)}, {}), loss)\n"
    )
    options = {"data": f"{tmp_path}/rows.py:data", "batch_size": 20, "lr": 0.1, "steps": 8}
    result = bspmpi.fit(str(tmp_path / "softmax.py"), out=out, **options)
    assert result.validation["accuracy"] > 0.95
    assert evaluated(out)["accuracy"] == pytest.approx(result.validation["accuracy"])


@pytest.mark.parametrize("form", ["text", "numbers and a list"])
def test_prepare_holds_out_each_class_of_rows_and_keeps_their_names(tmp_path, out, form):
    names = np.array(["ant", "bee", "cat"], h5py.string_dtype())
    index = np.repeat([0, 1, 2], [160, 32, 8])
    labels = {"labels": names[index]} if form == "text" else {"labels": index, "classes": names}
    x = np.eye(3)[index] + np.random.default_rng(0).normal(0, 0.01, (200, 3))
    raw = write(tmp_path / "raw.h5", {"x": x.astype("f4"), **labels})
    data = prepared(raw, tmp_path / "set.h5", "--val-fraction", 0.25)
    bspmpi.fit("mlp", data=data, out=out, **LINEAR | {"steps": 1})
    counts = {entry["name"]: entry["samples"] for entry in evaluated(out)["classes"]}
    assert counts == {"ant": 40, "bee": 8, "cat": 2}


def test_a_resume_on_other_labels_is_refused(tmp_path, out):
    path = write_pictures(tmp_path / "a.h5", {"train": 256})
    bspmpi.fit("mlp", data=path, out=out, **LINEAR | {"steps": 2})
    # Evenly spaced samples keep their labels, so that a spot check would miss the change.
    others = np.setdiff1d(np.arange(256), np.linspace(0, 255, 16).astype(int))
    with h5py.File(path, "a", locking=False) as file:
        labels = file["train/labels"][:]
        labels[others] = np.roll(labels[others], 1)
        file["train/labels"][:] = labels
    with pytest.raises(UsageError, match="labels"):
        bspmpi.fit(out=out, resume=True, steps=4)
    assert launch.saved_steps(out) == [2]


# Splits

SPLITS = {"train": 40, "val": 12, "test": 20}


@pytest.fixture(scope="module")
def three_splits(tmp_path_factory):
    """A file with all three splits, and a linear classifier that was trained on it briefly."""
    home = tmp_path_factory.mktemp("splits")
    path = write_pictures(home / "set.h5", SPLITS)
    bspmpi.fit("mlp", data=path, out=home / "run", **LINEAR | {"lr": 0.002, "steps": 3})
    return path, home / "run"


@pytest.mark.parametrize("split", [None, "train", "val", "test"])
def test_evaluate_and_predict_take_the_split_that_is_asked_for(three_splits, split):
    path, run = three_splits
    images, index = pictures(SPLITS[split or "val"], 4)
    assert_scores(evaluated(run, split=split), run, images, index)
    found = probabilities(run, path, split=split)
    np.testing.assert_allclose(found, linear_probabilities(run, images), atol=1e-5)


def test_arrays_named_by_their_path_come_from_that_split(three_splits):
    path, run = three_splits
    images, index = pictures(SPLITS["test"], 4)
    for data in (None, path):
        found = evaluated(run, data=data, images="test/images", labels="test/labels")
        assert_scores(found, run, images, index)
    found = probabilities(run, path, images="test/images")
    np.testing.assert_allclose(found, linear_probabilities(run, images), atol=1e-5)


def test_a_split_that_the_data_lacks_is_refused(three_splits, tmp_path):
    path = write_pictures(tmp_path / "a.h5", {"train": 40, "val": 12})
    with pytest.raises(UsageError, match=r"\btest\b"):
        evaluated(three_splits[1], data=path, split="test")


@pytest.mark.parametrize("splits", [("train", "val", "test"), ("train", "test")], ids=" ".join)
def test_prepare_keeps_each_split_under_its_own_name(tmp_path, splits):
    raw = write_pictures(tmp_path / "raw.h5", {split: SPLITS[split] for split in splits})
    with h5py.File(prepared(raw, tmp_path / "set.h5"), locking=False) as file:
        assert set(file) & set(SPLITS) == set(splits)
        for split in splits:
            images, index = pictures(SPLITS[split], 4)
            np.testing.assert_array_equal(file[f"{split}/images"], images)
            np.testing.assert_array_equal(file[f"{split}/labels"], index)


def test_with_no_validation_split_the_test_split_is_reported(tmp_path, out):
    path = write_pictures(tmp_path / "a.h5", {"train": 40, "test": 20})
    result = bspmpi.fit("mlp", data=path, out=out, **LINEAR | {"lr": 0.002, "steps": 3})
    for found in (result.validation, evaluated(out), evaluated(out, split="test")):
        assert_scores(found, out, *pictures(20, 4))


# Images and their targets


@pytest.mark.parametrize("flip", [None, True])
def test_cropped_images_come_with_their_targets_and_masks(tmp_path, out, flip):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(32, 16, 16, 3), dtype="u1")
    targets = {
        "labels": rng.integers(2, size=(32, 5)).astype("f4"),
        "age": rng.normal(size=32).astype("f4"),
    }
    arrays = {"images": images, "mask": images[..., 0].astype("i4"), "row": np.arange(32)}
    path = write(tmp_path / "a.h5", arrays | targets)
    options = {"image_size": 14, "flip": flip, "batch_size": 32, "steps": 1}
    batch = bspmpi.fit(keeper(images=True), data=path, out=out, **options).state

    assert set(batch) == {"image", "mask", "row", "labels", "age"}
    rows = np.asarray(batch["row"])
    for name, array in targets.items():
        np.testing.assert_array_equal(batch[name], array[rows])
    normalisation = bspmpi.load(out).normalisation
    pixels = np.rint(np.asarray(batch["image"]) * normalisation["std"] + normalisation["mean"])
    assert pixels.shape == (32, 14, 14, 3)
    np.testing.assert_array_equal(batch["mask"], pixels[..., 0])
    places = [place_of(window, image) for window, image in zip(pixels, images[rows], strict=True)]
    assert len({(top, left) for top, left, _ in places}) > 3
    assert {mirrored for _, _, mirrored in places} == ({False, True} if flip else {False})


@pytest.mark.parametrize("augment", [None, True])
def test_augment_shifts_a_plain_models_images_in_their_own_form(tmp_path, out, augment):
    x = np.random.default_rng(0).integers(1, 256, size=(32, 3, 16, 16), dtype="u1")
    path = write(tmp_path / "a.h5", {"x": x, "row": np.arange(32)})
    batch = bspmpi.fit(keeper(), data=path, out=out, augment=augment, batch_size=32, steps=1).state

    assert set(batch) == {"x", "row"}
    assert (batch["x"].shape, batch["x"].dtype) == (x.shape, x.dtype)
    windows = np.asarray(batch["x"]).transpose(0, 2, 3, 1)
    padded = np.pad(x.transpose(0, 2, 3, 1), [(0, 0), (2, 2), (2, 2), (0, 0)])
    pairs = zip(windows, padded[np.asarray(batch["row"])], strict=True)
    places = {place_of(window, image) for window, image in pairs}
    if augment:
        assert len(places) > 3
        assert not any(mirrored for _, _, mirrored in places)
    else:
        assert places == {(2, 2, False)}


def test_augment_is_refused_where_the_data_has_no_images(fit):
    with pytest.raises(UsageError, match="--augment"):
        fit(augment=True, steps=1)


# Learning rates


def least_squares(optimizer, recipe=None):
    return bspmpi.Model(regression.init, regression.loss, optimizer, recipe or Recipe())


@pytest.mark.parametrize("optimizer", [optax.adam, optax.adamw], ids=["adam", "adamw"])
def test_an_adam_function_gets_adams_learning_rate(fit, out, optimizer):
    fit(least_squares(optimizer), steps=1, **DESCENT)
    # Adam's first update moves every weight by the learning rate.
    np.testing.assert_allclose(abs(weights_of(out) - regression.START), 1e-3, rtol=1e-2)
    assert config_of(out)["lr"] == pytest.approx(1e-3)


def test_an_sgd_function_gets_sgds_learning_rate(fit, out):
    fit(least_squares(lambda schedule: optax.sgd(schedule, momentum=0.9)), steps=1, **DESCENT)
    assert_weights(out, descent([0.1 * regression.TRAIN / 256]))


def test_another_optimizer_needs_its_learning_rate_given(fit, out, tmp_path):
    with pytest.raises(UsageError, match="--lr"):
        fit(least_squares(optax.lion), out=tmp_path / "refused", steps=1, **DESCENT)
    fit(least_squares(optax.lion), lr=0.01, steps=1, **DESCENT)
    np.testing.assert_allclose(abs(weights_of(out) - regression.START), 0.01, rtol=1e-2)


@pytest.mark.parametrize(
    ("scaling", "rate"), [({}, 0.01), ({"lr_batch_size": 60}, 0.04)], ids=["as given", "scaled"]
)
def test_a_recipes_learning_rate_scales_only_if_it_asks(fit, out, scaling, rate):
    fit(least_squares(optax.sgd, Recipe(lr=0.01, **scaling)), steps=2, **DESCENT)
    assert_weights(out, descent([rate, rate]))


@pytest.mark.parametrize("where", ["on the command line", "in the file"])
@pytest.mark.parametrize("lr", [None, 0.02], ids=["inferred", "given"])
def test_an_inferred_learning_rate_follows_the_batch_and_a_given_one_stays(project, out, lr, where):
    run = train(project, batch_size=60, lr=lr, steps=2)
    assert config_of(run)["lr"] == pytest.approx(lr or 0.1 * 60 / 256)
    assert ("lr" in config_of(run)["run"]["inferred"]) == (lr is None)

    change = {"batch_size": regression.TRAIN}
    if where == "in the file":
        edit_config(run, **change)
        change = {}
    bspmpi.fit(config=run / "config.toml", out=out, **change)
    assert_weights(out, descent([lr or 0.1 * regression.TRAIN / 256] * 2))


def test_an_inferred_value_that_the_user_edits_counts_as_given(project, out):
    run = train(project, batch_size=60, steps=2)
    edit_config(run, lr=0.03)
    bspmpi.fit(config=run / "config.toml", out=out, batch_size=regression.TRAIN)
    assert_weights(out, descent([0.03, 0.03]))


# Resuming with other options


@pytest.mark.parametrize(("option", "value"), [("lr", 0.1), ("clip", 1e9)])
def test_a_run_that_diverged_resumes_with_the_option_that_is_advised(project, option, value):
    with pytest.raises(JobError, match=f"--{option}"):
        train(project, lr=1000, steps=8, checkpoint_every=4, eval_every=8)
    run = project / "run"
    assert launch.saved_steps(run) == [4]
    saved = weights_of(run).astype("f8")

    assert bspmpi.fit(out=run, resume=True, **{option: value}).step == 8
    if option == "lr":
        assert_weights(run, descent([value] * 4, saved))
    else:
        assert_weights(run, descent([1000] * 4, saved, clip=value))
    (change,) = config_of(run)["run"]["changes"]
    assert (change["step"], change["option"], change["after"]) == (4, option, value)


def test_a_new_learning_rate_is_recorded_and_holds_for_later_resumes(project):
    run = train(project, lr=0.05, steps=2)
    bspmpi.fit(out=run, resume=True, lr=0.2, steps=4)
    bspmpi.fit(out=run, resume=True, steps=6)
    assert_weights(run, descent([0.05] * 2 + [0.2] * 4))
    assert config_of(run)["lr"] == 0.2
    changes = [x for x in config_of(run)["run"]["changes"] if x["option"] == "lr"]
    assert changes == [{"step": 2, "option": "lr", "before": 0.05, "after": 0.2}]


def test_a_resume_takes_an_edit_to_the_runs_config(project):
    run = train(project, lr=0.05, epochs=2)
    edit_config(run, epochs=5, lr=0.2)
    assert bspmpi.fit(out=run, resume=True).step == 5
    assert_weights(run, descent([0.05] * 2 + [0.2] * 3))
    assert (config_of(run)["epochs"], config_of(run)["lr"]) == (5, 0.2)


@pytest.mark.parametrize(("option", "value"), [("seed", 7), ("batch_size", 120)])
def test_a_resume_refuses_an_edit_that_makes_another_run_and_leaves_it(project, option, value):
    run = train(project, lr=0.05, steps=2)
    edit_config(run, steps=4, **{option: value})
    with pytest.raises(UsageError, match=option.replace("_", "[-_]")):
        bspmpi.fit(out=run, resume=True)
    assert config_of(run)[option] == value
    assert launch.saved_steps(run)[-1] == 2


def test_a_copied_runs_config_resumes_in_the_copy(project):
    run = train(project, lr=0.05, steps=2)
    copy = shutil.copytree(run, project / "copy")
    bspmpi.fit(config=copy / "config.toml", resume=True, steps=4)
    assert_weights(copy, descent([0.05] * 4))
    assert_weights(run, descent([0.05] * 2))


def test_a_rule_in_a_folder_with_commas_in_its_name_resumes(project, monkeypatch, out):
    project = project.rename(project.with_name("lr=0.1,wd=0"))
    (project / "rule.py").write_text(RULE)
    monkeypatch.chdir(project)
    run = train(project, exchange="rule.py:Halved", lr=0.1, steps=2)
    monkeypatch.chdir(project.parent)
    bspmpi.fit(config=run / "config.toml", out=out)
    assert_weights(out, descent([0.05] * 2))
    bspmpi.fit(out=run, resume=True, steps=4)
    assert_weights(run, descent([0.05] * 4))


# Code and data that move or change


@pytest.mark.parametrize("how", ["copied", "moved"])
def test_a_project_in_another_place_uses_its_own_files(project, tmp_path, out, how):
    train(project, lr=0.05, steps=2)
    if how == "moved":
        other = project.rename(tmp_path / "other")
    else:
        other = shutil.copytree(project, tmp_path / "other")
        double_the_loss(project / "net.py")
        double_the_loss(project / "factors.py")
        (project / "table.h5").write_text("no longer the data")

    loss = validation_loss(descent([0.05] * 2))
    assert evaluated(other / "run")["loss"] == pytest.approx(loss, rel=1e-4)
    bspmpi.fit(config=other / "run/config.toml", out=out)
    assert_weights(out, descent([0.05] * 2))
    bspmpi.fit(out=other / "run", resume=True, steps=4)
    assert_weights(other / "run", descent([0.05] * 4))


@pytest.mark.parametrize("file", ["net.py", "factors.py"])
def test_code_edited_since_the_checkpoint_is_refused(project, file):
    run = train(project, lr=0.05, steps=2)
    double_the_loss(project / file)
    with pytest.raises(UsageError, match="changed") as refusal:
        evaluated(run)
    assert file in str(refusal.value)
    with pytest.raises(UsageError, match="changed"):
        bspmpi.fit(out=run, resume=True, steps=4)
    assert_weights(run, descent([0.05] * 2))


@pytest.mark.parametrize("file", ["net.py", "factors.py"])
@pytest.mark.parametrize("consent", ["model", "trust_code"])
def test_edited_code_runs_with_a_note_if_it_is_named_or_trusted(project, capfd, consent, file):
    run = train(project, lr=0.05, steps=2)
    double_the_loss(project / file)
    options = {"model": str(project / "net.py")} if consent == "model" else {"trust_code": True}
    capfd.readouterr()

    loss = 2 * validation_loss(descent([0.05] * 2))
    assert evaluated(run, **options)["loss"] == pytest.approx(loss, rel=1e-4)
    assert "changed" in "".join(capfd.readouterr())
    bspmpi.fit(out=run, resume=True, steps=4, **options)
    assert "changed" in "".join(capfd.readouterr())
    assert_weights(run, descent([0.05] * 2 + [0.1] * 2))


@pytest.mark.parametrize("file", ["net.py", "factors.py"])
def test_a_second_fit_in_one_process_trains_the_edited_code(project, file):
    assert_weights(train(project, "first", lr=0.05, steps=2), descent([0.05] * 2))
    double_the_loss(project / file)
    assert_weights(train(project, "second", lr=0.05, steps=2), descent([0.1] * 2))


def test_a_recipe_can_keep_the_usual_learning_rate_from_being_scaled(fit, out):
    model = dataclasses.replace(
        regression.build(None), optimizer=None, recipe=bspmpi.Recipe(lr_batch_size=None)
    )
    fit(model, steps=1)
    assert bspmpi.load(out).header.config.lr == 0.1
