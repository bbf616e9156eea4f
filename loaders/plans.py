"""Decides how a data set will be read, for a classifier or as plain arrays, and checks it."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders import roles
from bspmpi.loaders.crops import KINDS, Crop
from bspmpi.loaders.dataset import Array, Column, Dataset, InMemory, Split, Stored
from bspmpi.loaders.images import Images, checked_layout, open_images
from bspmpi.loaders.labels import Labels
from bspmpi.loaders.pixels import Look, check_channels, check_scale
from bspmpi.loaders.views import Fields, View, image_fields
from bspmpi.options import DataOptions, SourceOptions
from bspmpi.settings import flag
from bspmpi.text import counted

_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_IMAGE_OPTIONS = ("image_size", "images", "layout", "crop", "flip")
_SIZE_FOR_VARIED_IMAGES = 224


class Origin(NamedTuple):
    """How the training data was stored. Other data is brought to that form first."""

    inputs: str = "images"
    labels: str = "labels"
    first_label: int = 0
    size: tuple[int, int] | None = None  # None where it may vary
    channels: int = 3
    in_bytes: bool = True  # whether pixels are known to run from 0 to 255
    short_side: int | None = None  # that `prepare` shrank JPEGs to


@dataclass(frozen=True)
class Plan:
    views: dict[str, View]  # for each split
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    normalisation: dict[str, Array] = field(default_factory=dict)
    origin: Origin | None = None

    @property
    def summary(self) -> str:
        """Of a sample."""
        view = self.views["train"]
        if not view.crop:
            return ", ".join(f"{name} {list(shape)}" for name, (shape, _) in view.fields.items())
        classes = counted(view.classes, "class", "classes") + ", " if view.classes else ""
        return f"{view.crop.size[0]}x{view.crop.size[1]} px, {classes}{view.crop}"

    def without_augmentation(self) -> "Plan":
        train = self.views["train"]
        assert train.crop
        still = dataclasses.replace(train, crop=dataclasses.replace(train.crop, random=False))
        return dataclasses.replace(self, views={**self.views, "train": still})


def data_facts(data: Dataset, plan: Plan) -> dict[str, str]:
    """For a banner: what the data is, and what was taken for what."""
    train, val = plan.views["train"], plan.views.get("val")
    held_out = (
        counted(val.count, "validation sample") if val else "no validation split, so no validation"
    )
    notes = [*data.notes, *plan.notes]
    if blocks := train.blocks():
        notes.append(f"read in {len(blocks.edges) - 1:,} blocks, mixed {blocks.window:,} at a time")
    facts = {"data": f"{data.name}: {counted(train.count, 'training sample')}, {held_out}"}
    return facts | ({"read as": "; ".join(notes)} if notes else {})


def plain_plan(data: Dataset, options: DataOptions, wide: bool) -> Plan:
    """The arrays under their own names. `wide` is whether JAX keeps 64-bit types."""
    chosen = options.arrays or tuple(data.train)
    if unknown := [name for name in chosen if name not in data.train]:
        hint = did_you_mean(unknown[0], data.train)
        raise UsageError(f"{data.name} has no {unknown[0]}. It holds {data.contents()}.{hint}")
    if not options.transform:  # A transform may make numbers of them.
        chosen = tuple(name for name in chosen if data.train[name].dtype.kind in "biufc")
    if not chosen:
        raise UsageError(f"{data.name} has no arrays of numbers. It holds {data.contents()}.")

    views, narrower = {}, {} if wide else _NARROWER
    for split in data.splits:
        view = _view(data, split, {x: roles.counterpart(data, split, x) for x in chosen}, options)
        _check_lengths(data, view.columns)
        _check_shards(data.splits[split], view.columns.values())
        fields: Fields = {
            name: (value.shape, np.dtype(narrower.get(value.dtype.name, value.dtype.name)))
            for name, value in view.sample(0).items()
            if value.dtype.kind in "biufc"
        }
        views[split] = dataclasses.replace(view, fields=fields)
    unused = [name for name in data.train if name not in chosen]
    return Plan(views, (f"left out: {', '.join(unused)}",) if unused else ())


def classified_plan(
    data: Dataset, options: DataOptions, inputs: str, labels: Labels, wide: bool
) -> Plan:
    train, val = (
        {**x, labels.name: labels.columns[split]} if x else {}
        for split, x in (("train", data.train), ("val", data.val))
    )
    # A transform may make the inputs, out of any other arrays.
    arrays = options.arrays or (() if options.transform else (inputs, labels.name))
    plan = plain_plan(
        dataclasses.replace(data, train=train, val=val),
        dataclasses.replace(options, arrays=arrays),
        wide,
    )
    notes = (*plan.notes, *[f"labels from {labels.name} ({labels.note})"] * bool(labels.note))
    origin = Origin(inputs, labels.name, labels.first)
    return Plan(plan.views, notes, labels.class_names, origin=origin)


def refuse_image_options(options: DataOptions) -> None:
    for name in _IMAGE_OPTIONS:
        if getattr(options, name) is not None:
            raise UsageError(
                f"{flag(name)} would have no effect: only a bspmpi.classifier's data is taken for "
                "images. Leave it out."
            )


def image_columns(
    data: Dataset, options: SourceOptions, labels: Labels, rescale: bool = True
) -> tuple[dict[str, Images], tuple[str, ...]]:
    """Each split's images, matched with its labels, and a note of what was taken for what."""
    name = roles.images_name(data, options.images)
    layout = options.layout and checked_layout(options.layout)
    images = {}
    for split, stored in labels.sources.items():
        images[split] = open_images(
            data, roles.counterpart(data, split, name), stored.count, layout, rescale
        )
        _check_shards(data.splits[split], [images[split], stored])
    return images, _what_was_taken(data.train[name], images["train"], labels)


