"""Labels in any usual form, as class numbers from 0."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders import names, roles
from bspmpi.loaders.dataset import Array, Column, Dataset, InMemory, Stored, is_text
from bspmpi.loaders.sources.splits import as_text
from bspmpi.options import SourceOptions

_MOST_UNNAMED_CLASSES = 100_000
_LONGEST_COUNT_SECONDS = 20
_FROM_ONE, _ONE_HOT, _BY_NAME = "counted from 1", "one-hot", "numbered by name"


@dataclass(frozen=True)
class Labels:
    name: str
    sources: dict[str, Column]  # for each split, as stored
    columns: dict[str, Column]  # and as class numbers
    class_names: tuple[str, ...]
    note: str = ""  # how the file's values became class numbers, if they are not the same

    @property
    def first(self) -> int:
        return int(self.note == _FROM_ONE)

    @property
    def one_hot(self) -> bool:
        return self.note == _ONE_HOT

    @property
    def by_name(self) -> bool:
        return self.note == _BY_NAME


def read_labels(data: Dataset, given_name: str | None, given_classes: int | None) -> Labels:
    name = roles.labels_name(data, given_name)
    columns = {
        split: _along_samples(data, roles.counterpart(data, split, name)) for split in data.splits
    }
    known = given_classes or len(data.class_names)
    relisted = data.val and data.class_names and data.val_class_names not in ((), data.class_names)
    if data.random and known and columns["train"].dtype.kind in "iu" and not relisted:
        # Counting would decode every image. Each label is checked as it is read.
        return Labels(name, columns, columns, _class_names(data, known))

    values, widths = {}, set()
    for split, column in columns.items():
        values[split], width = _one_value_a_sample(data, column)
        widths.add(width)
    if is_text(values["train"].dtype) or _are_names(values):
        return _held(name, columns, *_by_name(data, values, given_classes))

    whole = {split: _whole_numbers(data, found) for split, found in values.items()}
    if relisted:
        whole["val"] = _in_trainings_order(data, whole["val"], whole["train"])
    if "val" in whole:
        _refuse_other_base(data, whole["train"], whole["val"])
    low, high = min(x.min() for x in whole.values()), max(x.max() for x in whole.values())
    if low < 0:
        split = "training" if whole["train"].min() < 0 else "validation"
        raise UsageError(
            f"{split} labels in {data.name} go down to {low}, but classes count from 0 or 1."
        )
    one_hot = max(widths)
    first = int(low == 1 and not one_hot and known <= high)
    needed = max(int(high) + 1 - first, one_hot)
    _check_count(data, given_classes, needed, f"run from {low} to {high}")
    note = _ONE_HOT if one_hot else _FROM_ONE * first
    class_names = _class_names(data, given_classes or max(needed, known), first)
    return _held(
        name, columns, {split: found - first for split, found in whole.items()}, class_names, note
    )


def stand_ins(data: Dataset, options: SourceOptions) -> Labels:
    """Zeros, of no class, for images whose labels are not wanted and may be missing."""
    name, columns = roles.images_name(data, options.images), dict[str, Column]()
    layout = (options.layout or data.layout or "").upper()
    for split, arrays in data.splits.items():
        images = roles.counterpart(data, split, name)
        counts = {column.count for column in arrays.values() if column is not images}
        last = images.along_last_axis().count if isinstance(images, Stored) else images.count
        at_the_end = (
            layout.endswith("N") if layout else last in counts and images.count not in counts
        )
        count = last if at_the_end else images.count
        columns[split] = InMemory("labels", np.zeros(count, np.int32))
    return Labels("labels", columns, columns, ())


def _along_samples(data: Dataset, column: Column) -> Column:
    if not isinstance(column, Stored):
        return column
    if len(column.shape) == 1:
        samples, rows = roles.image_counts(*data.splits.values()), column.pieces[0].shape[0]
        if rows == 1 or (column.count not in samples and column.shape[0] in samples):
            column = column.along_last_axis()  # A row, as MATLAB writes.
    column.check_pieces()
    return column


def _one_value_a_sample(data: Dataset, column: Column) -> tuple[Array, int]:
    """The values, and the width if they were one-hot."""
    if not column.count:
        raise UsageError(f"{data.name} holds no samples: {column} is empty.")
    parts, started, width = [], time.monotonic(), int(np.prod(column.shape))
    for part in column.scan():
        part = part.reshape(len(part), -1)
        if width > 1:
            if not (np.isin(part, (0, 1)).all() and (part.sum(1) == 1).all()):
                raise UsageError(
                    f"labels in {data.name} have {width} values a sample, and are not one-hot. "
                    "A classifier needs one class a sample; for other data, see --arrays."
                )
            part = part.argmax(1)
        parts.append(part.ravel())
        if data.random and time.monotonic() - started > _LONGEST_COUNT_SECONDS:
            raise UsageError(f"counting the classes of {data.name} takes long. Pass --classes N.")
    values = np.concatenate(parts)
    return np.array(as_text(values)) if is_text(column.dtype) else values, width * (width > 1)


def _are_names(values: dict[str, Array]) -> bool:
    """Numbers that name a class without counting the classes: -1 and 1, or large ids."""
    train = values["train"]
    if train.dtype.kind not in "iuf" or (train != np.round(train)).any():
        return False
    if train.max() >= _MOST_UNNAMED_CLASSES:
        return bool(len(np.unique(train)) < train.max() / 2)
    return bool(train.min() == -1 and np.isin(train, (-1, 1)).all())


def _by_name(
    data: Dataset, values: dict[str, Array], given: int | None
) -> tuple[dict[str, Array], tuple[str, ...], str]:
    distinct = {split: np.unique(found, return_inverse=True) for split, found in values.items()}
    seen: list[Any] = distinct["train"][0].tolist()
    if is_text(values["train"].dtype):
        listed = set(seen) <= set(data.class_names)
        seen = list(data.class_names) if listed else sorted(seen, key=names.naturally)
    number = {value: index for index, value in enumerate(seen)}
    numbers = {}
    for split, (unique, inverse) in distinct.items():
        if unknown := [value for value in unique.tolist() if value not in number]:
            raise UsageError(
                f"the validation data of {data.name} has the label {unknown[0]!r}, which no "
                "training sample has."
            )
        numbers[split] = np.array([number[value] for value in unique.tolist()])[inverse]
    _check_count(data, given, len(seen), f"name {len(seen)} classes")
    named = dataclasses.replace(data, class_names=tuple(map(str, seen)))
    return numbers, _class_names(named, given or len(seen)), _BY_NAME


def _whole_numbers(data: Dataset, values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        raise UsageError(f"labels in {data.name} must be all numbers or all text.")
    if (
        values.dtype.kind == "f"
        and (wrong := ~np.isfinite(values) | (values != values.round())).any()
    ):
        raise UsageError(
            f"labels in {data.name} are fractional (sample {wrong.argmax()} has "
            f"{values[wrong][0]:g}), but a classifier needs whole class numbers; "
            "for other data, see --arrays."
        )
    return values.astype(np.int64)


def _in_trainings_order(data: Dataset, val: Array, train: Array) -> Array:
    """Validation's numbers follow its own list of classes."""
    own, number = data.val_class_names, {name: k for k, name in enumerate(data.class_names)}
    first = int(train.max() == len(data.class_names))
    if val.min() < first or val.max() - first >= len(own):
        raise UsageError(f"validation labels in {data.name} do not fit its {len(own)} class names.")
    found: Array = np.array([number.get(name, -1) for name in own])[val - first]
    if found.min() < 0:
        raise UsageError(
            f"the validation data of {data.name} has the class "
            f"{own[val[found.argmin()] - first]!r}, which training lacks."
        )
    return found + first


