"""Reads data as a loader process does, but in this one."""

import h5py
import numpy as np
from launch import ROOT

from bspmpi.loaders.data import Data
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.sources import hdf5, open_dataset
from bspmpi.loaders.spec import Needs
from bspmpi.loaders.worker import Batches
from bspmpi.options import DataOptions

CLEAN = ROOT / "tests/data/clean.h5"
NATIVE = "train/images train/labels val/images val/labels"
with h5py.File(CLEAN, locking=False) as _file:
    X, Y, VAL_X, VAL_Y = (_file[name][:] for name in NATIVE.split())


def form(names=NATIVE, images=lambda a: a, labels=lambda a: a):
    return dict(
        zip(names.split(), (images(X), labels(Y), images(VAL_X), labels(VAL_Y)), strict=False)
    )


def write(path, arrays, **how):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **how)
    return path


def reading(data, **options):
    options = DataOptions.of({"data": data, **options})
    dataset = open_dataset(options.data, options.val_data)
    return Data(lambda: dataset, options, lambda function, *arguments: function(*arguments))


def as_images(data, **options):
    """As a classifier gets it."""
    found = reading(data, **options)
    found.resolve(Needs(images=True, labels=True, inputs=()))
    return found


def as_arrays(data, **options):
    """As a plain model gets it."""
    found = reading(data, **options)
    found.resolve(Needs())
    return found


def batches(view, counters, size=16, rank=0, ranks=1):
    source = Batches(view, Sampler(view.count, size, 0, rank, ranks, view.train, view.blocks()))
    for counter in counters:
        batch = {name: np.zeros(*kind) for name, kind in source.fields.items()}
        source.fill(counter, batch)
        yield batch


def seen_by_a_classifier(data, **options):
    found = as_images(data, **options)
    seen = {
        "train": list(batches(found.views["train"], range(4))),
        "val": list(batches(found.views[found.spec.validation], range(1))),
        "classes": len(found.spec.class_names),
        **found.spec.normalisation.arrays(),
    }
    hdf5._reader.cache_clear()  # Closes the files, which a test may go on to change.
    return seen


def assert_reads_like_clean(data, **options):
    np.testing.assert_equal(seen_by_a_classifier(data, **options), seen_by_a_classifier(CLEAN))
