"""A user's own data set: `function(split)` gives something with a length and samples."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders.columns import Array, Column
from bspmpi.loaders.dataset import Dataset, Split


def open_function(reference: str) -> Dataset:
    reference = plugins.absolute(reference)
    train, val = _split(reference, "train"), _split(reference, "val")
    if not train:
        raise UsageError(f"{reference} gave no samples for the split 'train'.")
    class_names = tuple(map(str, getattr(_samples(reference, "train"), "classes", ())))
    return Dataset(reference, train, val, class_names=class_names, random=True)


def as_arrays(sample: Any, origin: str) -> dict[str, Array]:
    if isinstance(sample, tuple | list) and len(sample) == 2:  # as torchvision's data sets give
        sample = dict(zip(("images", "labels"), sample, strict=True))
    if not isinstance(sample, Mapping):
        raise UsageError(f"{origin} must be a dict of arrays, not a {type(sample).__name__}.")
    return {str(name): np.asarray(value) for name, value in sample.items()}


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
    return plugins.load(reference)(split)


@functools.lru_cache(maxsize=1)  # One call serves all of a sample's columns.
def _sample(reference: str, split: str, index: int) -> dict[str, Array]:
    return as_arrays(_samples(reference, split)[index], f"a sample of {reference}")


forget_last_sample = _sample.cache_clear
