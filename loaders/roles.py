"""Which of a data set's columns are the images and the labels. Where unsure, it asks."""

import numpy as np

from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Column, Dataset, Split, varying_type
from bspmpi.options import SourceOptions


def is_encoded(column: Column) -> bool:
    """Whether each sample is the bytes of an image file."""
    return not column.shape and varying_type(column.dtype) == np.uint8


def image_like(split: Split) -> list[str]:
    return [
        name
        for name, column in split.items()
        if is_encoded(column)
        or (column.dtype.kind in "biuf" and sum(length > 1 for length in column.shape) >= 2)
    ]


def is_for_classifier(data: Dataset, options: SourceOptions) -> bool:
    """Where there is no model to say."""
    return bool(options.images or (image_like(data.train) and not options.arrays))


def image_counts(*splits: Split) -> set[int]:
    """How many images there may be, along a first or a last axis."""
    return {n for split in splits for name in image_like(split) for n in _lengths(split[name])}


def images_name(data: Dataset, given: str | None) -> str:
    found = image_like(data.train)
    if given:
        return _named(data, given, "--images")
    return _only(data, names.called(names.IMAGES, found) or found, "images")


def labels_name(data: Dataset, given: str | None) -> str:
    if given:
        return _named(data, given, "--labels")
    others = [name for name in data.train if name not in image_like(data.train)]
    found = names.called(names.LABELS, others)
    if len(found) > 1:  # `classes` may just list them.
        counts = image_counts(data.train)
        found = [name for name in found if counts & _lengths(data.train[name])] or found
    return _only(data, found, "labels")


def counterpart(data: Dataset, split: str, name: str) -> Column:
    """A split's column for a training column. Another file may have another name for it."""
    columns = data.splits[split]
    if name in columns:
        return columns[name]
    for role in (names.IMAGES, names.LABELS):
        alike = [other for other in columns if other.lower() == name.lower()]
        if names.called(role, [name]) and len(found := alike or names.called(role, columns)) == 1:
            return columns[found[0]]
    raise UsageError(
        f"the validation data of {data.name} has nothing that matches {name}. It holds "
        f"{'; '.join(map(str, columns.values()))}."
    )


def _lengths(column: Column) -> set[int]:
    return {column.count, *column.shape[-1:]}


def _named(data: Dataset, given: str, flag: str) -> str:
    for name in (given, names.without_split(given)[1]):
        if name in data.train:
            return name
    raise UsageError(
        f"{flag} is {given}, but {data.name} holds {data.contents()}."
        f"{did_you_mean(given, data.train)}"
    )


def _only(data: Dataset, found: list[str], role: str) -> str:
    if len(found) == 1:
        return found[0]
    doubt = (
        f"could have its {role} in {' or '.join(found)}" if found else f"has no {role} to be seen"
    )
    raise UsageError(
        f"{data.name} {doubt}. It holds {data.contents()}. Pass --{role} NAME; for data that is "
        "not a classifier's, see --arrays."
    )