def image_plan(data: Dataset, options: DataOptions, labels: Labels) -> Plan:
    _check_for_classifier(options)
    # A transform gets the values that the file has.
    images, notes = image_columns(data, options, labels, rescale=not options.transform)
    name = images["train"].name
    views = {
        split: _view(
            data, split, {name: images[split], labels.name: labels.columns[split]}, options
        )
        for split in data.splits
    }
    looks = {split: Look(view, images[split]) for split, view in views.items()}
    train = looks["train"]
    counted_labels = labels.columns["train"]
    alike = (
        np.ptp(counted_labels.values) == 0
        if isinstance(counted_labels, InMemory)
        else len(train.labels) == 1
    )
    if alike and labels.class_names:
        raise UsageError(
            f"every training label in {data.name} is the same, and with a single class a "
            "classifier has nothing to learn. Check the labels, or pass --labels NAME."
        )
    if "val" in looks:
        val, both = looks["val"], (f"the validation images in {data.name}", "the training images")
        check_channels(len(val.mean), len(train.mean), *both, grey_fits=False)
        check_scale(val.levels, train.levels, *both)

    pixels = np.dtype("u1" if all(look.in_bytes for look in looks.values()) else "f4")
    size = (options.image_size,) * 2 if options.image_size else train.size
    size = size or (_SIZE_FOR_VARIED_IMAGES,) * 2
    crop = dataclasses.replace(
        Crop.fitting(size, train.size, options.crop),
        shift=data.shift,
        random=options.augment is not False,
        flip=data.flip if options.flip is None else options.flip,
    )
    fields = image_fields(size, len(train.mean), pixels, bool(labels.class_names))
    for split, view in views.items():
        own = crop if view.train else dataclasses.replace(crop, random=False)
        classes = len(labels.class_names)
        views[split] = dataclasses.replace(view, fields=fields, crop=own, classes=classes)

    stored, std = images["train"], np.where(train.std > 0, train.std, 1)
    height, width, channels = stored.shape
    one_size = (height, width) if stored.stored and not stored.encoded else None
    return Plan(
        views,
        notes if labels.class_names else (),
        labels.class_names,
        {"mean": train.mean.astype("f4"), "std": std.astype("f4")},
        Origin(
            name, labels.name, labels.first, one_size, channels, stored.in_bytes, data.short_side
        ),
    )


def _view(data: Dataset, split: str, columns: Split, options: DataOptions) -> View:
    transform = options.transform and plugins.absolute(options.transform)
    return View(columns, split == "train", transform, data.random)


def _check_for_classifier(options: DataOptions) -> None:
    if options.arrays:
        raise UsageError(
            "--arrays is for a plain Model. For a classifier, pass --images and --labels."
        )
    if options.crop not in (None, *KINDS):
        raise UsageError(f"--crop must be one of {', '.join(KINDS)}, not {options.crop!r}.")
    if options.augment is False and (options.crop or options.flip):
        raise UsageError("--no-augment leaves --crop and --flip no effect. Drop one.")


def _check_lengths(data: Dataset, columns: Split) -> None:
    if len({column.count for column in columns.values()}) > 1:
        raise UsageError(
            f"the arrays in {data.name} differ in length: {'; '.join(map(str, columns.values()))}. "
            "Pass --arrays with those that hold a value for each sample."
        )
    for column in columns.values():
        if not column.count:
            raise UsageError(f"{data.name} holds no samples: {column} is empty.")
        if isinstance(column, Stored):
            column.check_pieces()


def _check_shards(split: Split, columns: Iterable[Column]) -> None:
    """Totals can agree while samples are paired with another's values."""
    counts: dict[object, int] = {}
    for stored in filter(None, (column.stored for column in columns)):
        for piece in stored.pieces:
            if counts.setdefault(piece.path, piece.shape[stored.axis]) != piece.shape[stored.axis]:
                raise UsageError(f"the arrays in {piece.path} differ in length.")
    for stored in filter(None, (column.stored for column in split.values())):
        for piece in stored.pieces:
            if piece.path not in counts:
                raise UsageError(
                    f"{piece.path} has {piece.name}, but none of the arrays that the other shards "
                    "are read from. Rename its arrays, or leave it out."
                )


def _what_was_taken(source: Column, images: Images, labels: Labels) -> tuple[str, ...]:
    form = "JPEG or PNG" if images.encoded else f"{images.layout} {source.dtype.name}"
    form += " in 0 to 1, times 255" * (images.scale != 1)
    if (images.name, form, labels.name, labels.note) == ("images", "NHWC uint8", "labels", ""):
        return ()
    how = f" ({labels.note})" if labels.note else ""
    return (f"images from {images.name} ({form}), labels from {labels.name}{how}",)
