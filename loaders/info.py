"""What a model's `build` function is told about the data."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders import roles
from bspmpi.loaders.dataset import Dataset
from bspmpi.loaders.labels import Labels, read_labels, stand_ins
from bspmpi.loaders.plans import Plan, classified_plan, image_plan, plain_plan
from bspmpi.loaders.views import View
from bspmpi.options import DataOptions

Call = Callable[..., Any]


class DataInfo:
    """Its answers are saved with each checkpoint, so the model can be rebuilt without the data."""

    def __init__(
        self, source: Callable[[str], Any], known: Mapping[str, Any] | None = None
    ) -> None:
        self._source, self.answers = source, dict(known or {})

    def ask(self, question: str) -> Any:
        if question not in self.answers:
            self.answers[question] = self._source(question)
        return self.answers[question]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """One sample's shape for each array, as a plain `Model` gets it."""
        return {name: tuple(shape) for name, shape in self.ask("shapes").items()}

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: np.dtype(dtype) for name, dtype in self.ask("dtypes").items()}

    @property
    def train_samples(self) -> int:
        return int(self.ask("train_samples"))

    @property
    def val_samples(self) -> int:
        return int(self.ask("val_samples"))

    @property
    def classes(self) -> int:
        """`--classes`, or else how many the labels need."""
        return int(self.ask("classes"))

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.ask("class_names"))

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The height, width and channels of the images that a classifier gets."""
        return tuple(self.ask("image_shape"))

    @property
    def classifier_arrays(self) -> tuple[str, str] | None:
        """The names of the inputs and the labels, where the inputs are not images."""
        names = self.ask("classifier_arrays")
        return names and (names[0], names[1])

    def value_range(self, name: str) -> tuple[int, int]:
        """The least and the largest of an array of integers. It reads the whole array."""
        least, largest = self.ask(f"value_range {name}")
        return least, largest


class Reading:
    """The ways to read a data set, each worked out by `call` in a loader, and only if asked for."""

    def __init__(self, data: Dataset, options: DataOptions, call: Call, wide: bool = False) -> None:
        self.data, self.options = data, options
        self.call, self._wide = call, wide
        self._renumbers, self._gave_renumbered = True, False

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

    @functools.cached_property
    def unlabelled_images(self) -> Plan:
        labels = self.call(stand_ins, self.data, self.options)
        plan: Plan = self.call(image_plan, self.data, self.options, labels)
        return plan

    def classified(self, inputs: str, name: str) -> Plan:
        """Plain arrays, with the labels as class numbers."""
        labels = self.call(read_labels, self.data, name, self.options.classes)
        plan: Plan = self.call(classified_plan, self.data, self.options, inputs, labels, self._wide)
        return plan

    def keep_labels_as_stored(self) -> bool:
        """For a plain model, whose labels may count from 1. True if an answer changes."""
        self._renumbers = False
        return self._gave_renumbered

    def answer(self, question: str) -> Any:
        """What `DataInfo` asks, in a form that JSON can hold."""
        topic, _, argument = question.partition(" ")
        return getattr(self, f"_{topic}")(*filter(None, [argument]))

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (shape, _) in self.plain.views["train"].fields.items()}

    def _dtypes(self) -> dict[str, str]:
        return {name: dtype.name for name, (_, dtype) in self.plain.views["train"].fields.items()}

    def _train_samples(self) -> int:
        return self._count("train")

    def _val_samples(self) -> int:
        return self._count("val")

    def _classes(self) -> int:
        if self.options.classes:
            return self.options.classes
        self._gave_renumbered = bool(self.labels.first)
        return len(self.labels.class_names) + (0 if self._renumbers else self.labels.first)

    def _class_names(self) -> tuple[str, ...]:
        return self.labels.class_names

    def _image_shape(self) -> tuple[int, ...]:
        try:
            plan = self.images
        except UsageError:  # If the model needs the labels, their fault is raised again.
            plan = self.unlabelled_images
        return plan.views["train"].fields["image"][0]

    def _classifier_arrays(self) -> tuple[str, str] | None:
        if roles.is_for_classifier(self.data, self.options):
            return None
        inputs = [name for name in self._shapes() if name != self.labels.name]
        if len(inputs) != 1:
            raise UsageError(
                f"{self.data.name} has no images, so it needs one array of inputs and one of "
                f"labels. It holds {self.data.contents()}. Pass --arrays INPUTS LABELS."
            )
        return inputs[0], self.labels.name

    def _value_range(self, name: str) -> tuple[int, int]:
        if name not in self._shapes():
            raise UsageError(f"{self.data.name} has no {name}. It holds {self.data.contents()}.")
        ends = [self.call(View.value_range, view, name) for view in self.plain.views.values()]
        return min(least for least, _ in ends), max(largest for _, largest in ends)

    def _count(self, split: str) -> int:
        counts = {column.count for column in self.data.splits.get(split, {}).values()}
        if len(counts) <= 1:
            return max(counts, default=0)
        # Some array is of something else, or has its samples along another axis.
        by_labels = roles.is_for_classifier(self.data, self.options)
        return (self.labels.columns[split] if by_labels else self.plain.views[split]).count
