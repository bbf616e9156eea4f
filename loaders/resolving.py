"""Works out a `DataSpec` from the training split, and reads any split by one.

These functions run in a loader process. Training, validation, `evaluate` and `predict` all get
their samples from `open_view`, which checks the split against the spec.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders import checks, guessing
from bspmpi.loaders.checks import Pixels
from bspmpi.loaders.crops import Crop
from bspmpi.loaders.dataset import Column, Dataset, Split, Stored, Transposed, Zeros
from bspmpi.loaders.images import STATISTICS_SAMPLES, Images, checked_layout, spread
from bspmpi.loaders.labels import ClassIndices, width_of
from bspmpi.loaders.names import series_of
from bspmpi.loaders.spec import DataSpec, ImageSpec, LabelMap, Needs, Normalisation
from bspmpi.loaders.views import Fields, View
from bspmpi.options import DataOptions, flag
from bspmpi.text import counted

_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_SIZE_FOR_VARIED_IMAGES = 224
_HELD_OUT_SAMPLES_CHECKED = 128


def draft_spec(
    dataset: Dataset, options: DataOptions, needs: Needs, labels: LabelMap | None
) -> DataSpec:
    """Says which arrays are read, and as what. What depends on their values is left open."""
    train, source = dataset.splits["train"], dataset.name
    if unknown := [name for name in options.arrays if name not in train.arrays]:
        hint = did_you_mean(unknown[0], train.arrays)
        raise UsageError(f"{source} has no {unknown[0]}. It holds {train}.{hint}")
    if options.arrays and needs.images and needs.inputs == () and not options.transform:
        raise UsageError("--arrays would have no effect on this model. Pass --images and --labels.")
    chosen = list(options.arrays or train.arrays)
    if not options.transform:  # A transform may make the inputs out of any other arrays.
        numeric = [name for name in chosen if train.arrays[name].dtype.kind in "biufc"]
        as_indices = [labels.array] if labels and labels.array in chosen else []
        chosen = [name for name in chosen if name in numeric + as_indices]
        chosen = chosen if needs.inputs is None else list(needs.inputs)
    if labels and needs.labels:
        chosen.insert(0, labels.array)
    elif labels and labels.array not in chosen:
        labels = None

    images = None
    if needs.images:
        name = guessing.images_array(train, source, options.images)
        count = guessing.label_column(train, labels.array).count if labels else None
        stored = open_images(dataset, "train", name, options, count)
        # Whatever else has a value for each image, in each split, may be a target.
        others = [x for x in chosen if x != name and _is_everywhere(dataset, x, stored)]
        required = [*options.arrays, *(needs.inputs or ()), *([labels.array] if labels else [])]
        chosen = [name, *(x for x in chosen if x in others + required)]
        height, width, channels = stored.shape
        size = (height, width) if stored.stored and not stored.encoded else None
        images = ImageSpec(name, stored.layout, size, channels, stored.in_bytes, dataset.short_side)
        images = replace(images, from_matlab=stored.from_matlab)
    if not chosen:
        raise UsageError(f"{source} has no arrays of numbers. It holds {train}.")
    return DataSpec(
        needs,
        arrays=tuple(dict.fromkeys(chosen)),
        shapes={},
        images=images,
        labels=labels,
        validation=guessing.validation_split(dataset),
        demo=dataset.demo,
    )


def infer_spec(
    dataset: Dataset, options: DataOptions, draft: DataSpec, wide: bool, pixels: Pixels | None
) -> DataSpec:
    """Completes a draft. `pixels` are its training images', if the model asked for images."""
    needs = draft.needs
    if options.augment is False and (options.crop or options.flip):
        raise UsageError("--no-augment leaves --crop and --flip no effect. Drop one.")
    augments = bool(options.augment or options.crop or options.flip)
    flip = bool(dataset.flip if options.flip is None else options.flip)
    spec = draft
    if pixels:
        size = image_size(options, pixels)
        crop = Crop.fitting(size, pixels.size, options.crop)
        augments |= needs.augment and options.augment is None
        crop = replace(crop, shift=dataset.shift, random=augments, flip=flip and augments)
        images = draft.images and replace(draft.images, range=pixels.range)
        spec = replace(spec, images=images, crop=crop, normalisation=_never_zero(pixels.levels))
    else:
        for name in ("image_size", "crop", *(() if augments else ("images", "layout", "flip"))):
            if getattr(options, name) is not None:
                raise UsageError(
                    f"{flag(name)} would have no effect, since the model does not ask for images. "
                    "Leave it out, or give the Model images=True."
                )
        if augments:
            spec = _shifting_in_place(dataset, options, spec, flip)

    if needs.standardise:
        view = open_view(dataset, "train", spec, options, wide, train=True)
        spec = replace(spec, normalisation=_never_zero(_feature_levels(view)))
    return spec


