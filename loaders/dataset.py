"""A data set's splits, and what a model is told about them."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.hdf5 import StoredArray, open_file

Split = dict[str, StoredArray]


def sample_count(split: Split) -> int:
    return next((array.shape[0] for array in split.values()), 0)


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Split
    val: Split  # empty if there is none
    flip: bool = True  # whether a mirrored image keeps its label
    shift: int | None = None  # the most pixels that an image may be moved by
    epochs: int | None = None  # a run's default length, in place of the model's


def open_native(path: Path, val_path: Path | None = None) -> Dataset:
    with open_file(path) as file:
        if "train" not in file:
            raise UsageError(
                f"{path} has no /train group. It holds: {', '.join(file) or 'nothing'}."
            )
        train = _split(path, file["train"])
        val = _split(path, file["val"]) if "val" in file and not val_path else {}
        flip, shift = bool(file.attrs.get("flip", True)), file.attrs.get("shift")
    if val_path:
        with open_file(val_path) as file:
            val = _split(val_path, file.get("val") or file.get("train") or file)
    if val and _kinds(val) != _kinds(train):
        raise UsageError(f"validation samples are {_kinds(val)}, but training's {_kinds(train)}.")
    return Dataset(str(path), train, val, flip, None if shift is None else int(shift))


def _split(path: Path, group: h5py.Group) -> Split:
    split = {
        name: StoredArray.of(path, item)
        for name, item in (group.items() if isinstance(group, h5py.Group) else ())
        if isinstance(item, h5py.Dataset) and item.shape and item.dtype.kind in "biufc"
    }
    counts = {name: array.shape[0] for name, array in split.items()}
    if len(set(counts.values())) > 1:
        raise UsageError(f"the arrays in {group.name} of {path} differ in length: {counts}.")
    if not sample_count(split):
        raise UsageError(f"{group.name} in {path} holds no samples.")
    return split


def _kinds(split: Split) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in split.items()}


class DataInfo:
    """What a model's `build` function knows of the data."""

    def __init__(
        self, dataset: Dataset, classes: int | None = None, image_size: int | None = None
    ) -> None:
        self.shapes: dict[str, tuple[int, ...]] = _kinds(dataset.train)
        """One sample's shape, for each array."""
        self.dtypes: dict[str, np.dtype[Any]] = {k: v.dtype for k, v in dataset.train.items()}
        self.train_samples = sample_count(dataset.train)
        self.val_samples = sample_count(dataset.val)
        self._dataset, self._given_classes, self._given_size = dataset, classes, image_size

    @property
    def image_size(self) -> tuple[int, ...]:
        """The height and width of the images that a classifier is given."""
        return (
            (self._given_size,) * 2 if self._given_size else self.shapes.get("images", (0, 0))[:2]
        )

    @functools.cached_property
    def classes(self) -> int:
        """`--classes`, or else one more than the largest label."""
        data, given = self._dataset, self._given_classes
        if "labels" not in data.train:
            if given:
                return given
            raise UsageError(f"{data.name} has no /train/labels to count. Pass --classes.")
        labels = np.concatenate([split["labels"][:] for split in (data.train, data.val) if split])
        if labels.dtype.kind not in "iu" or labels.min() < 0:
            raise UsageError(f"labels in {data.name} must be whole numbers from 0.")
        needed = int(labels.max()) + 1
        if given and given < needed:
            raise UsageError(
                f"labels in {data.name} run from {labels.min()} to {needed - 1}, but --classes "
                f"is {given}. Pass --classes {needed}, or leave it out."
            )
        return given or needed
