"""Reads labels in any usual form, and turns them into class indices by a `LabelMap`."""

import functools
import math
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array, Column, Split, Stamp, as_text, evenly_spaced, is_text
from bspmpi.loaders.spec import LabelMap
from bspmpi.text import listed

_COSTLY_LABELS_READ = 256
_LONGEST_COUNT_SECONDS = 20

Label = int | str


class NotClassLabels(UsageError):
    """The data has no array that gives each sample's class."""


class Tally(NamedTuple):
    """How often each label occurs. A one-hot label counts as its position."""

    counts: Counter[Any]
    is_sorted: bool


def width_of(column: Column) -> int:
    """Over 1 for labels that have a column for each class."""
    return math.prod(column.shape)


def tally(column: Column, source: str, quick: bool = False) -> Tally:
    """With `quick`, a column whose every label costs a whole sample is only sampled."""
    parts = column.scan()
    if quick and column.costly:
        parts = iter([column.take(np.array(evenly_spaced(column.count, _COSTLY_LABELS_READ)))])
    counts, is_sorted, started = Counter[Any](), True, time.monotonic()
    for part in parts:
        values = _one_value_a_sample(part, source)
        distinct, repeats = np.unique(values, return_counts=True)
        counts.update(dict(zip(_as_labels(distinct, source), repeats.tolist(), strict=True)))
        is_sorted &= bool((values[:-1] <= values[1:]).all())
        if column.costly and not quick and time.monotonic() - started > _LONGEST_COUNT_SECONDS:
            raise UsageError(f"counting the classes of {source} takes long. Pass --classes N.")
    return Tally(counts, is_sorted)


class ClassIndices(Column):
    """Any split's labels as the classes of a `LabelMap`. This is the one place that matches them.

    They are matched by name where both sides name their classes, and otherwise by stored value.
    With `as_stored` the indices keep the labels' own shape and type.
    """

    def __init__(
        self, stored: Column, labels: LabelMap, split: Split, source: str, as_stored: bool = False
    ) -> None:
        self.name, self.count, self.costly = stored.name, stored.count, stored.costly
        self.shape, self.dtype = (), np.dtype("i4")
        if as_stored and not is_text(stored.dtype):
            self.shape, self.dtype = stored.shape, stored.dtype
        self.source, self._labels, self._title = stored, labels, source
        self._own_names, self._own_values = split.class_names, split.class_values
        uses = Counter(labels.names)  # ImageNet has two classes called crane.
        self._by_name = {name: k for k, name in enumerate(labels.names) if uses[name] == 1}
        self._by_value = {value: index for index, value in enumerate(labels.values)}
        self._has_the_same_list = split.class_names == labels.names[: len(split.class_names)]
        self._are_positions = width_of(stored) > 1 or bool(split.class_values)

        seen = tally(stored, source, quick=True).counts
        self._first = self._first_listed_value(list(seen))
        self._matches_names = self._own_names != self._own_values and (
            labels.names != labels.values or set(self._own_names) <= set(labels.names)
        )
        self.counts = Counter[int]()  # of each class; only of a sample, if the labels are costly
        for label, count in seen.items():
            self.counts[self._class_of(label)] += count

    def __getitem__(self, index: int) -> Array:
        found = self._indices(self.source[index][None]) if self.costly else self._all[index]
        return np.array(found, self.dtype).reshape(self.shape)

    def take(self, indices: Array) -> Array:
        if self.costly:
            return super().take(indices)
        return self._all[indices].astype(self.dtype).reshape(len(indices), *self.shape)

    def scan(self) -> Iterator[Array]:
        for part in self.source.scan():
            yield self._indices(part).astype(self.dtype).reshape(len(part), *self.shape)

    def shard_lengths(self) -> dict[Path, int]:
        return self.source.shard_lengths()

    def stamps(self, indices: Array) -> set[Stamp]:
        return self.source.stamps(indices)

    def where(self, index: int) -> str:
        return self.source.where(index)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_all"}

    @functools.cached_property
    def _all(self) -> Array:
        return np.concatenate([self._indices(part) for part in self.source.scan()])

    def _indices(self, part: Array) -> Array:
        distinct, places = np.unique(_one_value_a_sample(part, self._title), return_inverse=True)
        classes = [self._class_of(label) for label in _as_labels(distinct, self._title)]
        return np.array(classes, np.min_scalar_type(self._labels.classes))[places]

    def _first_listed_value(self, seen: list[Label]) -> int:
        """The stored value of the first class in the split's own list of names."""
        names, numbers = self._own_names, [label for label in seen if isinstance(label, int)]
        if self._are_positions or 0 in numbers:
            return 0
        if len(names) in numbers and not self._lists_only_the_first_classes():
            return 1
        return int(self._labels.values[0] == "1")

    def _lists_only_the_first_classes(self) -> bool:
        return self._has_the_same_list and len(self._own_names) < self._labels.classes

    def _class_of(self, label: Label) -> int:
        key, classes = self._key_of(label)
        if key not in classes:
            raise UsageError(
                f"{self._title} has the class {key!r}, which is not among the model's "
                f"{self._labels.classes:,}: {listed(list(classes))}."
            )
        return classes[key]

    def _key_of(self, label: Label) -> tuple[str, dict[str, int]]:
        """What to look up, and where."""
        if isinstance(label, str):
            return label, self._by_name
        position, names = label - self._first, self._own_names
        if self._matches_names and self._has_the_same_list and 0 <= position < len(names):
            return self._labels.values[position], self._by_value
        if self._matches_names and 0 <= position < len(names):
            return names[position], self._by_name
        if self._matches_names and names and not self._lists_only_the_first_classes():
            raise UsageError(
                f"{self._title} has the label {label}, which does not fit its {len(names)} "
                "class names."
            )
        if 0 <= label < len(self._own_values):
            return self._own_values[label], self._by_value
        if self._are_positions and 0 <= label < self._labels.classes:
            return self._labels.values[label], self._by_value
        return str(label), self._by_value


def _one_value_a_sample(part: Array, source: str) -> Array:
    rows = part.reshape(len(part), -1)
    if rows.shape[1] == 1:
        return rows[:, 0]
    if not (np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()):
        raise NotClassLabels(
            f"labels in {source} have {rows.shape[1]} values a sample, and are not one-hot. "
            "A classifier needs one class a sample; for other targets, write a bspmpi.Model."
        )
    positions: Array = rows.argmax(1)
    return positions


def _as_labels(distinct: Array, source: str) -> list[Label]:
    if is_text(distinct.dtype) or distinct.dtype.kind == "O":
        return list(as_text(distinct))
    if distinct.dtype.kind not in "biuf":
        raise NotClassLabels(f"labels in {source} must be all numbers or all text.")
    for value in distinct.tolist():
        if not float(value).is_integer():
            raise NotClassLabels(
                f"labels in {source} are fractional (one is {value:g}), but a classifier needs "
                "whole class numbers; for other targets, write a bspmpi.Model."
            )
    return [int(value) for value in distinct.tolist()]