def image_size(options: DataOptions, pixels: Pixels) -> tuple[int, int]:
    if options.image_size:
        return options.image_size, options.image_size
    return pixels.size or (_SIZE_FOR_VARIED_IMAGES, _SIZE_FOR_VARIED_IMAGES)


def look_at_training_images(dataset: Dataset, options: DataOptions, draft: DataSpec) -> Pixels:
    labelled = bool(options.transform)  # Nothing else would read them.
    return checks.look_at(matched_arrays(dataset, "train", draft, options, True, labelled))


def open_view(
    dataset: Dataset,
    split: str,
    spec: DataSpec,
    options: DataOptions,
    wide: bool,
    train: bool = False,
    labelled: bool = True,
    pixels: Pixels | None = None,
) -> View:
    """Any split of any data set, as the spec's model gets it.

    `wide` is whether JAX keeps 64-bit types. Unless it is `labelled`, every label is class 0.
    """
    view = matched_arrays(dataset, split, spec, options, train, labelled)
    fields: Fields = {}
    crop = spec.crop if train or not spec.crop else replace(spec.crop, random=False)
    if view.image:
        assert crop
        if isinstance(images := view.columns[view.image], Images) and not view.transform:
            checks.check_shards(images)
        pixels = pixels or checks.look_at(view, _HELD_OUT_SAMPLES_CHECKED)
        checks.check_pixels(pixels, view, spec, f"the images in {dataset.title_of(split)}")
        pixel_type = np.dtype("u1" if pixels.are_bytes else "f4")
        fields["image"] = ((*crop.size, pixels.channels), pixel_type)
    if view.label:
        fields["label"], labels = ((), np.dtype("i4")), view.columns[view.label]
        if train and isinstance(labels, ClassIndices) and len(labels.counts) == 1:
            raise UsageError(
                f"every training label in {dataset.name} is the same, and with a single class a "
                "classifier has nothing to learn. Check the labels, or pass --labels NAME."
            )

    sample, wanted = view.sample(0), spec.needs.inputs
    if missing := [name for name in wanted or () if name not in sample]:
        raise UsageError(f"{dataset.name} has no {missing[0]}. It has {', '.join(sample)}.")
    moved = _moved_arrays(view, spec, sample) if crop else {}
    for name in sample if wanted is None else wanted:
        shape, dtype = sample[name].shape, sample[name].dtype
        if name in (view.image, view.label) or dtype.kind not in "biufc":
            continue
        if name in fields:
            raise UsageError(f"{dataset.name} has another array called {name}. Pass --arrays.")
        if crop and name in moved:
            sides = dict(zip("HW", crop.size, strict=True))
            shape = tuple(map(sides.get, moved[name], shape))
        fields[name] = (
            shape,
            np.dtype(dtype.name if wide else _NARROWER.get(dtype.name, dtype.name)),
        )
    if spec.needs.standardise and spec.normalisation:
        name = next(name for name in fields if name != "label")
        features, trained = (1, *fields[name][0])[-1], len(spec.normalisation.mean)
        if features != trained:
            raise UsageError(
                f"{name} in {dataset.title_of(split)} has {counted(features, 'feature')}, but the "
                f"training data has {trained}."
            )
    return replace(view, fields=fields, crop=crop, moved=moved)


def open_images(
    dataset: Dataset,
    split: str,
    name: str,
    options: DataOptions,
    count: int | None,
    spec: DataSpec | None = None,
) -> Images:
    """`count` is the number of labels, if known. `spec` says how the training images were read."""
    arrays = dataset.splits[split]
    column, trained = arrays.arrays[name], spec.images if spec else None
    layout = checked_layout(options.layout) if options.layout else dataset.layout
    if not layout and trained and trained.layout and _is_stored_like(column, trained):
        layout = trained.layout
    if not layout:
        layout = guessing.image_layout(arrays, name, dataset.name, count)
        if column.from_matlab and not (spec and spec.as_version_1):
            layout = layout.replace("HW", "WH")
    images = Images(column, layout)
    if count is not None and images.count != count:
        raise UsageError(f"{dataset.name} has {images.count:,} images, but {count:,} labels.")
    # A transform gets the values that the file has.
    rescales = column.dtype.kind == "f" and not options.transform
    if rescales and not (spec and _stays_near_one(spec)):
        images.scale = guessing.pixel_scale(images, bool(trained and trained.in_bytes))
    return images


