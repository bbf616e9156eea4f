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


def open_function(reference: str) -> Dataset:
    reference = plugins.absolute(reference)
    train, val = _split(reference, "train"), _split(reference, "val")
    if not train:
        raise UsageError(f"{reference} gave no samples for the split 'train'.")
    lists = (getattr(_samples(reference, split), "classes", ()) for split in ("train", "val"))
    listed, val_listed = (tuple(map(str, x)) if isinstance(x, Collection) else () for x in lists)
    return Dataset(reference, train, val, (), listed, val_listed, random=True)


def as_arrays(sample: Any, origin: str) -> dict[str, Array]:
    if isinstance(sample, tuple | list) and len(sample) == 2:  # as torchvision's data sets give
        sample = dict(zip(("images", "labels"), sample, strict=True))
    if not isinstance(sample, Mapping):
        raise UsageError(f"{origin} must be a dict of arrays, not a {type(sample).__name__}.")
    return {str(name): _as_array(str(name), value, origin) for name, value in sample.items()}


def _as_array(name: str, value: Any, origin: str) -> Array:
    # A Pillow image may hold palette indices or inks. In a mask, the indices are the point.
    if getattr(value, "mode", None) in ("P", "CMYK") and names.called(names.IMAGES, [name]):
        value = value.convert("RGB")
    try:
        return np.asarray(value)
    except ValueError:
        raise UsageError(f"{name} in {origin} is not a rectangular array.") from None


class PythonColumn(Column):
    def __init__(self, reference: str, split: str, name: str) -> None:
        self._source, self.name = (reference, split), name
        self.count = len(_samples(reference, split))
        self.shape, self.dtype = self[0].shape, self[0].dtype

    def __getitem__(self, index: int) -> Array:
        sample = _sample(*self._source, index)
        if self.name not in sample:
            raise UsageError(f"{self.where(index)} is missing.")
        return sample[self.name]

    def where(self, index: int) -> str:
        return f"{self.name} of {self._source[1]} sample {index} of {self._source[0]}"


def _split(reference: str, split: str) -> Split:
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
        if split == "val":
            error.add_note(f"If there is no validation split, {reference} should return None.")
        raise


@functools.lru_cache(maxsize=1)  # One call serves all of a sample's columns.
def _sample(reference: str, split: str, index: int) -> dict[str, Array]:
    return as_arrays(_samples(reference, split)[index], f"a sample of {reference}")


def seed_global_generators(seed: int) -> None:
    """PyTorch-style data sets draw from these. Seeded, a batch is still a function of the seed."""
    _sample.cache_clear()
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
