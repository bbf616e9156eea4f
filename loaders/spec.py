"""What a run's data means. It is worked out once, at the start, and stored in each checkpoint."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bspmpi.loaders.crops import Crop
from bspmpi.loaders.dataset import Array, Shape
from bspmpi.text import counted


@dataclass(frozen=True)
class Needs:
    """What a model asks of its batches. `bspmpi.Model` explains these fields."""

    images: bool = False
    labels: bool | str = False
    inputs: tuple[str, ...] | None = None
    standardise: bool = False
    augment: bool = True  # unless the options say otherwise


@dataclass(frozen=True)
class LabelMap:
    """From the values that the training data stores to class indices, which count from 0."""

    array: str
    values: tuple[str, ...]  # each class's stored value, written out
    names: tuple[str, ...]  # the same, where the data names no classes

    @property
    def classes(self) -> int:
        return len(self.names)


class PixelRange(NamedTuple):
    least: float
    largest: float
    usual_least: float  # These are medians over the images, which no stray pixel moves.
    usual_largest: float
    images: int  # that were looked at


@dataclass(frozen=True)
class ImageSpec:
    """How the training images are stored. Other images are brought to that form first."""

    array: str
    layout: str | None  # None where it is not known
    size: tuple[int, int] | None  # None where it may vary
    channels: int
    in_bytes: bool  # whether pixels are known to run from 0 to 255
    short_side: int | None = None  # that `prepare` shrank JPEGs to
    range: PixelRange | None = None  # after the transform
    from_matlab: bool = False


@dataclass(frozen=True)
class Normalisation:
    """For each channel of images, or each feature of other inputs."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Normalisation":
        mean, std = (np.ravel(arrays[name]).astype(np.float32) for name in ("mean", "std"))
        return cls(tuple(mean.tolist()), tuple(std.tolist()))

    @property
    def level(self) -> float:
        """The usual size of a value."""
        return float(np.hypot(self.mean, self.std).mean())

    def arrays(self) -> dict[str, Array]:
        return {"mean": np.array(self.mean, np.float32), "std": np.array(self.std, np.float32)}


@dataclass(frozen=True)
class SplitSpec:
    """Enough to tell other data from a split that the run has used."""

    samples: int
    spot_checks: dict[str, str]  # for each array, a checksum of a few samples
    checksums: dict[str, str]  # for each array of small samples, one of all or of many

    def difference(self, now: "SplitSpec", title: str = "") -> str | None:
        """What shows that `now` is other data. Version 1 did not count validation's samples."""
        if self.samples and self.samples != now.samples:
            return f"the number of {title} samples is {now.samples:,}, not {self.samples:,}"
        for old, new in ((self.spot_checks, now.spot_checks), (self.checksums, now.checksums)):
            for name in sorted(old.keys() & new.keys()):
                if old[name] != new[name]:
                    return f"the checksum of the {title} {name} is {new[name]}, not {old[name]}"
        return None


@dataclass(frozen=True)
class DataSpec:
    needs: Needs
    arrays: tuple[str, ...]  # those that are read, by their names in the training split; or all
    shapes: dict[str, Shape]  # of one training sample, as the model gets it
    images: ImageSpec | None = None
    crop: Crop | None = None
    labels: LabelMap | None = None
    normalisation: Normalisation | None = None
    validation: str | None = None  # the split that serves for it
    test_picks_best: bool = False  # whether the best checkpoint is picked by `test` unasked
    validates_on_training: bool = False  # whether a data function gives both the same samples
    splits: dict[str, SplitSpec] = field(default_factory=dict)  # `train`, and that one
    demo: bool = False
    as_version_1: bool = False  # whether it keeps that version's block order and MATLAB layout
    answers: dict[str, Any] = field(default_factory=dict)  # that `DataInfo` gave the model

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataSpec":
        parts: dict[str, Any] = {
            "needs": Needs,
            "images": ImageSpec,
            "crop": Crop,
            "labels": LabelMap,
            "normalisation": Normalisation,
        }
        values = _with_tuples(stored)
        if values["images"] and values["images"]["range"]:
            values["images"]["range"] = PixelRange(*values["images"]["range"])
        values |= {name: kind(**values[name]) for name, kind in parts.items() if values[name]}
        values["splits"] = {name: SplitSpec(**x) for name, x in values["splits"].items()}
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.labels.names if self.labels else ()

    @property
    def unfit_for_picking(self) -> str | None:
        """What validation is on, if that picks the best checkpoint only when the user asks."""
        if self.validates_on_training:
            return "the training samples"
        return "the test split" if self.validation == "test" and not self.test_picks_best else None

    def summary(self) -> str:
        """Of a sample, for the banner."""
        parts = [f"{name} {list(x)}" for name, x in self.shapes.items() if name != "label"]
        if self.needs.images and self.crop:
            parts[0] = f"{self.crop.size[0]}x{self.crop.size[1]} px"
        if self.needs.standardise:
            parts.append("standardised")
        if self.labels:
            parts.append(counted(self.labels.classes, "class", "classes"))
        if self.crop:
            parts.append(str(self.crop))
        return ", ".join(parts)


class DataInfo:
    """What a model's `build` function is told about the data.

    Each answer is worked out when it is asked for. The answers are saved with each checkpoint, so
    the model can be built again without the data.
    """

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
        """`--classes`, or else how many the labels need. The labels then arrive as indices."""
        return int(self.ask("classes"))

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.ask("class_names"))

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The height, width and channels of `image`, for a model with `images=True`."""
        return tuple(self.ask("image_shape"))

    @property
    def classifier_arrays(self) -> tuple[str, str] | None:
        """The names of the inputs and the labels, where the inputs are not images."""
        names = self.ask("classifier_arrays")
        return (names[0], names[1]) if names else None

    def value_range(self, name: str) -> tuple[int, int]:
        """The least and the largest of an array of integers. It reads the whole array."""
        least, largest = self.ask(f"value_range {name}")
        return least, largest


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _with_tuples(item) for name, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