def _refuse_other_base(data: Dataset, train: Array, val: Array) -> None:
    ends = [(int(labels.min()), int(labels.max())) for labels in (train, val)]
    (low, high), (other_low, other_high) = sorted(ends)
    if (low, other_low, other_high) == (0, 1, high + 1) and len(np.unique(val)) == high + 1 > 1:
        raise UsageError(
            f"training labels in {data.name} run from {ends[0][0]} to {ends[0][1]}, but validation "
            f"labels from {ends[1][0]} to {ends[1][1]}. Count both from 0."
        )


def _check_count(data: Dataset, given: int | None, needed: int, finding: str) -> None:
    if given and given < needed:
        raise UsageError(
            f"labels in {data.name} {finding}, but --classes is {given}. "
            f"Pass --classes {needed}, or leave it out."
        )


def _class_names(data: Dataset, count: int, first: int = 0) -> tuple[str, ...]:
    listed = data.class_names[:count]
    return (*listed, *(str(number + first) for number in range(len(listed), count)))


def _held(
    name: str,
    sources: dict[str, Column],
    numbers: dict[str, Array],
    class_names: tuple[str, ...],
    note: str,
) -> Labels:
    columns: dict[str, Column] = {
        split: InMemory(name, found.astype(np.int32)) for split, found in numbers.items()
    }
    return Labels(name, sources, columns, class_names, note)
