"""What a model's `build` function is told about the data."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.labels import Labels, read_labels
from bspmpi.loaders.plans import Plan, image_plan, plain_plan
from bspmpi.loaders.roles import is_for_classifier
from bspmpi.options import DataOptions

Call = Callable[..., Any]


class Reading:
    """The ways to read a data set, each worked out by `call` in a loader, and only if asked for."""

    def __init__(self, data: Dataset, options: DataOptions, call: Call, wide: bool = False) -> None:
        self.data, self.options = data, options
        self.call, self._wide = call, wide

    @functools.cached_property
    def labels(self) -> Labels:
        options = self.options
        found: Labels = self.call(read_labels, self.data, options.labels, options.classes)
        return found

    @functools.cached_property
    def plain(self) -> Plan:
        plan: Plan = self.call(plain_plan, self.data, self.options, self._wide)
        return plan

    @functools.cached_property
    def images(self) -> Plan:
        plan: Plan = self.call(image_plan, self.data, self.options, self.labels)
        return plan


class DataInfo:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._for_classifier, self._gave_renumbered = True, False

    def keep_labels_as_stored(self) -> bool:
        """For a plain model, whose labels may count from 1. True if an answer changes."""
        self._for_classifier = False
        return self._gave_renumbered

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """One sample's shape for each array, as a plain `Model` gets it."""
        return {
            name: shape for name, (shape, _) in self._reading.plain.views["train"].fields.items()
        }

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        return {
            name: dtype for name, (_, dtype) in self._reading.plain.views["train"].fields.items()
        }

    @property
    def train_samples(self) -> int:
        return self._count("train")

    @property
    def val_samples(self) -> int:
        return self._count("val")

    @property
    def classes(self) -> int:
        """`--classes`, or else how many the labels need."""
        if given := self._reading.options.classes:
            return given
        labels = self._reading.labels
        self._gave_renumbered = bool(labels.first)
        return len(labels.class_names) + (0 if self._for_classifier else labels.first)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self._reading.labels.class_names

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The height, width and channels of the images that a classifier gets."""
        return self._reading.images.views["train"].fields["image"][0]

    def _count(self, split: str) -> int:
        reading = self._reading
        counts = {column.count for column in reading.data.splits.get(split, {}).values()}
        if len(counts) <= 1:
            return max(counts, default=0)
        # Some array is of something else, or has its samples along another axis.
        by_labels = is_for_classifier(reading.data, reading.options)
        return (reading.labels.columns[split] if by_labels else reading.plain.views[split]).count
