"""Every guess about what a data set's arrays mean. Where the meaning is in doubt, it refuses."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Column, Dataset, Split, Stored
from bspmpi.loaders.images import Images, is_encoded, spread
from bspmpi.loaders.labels import NotClassLabels, Tally, tally, width_of
from bspmpi.loaders.spec import LabelMap
from bspmpi.options import SourceOptions

_MOST_COLOUR_CHANNELS = 4
_LEAST_ID = 100_000
_WIDEST_GAP_IN_LABELS = 16
_FEW_CLASSES, _FEWEST_SAMPLES_A_CLASS = 32, 3
_FEWEST_MISSED_LABELS = 5
_UNIT_PIXELS_CHECKED, _STRAY_PIXELS = 256, 0.02


def validation_split(dataset: Dataset) -> str | None:
    """`test` serves only if nothing else does, and only if it has its labels."""
    if "val" in dataset.splits:
        return "val"
    if "test" not in dataset.splits:
        return None
    train, test = (dataset.splits[split].arrays for split in ("train", "test"))
    unlabelled = names.called(names.LABELS, train) and not names.called(names.LABELS, test)
    return None if unlabelled else "test"


def used_splits(dataset: Dataset) -> list[str]:
    validation = validation_split(dataset)
    return ["train", validation] if validation else ["train"]


def holds_images(split: Split, options: SourceOptions) -> bool:
    """For when there is no model to say."""
    return bool(options.images or (_image_like(split) and not options.arrays))


def images_array(split: Split, source: str, given: str | None) -> str:
    if given:
        return named_array(split, source, given, "--images")
    found = _image_like(split)
    return _only(split, source, names.called(names.IMAGES, found) or found, "images")


def labels_array(split: Split, source: str, given: str | None) -> str:
    if given:
        return named_array(split, source, given, "--labels")
    others = [name for name in split.arrays if name not in _image_like(split)]
    found = names.called(names.LABELS, others)
    if len(found) > 1:  # `classes` may just list them.
        counts = _image_counts(split)
        found = [name for name in found if counts & sample_counts(split.arrays[name])] or found
    return _only(split, source, found, "labels")


def named_array(split: Split, source: str, given: str, flag: str) -> str:
    """`given` may have the split's word in it, as `/train/x` and `x_train` do."""
    for name in (given, names.without_split(given)[1]):
        if name in split.arrays:
            return name
    raise UsageError(
        f"{flag} is {given}, but {source} holds {split}.{did_you_mean(given, split.arrays)}"
    )


def counterpart(split: Split, name: str) -> str | None:
    """A split's array for one of the training split's. Another file may call it something else."""
    if name in split.arrays:
        return name
    found = [other for other in split.arrays if other.lower() == name.lower()]
    for role in (names.IMAGES, names.LABELS):
        if not found and names.called(role, [name]):
            found = names.called(role, split.arrays)
    return found[0] if len(found) == 1 else None


def label_column(split: Split, name: str) -> Column:
    """With its samples along the first axis, where MATLAB writes a row."""
    column = split.arrays[name]
    if not isinstance(column, Stored):
        return column
    if len(column.shape) == 1:
        counts, rows = _image_counts(split), column.pieces[0].shape[0]
        if rows == 1 or (column.count not in counts and sample_counts(column) & counts):
            column = column.along_last_axis()
    column.check_pieces()
    return column


def image_layout(split: Split, name: str, source: str, count: int | None = None) -> str:
    """`count` is the number of labels, if that is known. It tells which axis is the samples'."""
    column = split.arrays[name]
    if is_encoded(column):
        return "NHWC"
    others = [sample_counts(x) for other, x in split.arrays.items() if other != name]
    counts = {count} if count else set[int]().union(*others)
    shape, form = column.shape, "N{}"
    if isinstance(column, Stored) and column.count not in counts:
        turned = column.along_last_axis()
        if turned.count in counts and (count or turned.count > _MOST_COLOUR_CHANNELS):
            shape, form = turned.shape, "{}N"
    if len(shape) == 2:
        return form.format("HW")
    if len(shape) != 3:
        raise UsageError(
            f"{column} in {source} is not images, whose samples have 2 or 3 axes. If they are "
            "flat, pass --layout with their shape, as in --layout 16x16 or --layout 3x32x32."
        )
    first, middle, last = shape
    if (first <= _MOST_COLOUR_CHANNELS) != (last <= _MOST_COLOUR_CHANNELS):
        return form.format("CHW" if first <= _MOST_COLOUR_CHANNELS else "HWC")
    if (first == middle) != (middle == last):  # The two that are equal are the sides.
        return form.format("HWC" if first == middle else "CHW")
    native = ("/train/images", "/val/images", "/test/images")
    if isinstance(column, Stored) and column.pieces[0].name in native:
        return "NHWC"
    raise UsageError(
        f"the channels of {column} in {source} could be first or last. "
        "Pass --layout NHWC or --layout NCHW."
    )


