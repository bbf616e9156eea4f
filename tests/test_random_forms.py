"""One data set, written in random ordinary forms, is read to the same samples or refused."""

import dataclasses
import tempfile
from pathlib import Path

import h5py
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import VAL_X, VAL_Y, X, Y, as_images, batches

from bspmpi import UsageError

SPLITS = {"train": (X[:, 4:14, 6:18], Y), "val": (VAL_X[:, 4:14, 6:18], VAL_Y)}
NAMES = ["{split}/images {split}/labels", "x_{split} y_{split}", "{Split}/Data {Split}/Target"]
NAMES += ["images/{split} labels/{split}", "{split}X {split}Y"]
PIXELS = [
    lambda x: x,
    lambda x: x.astype("f4") / 255,
    lambda x: x / 255,
    lambda x: x.astype("f4"),
    lambda x: x.astype(">i2"),
]
WORDS = np.array([b"a", b"b2", b"b10", b"c"])
LABELS = [
    lambda y: y,
    lambda y: y.astype("u1"),
    lambda y: y.astype("f4")[:, None],
    lambda y: y + 1,
    lambda y: (y + 1.0)[None],
    lambda y: np.eye(4)[y],
    lambda y: WORDS[y],
    lambda y: 10**6 * (y + 1),
]
STORAGE = [{}, {"chunks": True}, {"compression": "gzip"}, {"compression": "lzf", "shuffle": True}]


@dataclasses.dataclass(frozen=True)
class Form:
    axes: tuple
    pixels: int
    labels: int
    storage: int


forms = st.builds(
    Form,
    st.sampled_from([(0, 1, 2, 3), (0, 3, 1, 2), (1, 2, 3, 0), (3, 1, 2, 0)]),
    *(st.integers(0, len(choices) - 1) for choices in (PIXELS, LABELS, STORAGE)),
)


def add(path, names, form, x, y):
    with h5py.File(path, "a") as file:
        arrays = PIXELS[form.pixels](x).transpose(form.axes), LABELS[form.labels](y)
        for name, array in zip(names.split(), arrays, strict=True):
            file.create_dataset(name, data=array, **STORAGE[form.storage])


def read_back(folder):
    data = as_images(folder)
    found = {}
    for split, view in data.views.items():
        still = dataclasses.replace(
            view, train=False, crop=dataclasses.replace(view.crop, random=False)
        )
        (found[split],) = batches(still, [0], view.count)
    return found


@settings(max_examples=150)
@given(
    names=st.sampled_from(NAMES),
    usual=forms,
    odd=forms,
    differs=st.sampled_from([None, None, "axes", "pixels", "labels", "storage"]),
    odd_file=st.integers(0, 3),
    edges=st.sampled_from([(), (24,), (14, 31)]),
)
def test_no_form_is_misread(names, usual, odd, differs, odd_file, edges):
    """One shard or split may be stored otherwise than the rest. Only then may it be refused."""
    odd = dataclasses.replace(usual, **({differs: getattr(odd, differs)} if differs else {}))
    shards = np.split(np.arange(len(Y)), edges)
    files = [("train", rows) for rows in shards] + [("val", slice(None))]
    with tempfile.TemporaryDirectory() as folder:
        for number, (split, rows) in enumerate(files):
            path = Path(folder, f"{split}-{number}.h5" if edges else "all.h5")
            x, y = SPLITS[split]
            own_names = names.format(split=split, Split=split.title())
            add(path, own_names, odd if number == odd_file else usual, x[rows], y[rows])
        try:
            found = read_back(folder)
        except UsageError:
            assert odd != usual
            return
    for split, (x, y) in SPLITS.items():
        np.testing.assert_allclose(found[split]["image"], x, atol=1e-3)
        np.testing.assert_array_equal(found[split]["label"], y)
