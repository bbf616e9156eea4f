"""Other data, read as a trained model's own validation data was."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders import roles
from bspmpi.loaders.crops import Crop
from bspmpi.loaders.dataset import Array, Column, Dataset, InMemory
from bspmpi.loaders.images import Images, checked_layout, open_images
from bspmpi.loaders.labels import Labels, read_labels, stand_ins
from bspmpi.loaders.pixels import Look, check_channels, check_scale
from bspmpi.loaders.plans import Origin, plain_plan
from bspmpi.loaders.views import View, image_fields
from bspmpi.options import DataOptions


@dataclass(frozen=True)
class Preprocessing:
    origin: Origin
    crop: Crop | None  # None unless the inputs are images
    transform: str | None
    normalisation: dict[str, Array]
    class_names: tuple[str, ...]
    wide: bool  # whether JAX keeps 64-bit types

    def view(self, images: Images, labels: Column | None, source: str, draws: bool = False) -> View:
        assert self.crop
        origin, blank = self.origin, InMemory("labels", np.zeros(images.count, np.int32))
        view = View({origin.inputs: images, origin.labels: labels or blank}, False, self.transform)
        view = dataclasses.replace(view, draws=draws)
        look, both = Look(view, images), (f"the images in {source}", "the training images")
        check_channels(len(look.mean), len(self.normalisation["mean"]), *both)
        if not (images.in_bytes and origin.in_bytes):  # Bytes have but one scale, however dark.
            check_scale(look.levels, self.normalisation, *both)
        pixels = np.dtype("u1" if look.in_bytes else "f4")
        fields = image_fields(self.crop.size, len(look.mean), pixels, bool(self.class_names))
        return dataclasses.replace(
            view, fields=fields, crop=self.crop, classes=len(self.class_names)
        )


def _held_out_split(data: Dataset) -> str:
    return "val" if data.val else "train"


def view_of(data: Dataset, options: DataOptions, how: Preprocessing, labelled: bool) -> View:
    """For a classifier, or for another model of images."""
    split, origin = _held_out_split(data), how.origin
    numbers = None
    if labelled:
        named = options.labels or (origin.labels if origin.labels in data.train else None)
        known = len(how.class_names) if data.random and not origin.first_label else None
        labels = read_labels(data, named, known)
        numbers = _in_trainings_order(data, labels, split, how)
    if not how.crop:
        return _array_view(data, options, how, numbers)
    name = options.images or (origin.inputs if origin.inputs in data.train else None)
    images = open_images(
        data,
        roles.counterpart(data, split, roles.images_name(data, name)),
        (numbers or stand_ins(data, options).columns[split]).count,
        options.layout and checked_layout(options.layout),
        rescale=not how.transform,
    )
    return how.view(images, numbers, data.name, data.random)


def _array_view(
    data: Dataset, options: DataOptions, how: Preprocessing, labels: Column | None
) -> View:
    columns, origin = data.splits[_held_out_split(data)], how.origin
    count = columns.get(origin.inputs, next(iter(columns.values()))).count
    columns = {**columns, origin.labels: labels or InMemory("labels", np.zeros(count, np.int32))}
    arrays = () if how.transform else (origin.inputs, origin.labels)
    options = dataclasses.replace(options, arrays=arrays, transform=how.transform)
    return plain_view(dataclasses.replace(data, train=columns, val={}), options, arrays, how.wide)


def plain_view(data: Dataset, options: DataOptions, names: Collection[str], wide: bool) -> View:
    view = plain_plan(data, options, wide).views[_held_out_split(data)]
    if view.train:  # A transform must not augment it, and may then give other shapes.
        view = plain_plan(dataclasses.replace(data, val=data.train), options, wide).views["val"]
    if missing := [name for name in names if name not in view.fields]:
        raise UsageError(f"{data.name} has no {missing[0]}. It holds {data.contents()}.")
    return view


def _in_trainings_order(data: Dataset, labels: Labels, split: str, how: Preprocessing) -> Column:
    """By name where both sides have names; otherwise by the numbers in the file."""
    own, theirs, column = labels.class_names, how.class_names, labels.columns[split]
    if not isinstance(column, InMemory):
        if not data.class_names or own == theirs:
            return column
        column = InMemory(column.name, np.concatenate(list(column.scan())).ravel())
    first = how.origin.first_label
    listed = set(data.class_names)
    if labels.by_name or (listed and (listed <= set(theirs) or not are_numbers(theirs, first))):
        # A file that lacks the last class cannot show that it counts from 1.
        hidden = first > labels.first and own == theirs and not labels.by_name
        skipped = int(hidden and column.values.min() > 0)
        places = {name: place - skipped for place, name in enumerate(theirs)}
        numbers = np.array([places.get(name, -1) for name in own])[column.values]
    else:
        numbers = column.values + (0 if labels.one_hot else labels.first - first)
    if (unknown := (numbers < 0) | (numbers >= len(theirs))).any():
        raise UsageError(
            f"{data.name} has the class {own[column.values[unknown.argmax()]]!r}, which is not "
            f"among the model's {len(theirs)}: {', '.join(theirs[:10])}{'...' * (len(theirs) > 10)}"
        )
    return InMemory(column.name, numbers.astype(np.int32))


def are_numbers(names: tuple[str, ...], first: int) -> bool:
    return names == tuple(str(first + place) for place in range(len(names)))