def matched_arrays(
    dataset: Dataset,
    split: str,
    spec: DataSpec,
    options: DataOptions,
    train: bool = False,
    labelled: bool = True,
) -> View:
    """The split's arrays under the training split's names, with no fields or crop yet."""
    arrays, source = dataset.splits[split], dataset.title_of(split)
    columns: dict[str, Column] = {}
    names = spec.arrays or tuple(arrays.arrays)
    label = spec.labels.array if spec.labels else None
    if spec.labels and labelled:
        columns[spec.labels.array] = _labels(arrays, source, spec, options.labels)
    count = next((column.count for column in columns.values()), None)

    image = spec.images.array if spec.images and spec.needs.images else None
    if image:
        name = None if options.images else guessing.counterpart(arrays, image)
        name = name or guessing.images_array(arrays, source, options.images)
        columns[image] = open_images(dataset, split, name, options, count, spec)
        count = columns[image].count
    for wanted in (name for name in names if name not in (image, label)):
        if found := guessing.counterpart(arrays, wanted):
            column = arrays.arrays[found]
            columns[wanted] = (_with_length(column, count) if image else None) or column
            if image and _is_turned_with(columns[image], columns[wanted]):
                columns[wanted] = Transposed(columns[wanted])
        elif not (options.transform and spec.needs.inputs is not None):
            raise UsageError(f"{source} has nothing that matches {wanted}. It holds {arrays}.")
    if not columns:
        raise UsageError(f"{source} has none of {', '.join(names)}. It holds {arrays}.")
    _check_lengths(columns, arrays, source)
    if label and not labelled:
        columns[label] = Zeros(label, next(iter(columns.values())).count)
    return View(
        {name: columns[name] for name in names if name in columns},
        train,
        options.transform and plugins.absolute(options.transform),
        image,
        label if spec.needs.labels else None,
        len(spec.class_names),
        in_lanes=not spec.as_version_1,
    )


def _is_turned_with(images: Column, other: Column) -> bool:
    """MATLAB's masks must come upright if its images do."""
    turned = isinstance(images, Images) and "WH" in images.axes
    return turned and other.from_matlab and len(other.shape) > 1


def _labels(split: Split, source: str, spec: DataSpec, given: str | None) -> Column:
    assert spec.labels
    name = None if given else guessing.counterpart(split, spec.labels.array)
    column = guessing.label_column(split, name or guessing.labels_array(split, source, given))
    if not column.count:
        raise UsageError(f"{source} holds no samples: {column} is empty.")
    if width_of(column) > 1 and not spec.needs.labels:
        return column  # It has a column for each class, and so agrees with them as it is.
    return ClassIndices(column, spec.labels, split, source, as_stored=not spec.needs.labels)


def _is_stored_like(column: Column, trained: ImageSpec) -> bool:
    """Whether it has the name and the shape that the training images had."""
    if column.name != trained.array or not trained.size or not trained.layout:
        return False
    if column.from_matlab != trained.from_matlab:
        return False
    lengths = {"H": trained.size[0], "W": trained.size[1], "C": trained.channels}
    shape = column.pieces[0].shape if isinstance(column, Stored) else (column.count, *column.shape)
    if "X" in trained.layout:
        return column.shape == (math.prod(lengths.values()),)
    pairs = zip(trained.layout, shape, strict=False)
    return len(shape) == len(trained.layout) and all(lengths.get(x, n) == n for x, n in pairs)


def _stays_near_one(spec: DataSpec) -> bool:
    """Whether the training pixels are small floats that were left as they are."""
    if not spec.images or spec.images.in_bytes:
        return False
    return not spec.normalisation or spec.normalisation.level < 4


def _with_length(column: Column, count: int | None) -> Column | None:
    """The column with its samples along whichever end has that many."""
    if column.count == count:
        return column
    if isinstance(column, Stored) and column.shape and column.along_last_axis().count == count:
        return column.along_last_axis()
    return None


def _is_everywhere(dataset: Dataset, name: str, images: Images) -> bool:
    """Whether each split has that array, with a value for each image."""
    for split in (dataset.splits[split] for split in guessing.used_splits(dataset)):
        own, pictures = guessing.counterpart(split, name), guessing.counterpart(split, images.name)
        if not (own and pictures) or own == pictures:
            return False
        column = split.arrays[pictures]
        count = column.count
        if isinstance(column, Stored) and images.layout.endswith("N"):
            count = column.along_last_axis().count
        if not _with_length(split.arrays[own], count):
            return False
    return True