def pixel_scale(images: Images, like_bytes: bool) -> int:
    """255 for floats within 0 to 1, so that bytes which were divided by 255 come back exactly.

    `like_bytes` is whether the training images ran from 0 to 255. These then must too, or to 1.
    """
    far_outside = outside = nonzero = pixels = 0
    for index in spread(images, _UNIT_PIXELS_CHECKED):
        image = images[index]
        # Resampling overshoots a little at sharp edges.
        far_outside += int(np.count_nonzero((image <= -0.5) | (image >= 1.5)))
        outside += int(np.count_nonzero((image < 0) | (image > 1)))
        nonzero, pixels = nonzero + int(np.count_nonzero(image)), pixels + image.size
    if like_bytes:
        return 255 if far_outside <= _STRAY_PIXELS * nonzero else 1
    return 255 if not far_outside and outside <= _STRAY_PIXELS * pixels else 1


def label_map(dataset: Dataset, splits: list[str], name: str, classes: int | None) -> LabelMap:
    """`name` is the training split's array, and `classes` is `--classes`."""
    train, source = dataset.splits["train"], dataset.name
    column = label_column(train, name)
    if not column.count:
        raise UsageError(f"{source} holds no samples: {column} is empty.")
    listed = train.class_names
    if train.class_values:
        return _label_map(name, train.class_values, listed, classes, source)
    if width_of(column) > 1:
        if len(column.shape) > 1 and max(column.shape) < width_of(column):
            raise NotClassLabels(f"{column} in {source} is not one class a sample.")
        if not np.isin(next(column.scan()), (0, 1)).all():
            raise NotClassLabels(f"labels in {source} are not one-hot, and not one value a sample.")
        return _label_map(name, range(max(width_of(column), len(listed))), listed, classes, source)

    known = classes or len(listed)
    if column.costly and known:  # Counting would decode every image. Each is checked when read.
        seen = tally(column, source, quick=True).counts
        if all(isinstance(label, int) and 0 <= label < known for label in seen):
            return _label_map(name, range(known), listed, classes, source)

    shards = [tally(shard, source) for shard in column.shards()]
    counts = sum((shard.counts for shard in shards), Counter[Any]())
    if all(isinstance(label, str) for label in counts):
        is_listed = set(counts) <= set(listed) and len(set(listed)) == len(listed)
        found = listed if is_listed else sorted(counts, key=names.naturally)
        return _label_map(name, names.values_for(found), tuple(found), classes, source)
    if any(isinstance(label, str) for label in counts):
        raise NotClassLabels(f"labels in {source} must be all numbers or all text.")
    if _are_ids(sorted(counts)):
        return _label_map(name, sorted(counts), (), classes, source)

    held_out = Counter[int]()
    for split in splits[1:]:
        held_out += _held_out_counts(dataset.splits[split], name, listed, source)
    values = _counting_values(shards, counts, held_out, len(listed), classes, source)
    return _label_map(name, values, listed, classes, source)


def _held_out_counts(split: Split, name: str, listed: tuple[str, ...], source: str) -> Counter[int]:
    """Empty where the split's labels are matched by name or by position, and so add no class."""
    theirs = counterpart(split, name)
    if not theirs or split.class_values or split.class_names not in ((), listed):
        return Counter()
    column = label_column(split, theirs)
    counts = tally(column, source).counts if width_of(column) == 1 else {}
    return Counter({label: count for label, count in counts.items() if isinstance(label, int)})


def _are_ids(labels: list[int]) -> bool:
    """Numbers that name a class without counting the classes: -1 and 1, or large sparse ids."""
    if labels[-1] >= _LEAST_ID:
        return bool(np.median(labels) > 2 * len(labels))
    return labels[0] == -1 and set(labels) <= {-1, 1}


