"""A user's own data set: `function(split)` gives something with a length and samples."""

import functools
import random
import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Array, Column, Dataset, Split
from bspmpi.loaders.images import from_pillow


def open_function(reference: str, with_test: bool = False) -> Dataset:
    """The function is asked for a test split only if that is wanted."""
    reference = plugins.absolute(reference)
    splits = {}
    for split in ("train", "val", "test") if with_test else ("train", "val"):
        if arrays := _arrays(reference, split):
            listed = getattr(_samples(reference, split), "classes", ())
            class_names = tuple(map(str, listed)) if isinstance(listed, Collection) else ()
            splits[split] = Split(arrays, class_names)
    if {"val", "test"} <= splits.keys() and _starts_alike(splits["val"], splits["test"]):
        del splits["test"]  # The function gives its validation data for any other word.
    if not splits:
        raise UsageError(f"{reference} gave no samples for the split 'train'.")
    return Dataset(reference, splits)


def as_arrays(sample: Any, origin: str) -> dict[str, Array]:
    if isinstance(sample, tuple | list) and len(sample) >= 2:  # as torchvision's data sets give
        others = (f"item_{place}" for place in range(2, len(sample)))
        sample = dict(zip(("images", "labels", *others), sample, strict=True))
    if not isinstance(sample, Mapping):
        found = "None" if sample is None else f"a {type(sample).__name__}"
        raise UsageError(f"{origin} is {found}, not a dict of arrays or an (image, label) pair.")
    return {str(name): _as_array(str(name), value, origin) for name, value in sample.items()}


def _as_array(name: str, value: Any, origin: str) -> Array:
    # A Pillow image may hold palette indices or inks. In a mask, the indices are the point.
    if getattr(value, "mode", None) in ("P", "CMYK") and names.called(names.IMAGES, [name]):
        return from_pillow(value)
    try:
        return np.asarray(value)
    except ValueError:
        raise UsageError(f"{name} in {origin} is not a rectangular array.") from None


def _starts_alike(one: Split, other: Split) -> bool:
    return one.arrays.keys() == other.arrays.keys() and all(
        column.count == other.arrays[name].count
        and np.array_equal(column[0], other.arrays[name][0])
        for name, column in one.arrays.items()
    )


class PythonColumn(Column):
    costly = True

    def __init__(self, reference: str, split: str, name: str) -> None:
        self._source, self.name = (reference, split), name
        self.count = len(_samples(reference, split))
        self.shape, self.dtype = self[0].shape, self[0].dtype

    def __getitem__(self, index: int) -> Array:
        sample = _sample(*self._source, index)
        if self.name not in sample:
            raise UsageError(f"{self.name} is missing from {self.where(index)}.")
        return sample[self.name]

    @property
    def origin(self) -> str:
        return self._source[0]

    def where(self, index: int) -> str:
        return f"{self._source[1]} sample {index} of {self._source[0]}"


def _arrays(reference: str, split: str) -> dict[str, Column]:
    samples = _samples(reference, split)
    if samples is None:
        return {}
    if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
        raise UsageError(
            f"{reference} gave a {type(samples).__name__}, which lacks __len__ or __getitem__."
        )
    first = _sample(reference, split, 0) if len(samples) else {}
    return {name: PythonColumn(reference, split, name) for name in first}


@functools.cache
def _samples(reference: str, split: str) -> Any:
    function = plugins.load(reference)
    # It may split or make up its samples at random, and must do so alike in every process.
    seed_global_generators(0)
    try:
        return function(split)
    except Exception as error:
        if split != "train":
            error.add_note(f"If there is no {split} split, {reference} should return None.")
        raise


@functools.lru_cache(maxsize=1)  # One call serves all of a sample's columns.
def _sample(reference: str, split: str, index: int) -> dict[str, Array]:
    return as_arrays(_samples(reference, split)[index], f"{split} sample {index} of {reference}")


def seed_global_generators(seed: int) -> None:
    """PyTorch-style data sets draw from these. Seeded, a batch is still a function of the seed."""
    _sample.cache_clear()
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