def _check_lengths(columns: dict[str, Column], split: Split, source: str) -> None:
    if len({column.count for column in columns.values()}) > 1:
        raise UsageError(
            f"the arrays in {source} differ in length: {'; '.join(map(str, columns.values()))}. "
            "Pass --arrays with those that hold a value for each sample."
        )
    lengths: dict[Any, int] = {}
    for column in columns.values():
        if not column.count:
            raise UsageError(f"{source} holds no samples: {column} is empty.")
        if column.stored:
            column.stored.check_pieces()
        # Totals can agree while samples are paired with another's values.
        for path, length in column.shard_lengths().items():
            if lengths.setdefault(path, length) != length:
                raise UsageError(f"the arrays in {path} differ in length.")
    # A file beside the others, such as one of masks, may go unread. A shard may not.
    count, read = next(iter(columns.values())).count, set(map(series_of, lengths))
    for name, column in split.arrays.items():
        for path in sorted(column.shard_lengths().keys() - lengths.keys()):
            if series_of(path) in read or not _with_length(column, count):
                raise UsageError(
                    f"{path} has {name}, but none of the arrays that the other files are read "
                    "from. Rename its arrays, or leave it out."
                )


def _feature_levels(view: View) -> Normalisation:
    """For each position along the inputs' last axis."""
    name = next(name for name in view.fields if name != "label")
    widest = max(view.columns.values(), key=lambda column: column.sample_bytes)
    indices = np.fromiter(spread(widest, STATISTICS_SAMPLES), int)
    if view.transform or view.draws:
        values = np.stack([view.sample(index)[name] for index in indices.tolist()])
    else:
        values = view.columns[name].take(indices)
    rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)
    if not np.isfinite(rows).all():
        index = indices[np.argmin(np.isfinite(values).reshape(len(values), -1).all(1))]
        raise UsageError(f"{view.where(index)} has values that are not finite (NaN or inf).")
    return Normalisation.of({"mean": rows.mean(0), "std": rows.std(0)})


def _never_zero(levels: Normalisation) -> Normalisation:
    """A constant channel or feature is left unscaled. Rounding may give it a tiny spread."""
    pairs = zip(levels.mean, levels.std, strict=True)
    return replace(levels, std=tuple(std if std > 1e-7 * abs(mean) else 1.0 for mean, std in pairs))


def _shifting_in_place(
    dataset: Dataset, options: DataOptions, spec: DataSpec, flip: bool
) -> DataSpec:
    """`--augment` for a model that takes its images as they are stored."""
    train = dataset.splits["train"]
    cure = "Leave it out, or give the Model images=True."
    if options.transform:
        raise UsageError(f"--augment cannot tell which arrays a transform makes images of. {cure}")
    if not guessing.holds_images(train, replace(options, arrays=())):
        raise UsageError(f"--augment would have no effect: {dataset.name} holds no images.")
    images = open_images(
        dataset, "train", guessing.images_array(train, dataset.name, options.images), options, None
    )
    if images.name not in spec.arrays or images.source.shape != train.arrays[images.name].shape:
        raise UsageError(f"--augment cannot shift {train.arrays[images.name]} as it is. {cure}")
    height, width, channels = images.shape
    stored = ImageSpec(images.name, images.layout, (height, width), channels, images.in_bytes)
    return replace(
        spec,
        images=replace(stored, from_matlab=images.from_matlab),
        crop=Crop((height, width), "pad", 1.0, dataset.shift, random=True, flip=flip),
    )


def _moved_arrays(view: View, spec: DataSpec, sample: dict[str, Any]) -> dict[str, str]:
    """The arrays that have the image's height and width, such as masks, with their axes."""
    assert spec.images
    candidates, sides = ["HWC", "CHW", "HW"], spec.images.size
    stored_axes = (spec.images.layout or "").replace("N", "")
    if view.image:
        images = view.columns[view.image]
        sides = sample[view.image].shape[:2]
        stored_axes = images.axes if isinstance(images, Images) else ""
    if not view.transform:
        candidates = [stored_axes, stored_axes.replace("C", ""), *candidates]
    moved: dict[str, str] = {}
    for name, value in sample.items():
        is_turned = isinstance(view.columns.get(name), Transposed) and not view.transform
        for axes in [x[::-1] for x in candidates] if is_turned else candidates:
            lengths = dict(zip(axes, value.shape, strict=False))
            fits = len(axes) == value.ndim and (lengths.get("H"), lengths.get("W")) == sides
            if fits and name != view.image:
                moved.setdefault(name, axes)
    return moved
