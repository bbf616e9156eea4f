"""One split as a model gets it: the chosen arrays, then the user's transform, then the crop."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders.crops import Crop
from bspmpi.loaders.dataset import WINDOW_BYTES, Array, Column, Shape, Stored, evenly_spaced
from bspmpi.loaders.sampler import AUGMENTATION, Blocks, hashed
from bspmpi.loaders.sources.python import as_arrays, seed_global_generators
from bspmpi.loaders.spec import SplitSpec
from bspmpi.text import size

Fields = dict[str, tuple[Shape, np.dtype[Any]]]
Sample = dict[str, Array]

_SPOT_CHECKS = 16
_SMALL_SAMPLE_BYTES, _MOST_BYTES_CHECKED = 64, 256 << 20
_COSTLY_SAMPLES_CHECKED = 100
_FEWEST_BLOCKS, _FEWEST_IN_ONE_STREAM, _MOST_BLOCKS = 24, 16, 1024
_MOST_WINDOW_BYTES = 8 * WINDOW_BYTES


@dataclass(frozen=True)
class View:
    columns: dict[str, Column]  # by their names in the training split
    train: bool
    transform: str | None = None
    image: str | None = None  # the array that becomes `image`
    label: str | None = None  # the array that becomes `label`
    classes: int = 0
    in_lanes: bool = True  # See `Blocks`.
    fields: Fields = field(default_factory=dict)  # of one sample, as the model gets it
    crop: Crop | None = None
    moved: dict[str, str] = field(default_factory=dict)  # other arrays to crop, with their axes

    @property
    def count(self) -> int:
        return next(iter(self.columns.values())).count

    @functools.cached_property
    def draws(self) -> bool:
        """Whether reading a sample runs the user's code, which may draw random numbers."""
        return any(column.costly for column in self.columns.values())

    @property
    def stored(self) -> list[Stored]:
        found = [column.stored for column in self.columns.values() if column.stored]
        return sorted(found, key=lambda column: -column.sample_bytes)

    def where(self, index: int) -> str:
        inputs = [column for name, column in self.columns.items() if name != self.label]
        return (inputs or list(self.columns.values()))[0].where(index)

    def blocks(self) -> Blocks | None:
        """None if samples can be fully shuffled: they are read singly, or all fit in memory."""
        column = next((column for column in self.stored if column.outgrows_window), None)
        if column is None:
            return None
        edges = np.array(column.block_edges if self.in_lanes else column.edges_every(1))
        largest = int(np.diff(edges).max()) * column.sample_bytes
        if largest > _MOST_WINDOW_BYTES // 2:
            raise UsageError(
                f"{column.name} in {column.pieces[0].path} can be read only {size(largest)} at a "
                "time. Store it anew with: python -m bspmpi.data prepare"
            )
        fewest = _FEWEST_BLOCKS if self.in_lanes else _FEWEST_IN_ONE_STREAM
        window = int(np.clip(WINDOW_BYTES // largest, fewest, _MOST_BLOCKS))
        window = min(window, _MOST_WINDOW_BYTES // largest, len(edges) - 1)
        return Blocks(edges, window, self.in_lanes)

    def sample(self, index: int, seed: int = 0, epoch: int = 0) -> Sample:
        """After the transform, and before the crop."""
        if self.draws:
            seed_global_generators(int(hashed(seed, AUGMENTATION, epoch, index)[0] >> 32))
        sample = {name: column[index] for name, column in self.columns.items()}
        if not self.transform:
            return sample
        # Copies, since the transform may write to them, and blocks are kept.
        own = {name: np.array(value) for name, value in sample.items()}
        rng = np.random.default_rng([seed, epoch, index])
        result = _load(self.transform)(own, rng, self.train)
        sample = as_arrays(result, f"what {self.transform} gives")
        for name in (self.image, self.label):
            if name and name not in sample:
                raise UsageError(f"{self.transform} must keep {name!r} in the sample.")
        return sample

    def write(self, index: int, sample: Sample, numbers: Sequence[float], out: Sample) -> None:
        """Crops a sample by its random numbers, into its rows of a batch."""
        for name, target in out.items():
            if self.image and name == "image":
                self._write_image(index, np.atleast_3d(sample[self.image]), numbers, target)
            elif self.label and name == "label":
                self._write_label(index, sample[self.label], target)
            else:
                self._write_array(index, name, sample, numbers, target)

    def take(self, name: str, indices: Array) -> Array:
        """A field's values for many samples at once, where there is no transform and no crop."""
        values = self.columns[self.label if self.label and name == "label" else name].take(indices)
        return _stored(name, values, np.empty(values.shape, self.fields[name][1]))

    def value_range(self, name: str) -> tuple[int, int]:
        transformed = (self.sample(index)[name] for index in range(self.count))
        parts = transformed if self.transform else self.columns[name].scan()
        ends = np.array([(part.min(), part.max()) for part in parts])
        return int(ends.min()), int(ends.max())

    def fingerprint(self) -> SplitSpec:
        """Of the values before the transform, whatever their stored type."""
        stored = replace(self, transform=None)
        few = np.linspace(0, self.count - 1, 2 if self.blocks() else _SPOT_CHECKS).astype(int)
        numeric = [name for name, x in self.columns.items() if x.dtype.kind in "biuf"]
        spot_checks = stored._checksums(numeric, few.tolist())
        if self.draws and spot_checks != stored._checksums(numeric, few.tolist()):
            return SplitSpec(self.count, {}, {})  # Its samples do not repeat.

        small = [x for x in numeric if self.columns[x].sample_bytes <= _SMALL_SAMPLE_BYTES]
        if self.draws:
            places = evenly_spaced(self.count, _COSTLY_SAMPLES_CHECKED)
            checksums = {f"{k} sampled": x for k, x in stored._checksums(small, places).items()}
        else:
            checksums = {name: _checksum_of_start(self.columns[name]) for name in small}
        return SplitSpec(self.count, spot_checks, checksums)

    def _checksums(self, arrays: list[str], indices: list[int]) -> dict[str, str]:
        sums = dict.fromkeys(arrays, 0)
        for index in indices if arrays else ():
            sample = self.sample(index)
            sums = {name: _checksum(sample[name], total) for name, total in sums.items()}
        return {name: f"{total:08x}" for name, total in sums.items()}

    def _write_image(self, index: int, image: Array, numbers: Sequence[float], out: Array) -> None:
        assert self.crop
        if image.shape[2:] != out.shape[2:]:
            raise UsageError(
                f"{self.where(index)} is {image.shape}, not of {out.shape[2]} channels."
            )
        if image.dtype != out.dtype:
            image = _stored("image", image, np.empty(image.shape, out.dtype))
        self.crop.apply(image, numbers, out)

    def _write_label(self, index: int, label: Array, out: Array) -> None:
        if label.size != 1 or label.item() not in range(self.classes):
            raise UsageError(
                f"the label of {self.where(index)} is {label}, but the classes run from 0 to "
                f"{self.classes - 1}."
            )
        out[...] = label.item()

    def _write_array(
        self, index: int, name: str, sample: Sample, numbers: Sequence[float], out: Array
    ) -> None:
        if name not in sample:
            raise UsageError(f"{name} is missing from {self.where(index)}.")
        values = sample[name]
        if self.crop and values.ndim == len(self.moved.get(name, "")) > 0:
            values = self.crop.move(values, self.moved[name], numbers)
        if values.shape != out.shape:
            raise UsageError(f"{name} is {values.shape}, not {out.shape}, in {self.where(index)}.")
        _stored(name, values, out)


def _stored(name: str, values: Array, target: Array) -> Array:
    target[...] = values
    exact = values.dtype == target.dtype or target.dtype.kind in "fc"
    if not exact and not np.array_equal(target, values):
        raise UsageError(
            f"{name} has {values.dtype} values that {target.dtype} cannot hold. Give every sample "
            "the same type. For integers beyond 32 bits, set JAX_ENABLE_X64=1, or leave that "
            "array out with --arrays."
        )
    return target


def _checksum(values: Array, so_far: int) -> int:
    return zlib.crc32(np.ravel(values).astype("f4").data, so_far)


def _checksum_of_start(column: Column) -> str:
    """Of all of it, unless it is very long."""
    total, unread = 0, _MOST_BYTES_CHECKED // 4 // max(int(np.prod(column.shape)), 1)
    for part in column.scan():
        total, unread = _checksum(part[:unread], total), unread - len(part)
        if unread <= 0:
            break
    return f"{total:08x}"


_load = functools.cache(plugins.load)
