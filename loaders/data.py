"""A rank's handle on its data: what the model is told of it, its spec, and its batches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from bspmpi.errors import UsageError
from bspmpi.loaders import guessing, resolving
from bspmpi.loaders.checks import Pixels, check_no_overlap
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.images import Images
from bspmpi.loaders.labels import NotClassLabels, width_of
from bspmpi.loaders.spec import DataInfo, DataSpec, LabelMap, Needs, SplitSpec
from bspmpi.loaders.views import View
from bspmpi.options import DataOptions
from bspmpi.text import counted, listed


class Data:
    """The reading is done by `call`, in a loader process, and only when something needs it.

    A new run has no `saved` spec. Its model first asks `info` what it needs to know, and `resolve`
    then works out the spec. Everything later is given that spec, and guesses nothing.
    """

    spec: DataSpec

    def __init__(
        self,
        open_dataset: Callable[[], Dataset],
        options: DataOptions,
        call: Callable[..., Any],
        wide: bool = False,
        saved: DataSpec | None = None,
    ) -> None:
        """`wide` is whether JAX keeps 64-bit types."""
        self._open_dataset, self._call, self._wide = open_dataset, call, wide
        # The model may be a function, which cannot be sent to a loader.
        stated = {k: x for k, x in options.stated().items() if k in DataOptions.declared()}
        self.options, self._is_saved = DataOptions.of(stated), saved is not None
        self.info = DataInfo(self._answer, saved.answers if saved else None)
        self.views: dict[str, View] = {}  # of the splits in `spec.splits`
        self._label_maps: dict[str, LabelMap] = {}
        self._pixels: dict[Any, Pixels] = {}
        if saved:
            self.spec = saved

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self._open_dataset()

    def resolve(self, needs: Needs) -> None:
        """Sets `spec` and `views`. A saved spec is kept, but gets the present data's checksums."""
        dataset, options, pixels = self.dataset, self.options, None
        if self._is_saved:
            spec = dataclasses.replace(self.spec, validation=guessing.validation_split(dataset))
        else:
            draft = self._draft(needs, self._labels_for(needs))
            pixels = self.training_pixels(draft) if needs.images else None
            spec = self._call(resolving.infer_spec, dataset, options, draft, self._wide, pixels)
        splits: dict[str, SplitSpec] = {}
        for split in guessing.used_splits(dataset):
            known = pixels if split == "train" else None
            arguments = dataset, split, spec, options, self._wide, known
            self.views[split], splits[split] = self._call(_fingerprinted_view, *arguments)
        # The label map has the class names, which may be many.
        answers = {
            k: x for k, x in self.info.answers.items() if k != "class_names" or not spec.labels
        }
        shapes = {name: shape for name, (shape, _) in self.views["train"].fields.items()}
        self.spec = dataclasses.replace(spec, shapes=shapes, splits=splits, answers=answers)

    def check_held_out(self) -> None:
        if self.spec.validation and not self.spec.demo:
            views = self.views["train"], self.views[self.spec.validation]
            # A data function may ignore its argument, as those for a quick trial often do.
            is_one_function = views[0].draws and not self.options.val_data
            is_a_copy = self._call(check_no_overlap, *views, self.dataset.name, is_one_function)
            self.spec = dataclasses.replace(self.spec, validates_on_training=is_a_copy)

    def fingerprint_of(self, view: View) -> SplitSpec:
        fingerprint: SplitSpec = self._call(View.fingerprint, view)
        return fingerprint

    def view_of(
        self, dataset: Dataset, split: str, options: DataOptions, labelled: bool = True
    ) -> View:
        """A split of this or of other data, read as the run's validation data is."""
        arguments = dataset, split, self.spec, options, self._wide, False, labelled
        view: View = self._call(resolving.open_view, *arguments)
        return view

    def training_pixels(self, draft: DataSpec) -> Pixels:
        # Without a transform, the other arrays have no bearing on the images.
        key = (draft.arrays, draft.labels) if self.options.transform else None
        if key not in self._pixels:
            look = resolving.look_at_training_images
            self._pixels[key] = self._call(look, self.dataset, self.options, draft)
        return self._pixels[key]

    def facts(self) -> dict[str, str]:
        """For a banner: what the data is, and what was taken for what."""
        dataset, spec, train = self.dataset, self.spec, self.views["train"]
        held_out = "no validation split, so no validation"
        if spec.validation:
            held_out = counted(self.views[spec.validation].count, "validation sample")
        if spec.validates_on_training:
            held_out += ", which are those same samples, so nothing is held out"
        facts = {"data": f"{dataset.name}: {counted(train.count, 'training sample')}, {held_out}"}
        notes = [*dataset.notes, *self._notes_on_arrays()]
        if "test" in dataset.splits:
            use = "is used for validation" if spec.validation == "test" else "is not used"
            notes.append(f"its test split {use}")
        if blocks := train.blocks():
            notes.append(
                f"read in {len(blocks.edges) - 1:,} blocks, mixed {blocks.window:,} at a time"
            )
        return facts | ({"read as": "; ".join(notes)} if notes else {})

    def _notes_on_arrays(self) -> list[str]:
        spec, split, notes = self.spec, self.dataset.splits["train"], []
        images = self.views["train"].columns.get(spec.images.array) if spec.images else None
        if isinstance(images, Images) and (images.name, images.form) != ("images", "NHWC uint8"):
            notes.append(f"images from {images.name} ({images.form})")
        if labels := spec.labels:
            how = ""
            if labels.array in split.arrays and not split.class_values:
                column = guessing.label_column(split, labels.array)
                if width_of(column) > 1:
                    how = " (a column for each class)"
                elif labels.values[0] == "1":
                    how = " (counted from 1)"
                elif column.dtype.kind in "SUO" or labels.values[0] != "0":
                    how = " (numbered by name)"
            if how or labels.array != "labels":
                notes.append(f"labels from {labels.array}{how}")
        used = {guessing.counterpart(split, name) for name in self.views["train"].columns}
        if unused := [name for name in split.arrays if name not in used]:
            notes.append(f"left out: {listed(unused)}")
        return notes

    def _draft(self, needs: Needs, labels: LabelMap | None) -> DataSpec:
        draft: DataSpec = self._call(
            resolving.draft_spec, self.dataset, self.options, needs, labels
        )
        return draft

    def _label_map(self, given: str | None = None) -> LabelMap:
        if self._is_saved and self.spec.labels:
            return self.spec.labels
        dataset, options = self.dataset, self.options
        name = guessing.labels_array(dataset.splits["train"], dataset.name, given or options.labels)
        if name not in self._label_maps:
            arguments = dataset, guessing.used_splits(dataset), name, options.classes
            self._label_maps[name] = self._call(guessing.label_map, *arguments)
        return self._label_maps[name]

    def _labels_for(self, needs: Needs) -> LabelMap | None:
        """A model that was told about the classes must get labels that agree with them."""
        if needs.labels:
            return self._label_map(needs.labels if isinstance(needs.labels, str) else None)
        if not self.info.answers.keys() & {"classes", "class_names"}:
            return None
        # `--classes` may count something else, such as a mask's values or a transform's targets.
        not_ours = UsageError if self.options.transform else NotClassLabels
        try:
            return self._label_map()
        except not_ours:
            return None

    def _answer(self, question: str) -> Any:
        """What `DataInfo` asks, in a form that JSON can hold."""
        match question.partition(" "):
            case ("classes", _, _):
                return self.options.classes or self._label_map().classes
            case ("class_names", _, _):
                return self._label_map().names
            case ("image_shape", _, _):
                return self._image_shape()
            case ("shapes", _, _):
                return {name: x[0] for name, x in self._plain_views[0].fields.items()}
            case ("dtypes", _, _):
                return {name: x[1].name for name, x in self._plain_views[0].fields.items()}
            case ("train_samples", _, _):
                return self._count("train")
            case ("val_samples", _, _):
                return self._count(guessing.validation_split(self.dataset))
            case ("classifier_arrays", _, _):
                return self._classifier_arrays()
            case (_, _, name):
                return self._value_range(name)

    def _image_shape(self) -> tuple[int, ...]:
        if self._is_saved and self.spec.needs.images:
            return self.spec.shapes["image"]
        try:  # The labels tell which axis is the samples', and a transform may read them.
            draft = self._draft(Needs(images=True, labels=True), self._label_map())
            pixels = self.training_pixels(draft)
        except UsageError:  # If the model needs the labels, their fault is raised again.
            pixels = self.training_pixels(self._draft(Needs(images=True), None))
        return *resolving.image_size(self.options, pixels), pixels.channels

    @functools.cached_property
    def _plain_views(self) -> list[View]:
        """The arrays as they are stored, after any transform."""
        dataset, draft = self.dataset, self._draft(Needs(), None)
        return [
            self._call(
                resolving.open_view, dataset, x, draft, self.options, self._wide, x == "train"
            )
            for x in guessing.used_splits(dataset)
        ]

    def _count(self, split: str | None) -> int:
        if not split:
            return 0
        arrays = self.dataset.splits[split]
        counts = {column.count for column in arrays.arrays.values()}
        if len(counts) == 1:
            return counts.pop()
        # Some array is of something else, or has its samples along another axis.
        if not guessing.holds_images(arrays, self.options):
            return self._plain_views[0 if split == "train" else 1].count
        name = guessing.images_array(arrays, self.dataset.name, self.options.images)
        images = self._call(resolving.open_images, self.dataset, split, name, self.options, None)
        return int(images.count)

    def _classifier_arrays(self) -> tuple[str, str] | None:
        train, source = self.dataset.splits["train"], self.dataset.name
        if guessing.holds_images(train, self.options):
            return None
        labels = guessing.labels_array(train, source, self.options.labels)
        inputs = [name for name in self._plain_views[0].fields if name != labels]
        if len(inputs) != 1:
            raise UsageError(
                f"{source} has no images, so it needs one array of inputs and one of labels. "
                f"It holds {train}. Pass --arrays INPUTS LABELS."
            )
        return inputs[0], labels

    def _value_range(self, name: str) -> tuple[int, int]:
        if name not in self._plain_views[0].fields:
            train = self.dataset.splits["train"]
            raise UsageError(f"{self.dataset.name} has no {name}. It holds {train}.")
        ends = [self._call(View.value_range, view, name) for view in self._plain_views]
        return min(least for least, _ in ends), max(largest for _, largest in ends)


def _fingerprinted_view(
    dataset: Dataset,
    split: str,
    spec: DataSpec,
    options: DataOptions,
    wide: bool,
    pixels: Pixels | None,
) -> tuple[View, SplitSpec]:
    view = resolving.open_view(dataset, split, spec, options, wide, split == "train", True, pixels)
    return view, view.fingerprint()