def _counting_values(
    shards: list[Tally],
    train: Counter[int],
    held_out: Counter[int],
    listed: int,
    classes: int | None,
    source: str,
) -> range:
    """The stored value of each class, for labels that count from 0 or from 1."""
    labels = sorted(train + held_out)
    low, high = labels[0], labels[-1]
    if low < 0:
        split = "training" if low in train else "validation"
        raise NotClassLabels(
            f"{split} labels in {source} go down to {low}, but classes count from 0 or 1."
        )
    first = int(low == 1 and (classes or listed) <= high)
    needed = high + 1 - first
    confirm = f"If all {needed:,} classes are meant, pass --classes {needed}."
    if not classes or classes < needed:
        _refuse_mixed_bases(shards, train, held_out, source, confirm)
    if classes and classes < needed:
        # To a model with its own loss, one value past the classes, or far ones, may mean "ignore".
        past = [label for label in labels if label >= first + classes]
        are_marks = len(past) == 1 or past[0] - classes > _WIDEST_GAP_IN_LABELS
        raise (NotClassLabels if are_marks else UsageError)(
            f"labels in {source} run from {low} to {high}, but --classes is {classes}. "
            f"Pass --classes {needed}."
        )
    if not classes and low == 1 and listed > high:
        raise UsageError(
            f"labels in {source} run from 1 to {high}, and it lists {listed} class names, so the "
            f"first name could belong to label 0 or to label 1. If it is 0, pass --classes "
            f"{listed}. If it is 1, take the unused names out of the list."
        )
    if not classes and listed < needed:
        for below, above in itertools.pairwise(labels):
            if above - below > _WIDEST_GAP_IN_LABELS:
                raise UsageError(
                    f"labels in {source} jump from {below} to {above}, which may be a stray value "
                    f"or a mark for samples to ignore. Take those samples out. {confirm}"
                )
        if len(train) > _FEW_CLASSES and train.total() < _FEWEST_SAMPLES_A_CLASS * len(train):
            raise NotClassLabels(
                f"labels in {source} take {len(train):,} values in {train.total():,} samples, "
                f"like the targets of a regression, which needs a bspmpi.Model. {confirm}"
            )
    return range(first, first + max(needed, classes or listed))


def _refuse_mixed_bases(
    shards: list[Tally], train: Counter[int], held_out: Counter[int], source: str, confirm: str
) -> None:
    """Refuses splits or shards of which some count from 0 and some from 1."""
    if held_out:
        (low, high), (other_low, other_high) = sorted((min(x), max(x)) for x in (train, held_out))
        unseen = set(held_out) - set(train)
        if low < other_low and other_high > high and unseen:
            raise UsageError(
                f"training labels in {source} run from {min(train)} to {max(train)}, but "
                f"validation labels from {min(held_out)} to {max(held_out)}. Count both from 0. "
                + confirm
            )
    high = max(train)
    from_zero = sum((x.counts for x in shards if 0 in x.counts), Counter[Any]())
    to_the_top = sum((x.counts for x in shards if high in x.counts), Counter[Any]())
    if not from_zero or high in from_zero:
        return
    # Data that is sorted by class also has shards that lack classes, but they overlap in one.
    shared = len(from_zero.keys() & to_the_top.keys())
    overlap = shared > 1 or (shared == 1 and not all(x.is_sorted for x in shards))
    zeros_missed = from_zero[0] / from_zero.total() * to_the_top.total()
    tops_missed = to_the_top[high] / to_the_top.total() * from_zero.total()
    if overlap and zeros_missed + tops_missed >= _FEWEST_MISSED_LABELS:
        raise UsageError(
            f"labels in some shards of {source} run from 0 to {max(from_zero)}, but in others "
            f"from {min(to_the_top)} to {high}. Count them all from 0. {confirm}"
        )


def _label_map(
    array: str, values: Any, listed: tuple[str, ...], classes: int | None, source: str
) -> LabelMap:
    texts = [str(value) for value in values]
    if classes and classes < len(texts):
        if not isinstance(values, range) or len(listed) < len(texts):
            # Rows of zeros and ones may be a target for each position, with two classes.
            raise (NotClassLabels if isinstance(values, range) else UsageError)(
                f"labels in {source} name {len(texts)} classes, but --classes is {classes}. "
                f"Pass --classes {len(texts)}, or leave it out."
            )
        del texts[classes:]
    # Classes that `--classes` adds have no samples, and get values that no other class has.
    spare = max(map(int, texts)) + 1
    texts += map(str, range(spare, spare + (classes or 0) - len(texts)))
    class_names = [*listed[: len(texts)], *texts[len(listed) :]]
    return LabelMap(array, tuple(texts), tuple(class_names))


def _image_like(split: Split) -> list[str]:
    return [
        name
        for name, column in split.arrays.items()
        if is_encoded(column)
        or (column.dtype.kind in "biuf" and sum(length > 1 for length in column.shape) >= 2)
    ]


def _image_counts(split: Split) -> set[int]:
    """How many images there may be, along a first or a last axis."""
    return {count for name in _image_like(split) for count in sample_counts(split.arrays[name])}


def sample_counts(column: Column) -> set[int]:
    """How many samples it may hold, along its first axis or its last."""
    if isinstance(column, Stored):
        return {column.count, column.along_last_axis().count}
    return {column.count}


def _only(split: Split, source: str, found: list[str], role: str) -> str:
    if len(found) == 1:
        return found[0]
    doubt = (
        f"could have its {role} in {' or '.join(found)}" if found else f"has no {role} to be seen"
    )
    kind = NotClassLabels if role == "labels" else UsageError
    flat = (
        " If they are flat, also pass their shape, as in --layout 16x16."
        if role == "images"
        else ""
    )
    raise kind(f"{source} {doubt}. It holds {split}. Pass --{role} NAME.{flat}")
