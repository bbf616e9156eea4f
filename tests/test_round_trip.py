"""Every form of data gives the native file's numbers, to every command, prepared or not."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import launch
import numpy as np
import pytest
from commands import evaluated, prepared, probabilities
from reading import VAL_X, VAL_Y, X, Y, form, write
from test_data_forms import HICKLES, SAME, WORDS

import bspmpi

NET = """
import jax.numpy as jnp

import bspmpi

def build(data):
    classes = data.classes

    def init(key, x):
        return {"w": jnp.zeros((x[0].size, classes))}, {}

    def apply(params, state, x, key, train):
        return x.reshape(len(x), -1) @ params["w"] / x[0].size ** 0.5, state

    return bspmpi.classifier(bspmpi.Network(init, apply), arrays=data.classifier_arrays)
"""
DATA_SET = """
from reading import VAL_X, VAL_Y, X, Y

class Pairs(list):
    {attribute}

def pairs(split):
    if split not in ("train", "val"):
        return None
    images, index = (X, Y) if split == "train" else (VAL_X, VAL_Y)
    values = {values}
    return Pairs((image, values[k % len(values)]) for image, k in zip(images, index))
"""
TRAINING = {"batch_size": 16, "lr": 0.5, "steps": 4, "checkpoint_every": 2, "eval_every": 2}
# Forms from SAME that make one file: its names and further arrays, its images, and its labels.
MIXES = [
    ("keras names", "channels first", "from 1"),
    ("camel case", "samples last", "one-hot columns"),
    ("glued", "floats to 1", "one-hot"),
    ("capitals", "doubles to 1", "column"),
    ("nested", "doubles to 255", "row"),
    ("split last", "png files", "unicode"),
    ("only val named", "channels first", "large ids"),
    ("class list", "big-endian", "big-endian"),
    ("extras", "extras", "from 1"),
    ("a name a sample", "a name a sample", "fixed strings"),
]
MIXES += [(name, name, name) for name in SAME if not any(name in mix for mix in MIXES)]


class Case(NamedTuple):
    make: Callable  # Writes the data in a folder, and returns what --data takes.
    classes: int = 4
    rows: bool = False
    to_prepare: tuple = ()


def mixed(names, images, labels):
    x, _, val_x, _, *_ = SAME[images].values()
    _, y, _, val_y, *_ = SAME[labels].values()
    arrays = SAME[names] | dict(zip(SAME[names], (x, y, val_x, val_y), strict=False))
    if "test/labels" in arrays:
        arrays["test/labels"] = y
    # Without --size, prepare takes encoded images to vary in size.
    to_prepare = ("--size", X.shape[1]) if images == "png files" else ()
    return Case(lambda folder: write(folder / "raw.h5", arrays), to_prepare=to_prepare)


def features(images):
    return images[:, 8::8, 8::8, 0].reshape(len(images), -1).astype("f4") / 255


def table(values):
    names = "train/x train/labels val/x val/labels"
    arrays = form(names, features, lambda index: np.array(values)[index % len(values)])
    return Case(lambda folder: write(folder / "raw.h5", arrays), len(values), rows=True)


def data_set(values, attribute="pass"):
    def make(folder):
        (folder / "mine.py").write_text(DATA_SET.format(values=values, attribute=attribute))
        return f"{folder}/mine.py:pairs"

    return Case(make, len(values))


def shards(folder):
    for number, part in enumerate([slice(1), slice(1, 30), slice(30, None)]):
        write(folder / f"shards/train-{number}.h5", {"x": X[part], "y": Y[part] + 1})
    return write(folder / "shards/val.h5", {"x": VAL_X, "y": VAL_Y + 1}).parent


CASES = {
    **{", ".join(dict.fromkeys(mix)): mixed(*mix) for mix in MIXES},
    "rows from 0": table([0, 1, 2, 3]),
    "rows from 1": table([1, 2, 3, 4]),
    "rows of signs": table([-1, 1]),
    "rows with text": table(WORDS),
    "python signs": data_set([-1, 1]),
    "python from 1": data_set([1, 2]),
    "python with classes": data_set([0, 1, 2, 3], "classes = ['top', 'coat', 'bag', 'boot']"),
    "shards from 1": Case(shards),
    "theano-mpi": Case(lambda folder: HICKLES[0]),
}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    path = tmp_path_factory.mktemp("code") / "net.py"
    path.write_text(NET)
    return str(path)


@pytest.fixture(scope="module")
def native(tmp_path_factory, net):
    """The result and the probabilities of a run on the same samples, with labels from 0."""

    @functools.cache
    def native(classes, rows):
        folder = tmp_path_factory.mktemp("native")
        if rows:
            path = table(range(classes)).make(folder)
        else:
            path = write(folder / "raw.h5", form(labels=lambda index: index % classes))
        result = bspmpi.fit(net, data=path, out=folder / "run", **TRAINING)
        return result, probabilities(folder / "run", path)

    return native


QUICK = ("keras names, channels first, from 1", "own class lists", "python signs")


@pytest.mark.parametrize("name", [x if x in QUICK else launch.slow(x) for x in CASES])
def test_a_form_of_data_gives_the_same_numbers_everywhere(tmp_path, net, native, name):
    case = CASES[name]
    reference, expected = native(case.classes, case.rows)
    truth = VAL_Y % case.classes
    loss = -np.log(expected[np.arange(len(truth)), truth]).mean()
    confusion = np.zeros((case.classes, case.classes), int)
    np.add.at(confusion, (truth, expected.argmax(1)), 1)
    assert abs(loss - np.log(case.classes)) > 0.005, "the weights must have moved from zero"

    def assert_trains_alike(*model, **options):
        result = bspmpi.fit(*model, **options)
        np.testing.assert_allclose(result.params["w"], reference.params["w"], atol=1e-5)
        assert result.validation["loss"] == pytest.approx(loss, rel=1e-5)

    def assert_infers_alike(run, data):
        found = evaluated(run, data=None if data == trained_on[run] else data)
        assert found["loss"] == pytest.approx(loss, rel=1e-5)
        assert found["confusion"] == confusion.tolist()
        np.testing.assert_allclose(probabilities(run, data), expected, atol=1e-5)

    raw = case.make(tmp_path)
    converted = prepared(raw, tmp_path / "prepared.h5", *case.to_prepare)
    direct, after = tmp_path / "direct", tmp_path / "after"
    trained_on = {direct: raw, after: converted}
    for run, data in trained_on.items():
        assert_trains_alike(net, data=data, out=run, **TRAINING)
        assert_trains_alike(config=run / "config.toml", out=f"{run}-again")
        launch.checkpoints(run)[-1].unlink()
        assert launch.saved_steps(run) == [2]
        assert_trains_alike(out=run, resume=True)
        assert_infers_alike(run, raw)
        assert_infers_alike(run, converted)
    assert bspmpi.load(after).class_names == bspmpi.load(direct).class_names
