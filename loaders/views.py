"""One split as a model will get it: the chosen columns, the user's transform, then the crop."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders.crops import Crop
from bspmpi.loaders.dataset import WINDOW_BYTES, Array, Shape, Split, Stored
from bspmpi.loaders.sampler import AUGMENTATION, Blocks, hashed
from bspmpi.loaders.sources.python import as_arrays, seed_global_generators
from bspmpi.text import size

Fields = dict[str, tuple[Shape, np.dtype[Any]]]

_SAMPLES_IN_A_FINGERPRINT = 16
_FEWEST_BLOCKS, _MOST_BLOCKS = 16, 1024
_MOST_WINDOW_BYTES = 8 * WINDOW_BYTES


@dataclass(frozen=True)
class View:
    """With a crop, the columns are the images and then the labels."""

    columns: Split
    train: bool
    transform: str | None = None
    draws: bool = False  # whether the columns themselves may draw random numbers
    fields: Fields = field(default_factory=dict)  # of one sample, as the model gets it
    crop: Crop | None = None
    classes: int = 0

    @property
    def count(self) -> int:
        return next(iter(self.columns.values())).count

    @property
    def stored(self) -> list[Stored]:
        found = [column.stored for column in self.columns.values() if column.stored]
        return sorted(found, key=lambda column: -column.sample_bytes)

    def blocks(self) -> Blocks | None:
        """None if samples can be fully shuffled: they are read singly, or all fit in memory."""
        column = next((column for column in self.stored if column.outgrows_window), None)
        if column is None:
            return None
        edges = np.array(column.block_edges)
        largest = int(np.diff(edges).max()) * column.sample_bytes
        if largest > _MOST_WINDOW_BYTES // 2:
            raise UsageError(
                f"{column.name} in {column.pieces[0].path} can be read only {size(largest)} at a "
                "time. Store it anew with: python -m bspmpi.data prepare"
            )
        window = int(np.clip(WINDOW_BYTES // largest, _FEWEST_BLOCKS, _MOST_BLOCKS))
        return Blocks(edges, min(window, _MOST_WINDOW_BYTES // largest, len(edges) - 1))

    def sample(self, index: int, seed: int = 0, epoch: int = 0) -> dict[str, Array]:
        if self.draws:
            seed_global_generators(int(hashed(seed, AUGMENTATION, epoch, index)[0] >> 32))
        sample = {name: column[index] for name, column in self.columns.items()}
        if not self.transform:
            return sample
        # Copies, since the transform may write to them, and blocks are kept.
        own = {name: np.array(value) for name, value in sample.items()}
        rng = np.random.default_rng([seed, epoch, index])
        return as_arrays(
            _load(self.transform)(own, rng, self.train), f"what {self.transform} gives"
        )

    def fingerprint(self) -> dict[str, str]:
        """Of a few samples' values, whatever their stored type. Empty if they do not repeat."""
        few = 2 if self.blocks() else _SAMPLES_IN_A_FINGERPRINT
        places = np.linspace(0, self.count - 1, few).astype(int).tolist()
        split, stored = "training" if self.train else "validation", replace(self, transform=None)
        titles = dict(
            zip(self.columns, ("images", "labels") if self.crop else self.columns, strict=True)
        )

        def checksums() -> dict[str, str]:
            sums: dict[str, int] = {}
            for name, value in (item for x in places for item in stored.sample(x).items()):
                if value.dtype.kind in "biuf":
                    sums[name] = zlib.crc32(np.ravel(value).astype("f4").data, sums.get(name, 0))
            return {f"the checksum of the {split} {titles[k]}": f"{x:08x}" for k, x in sums.items()}

        found = checksums()
        return {} if self.draws and found != checksums() else found

    def value_range(self, name: str) -> tuple[int, int]:
        transformed = (self.sample(index)[name] for index in range(self.count))
        parts = transformed if self.transform else self.columns[name].scan()
        ends = np.array([(part.min(), part.max()) for part in parts])
        return int(ends.min()), int(ends.max())

    def image_and_label(self, sample: dict[str, Array]) -> tuple[Array, Array]:
        if missing := [name for name in self.columns if name not in sample]:
            raise UsageError(f"{self.transform} must keep {missing[0]!r} in the sample.")
        image, label = (sample[name] for name in self.columns)
        return np.atleast_3d(image), label

    def write(
        self, index: int, sample: dict[str, Array], numbers: Sequence[float], out: dict[str, Array]
    ) -> None:
        if not self.crop:
            for name, target in out.items():
                found = sample[name].shape if name in sample else "missing"
                if found != target.shape:
                    raise UsageError(
                        f"{name} of {self.where(index)} is {found}, not {target.shape}."
                    )
                self.store(name, sample[name], target)
            return
        image, label = self.image_and_label(sample)
        pixels = out["image"]
        if image.shape[2:] != pixels.shape[2:]:
            raise UsageError(
                f"{self.where(index)} is {image.shape}, not of {pixels.shape[2]} channels."
            )
        if image.dtype != pixels.dtype:
            image = self.store("image", image, np.empty(image.shape, pixels.dtype))
        self.crop.apply(image, numbers, pixels)
        if "label" not in out:
            return
        if label.size != 1 or label.item() not in range(self.classes):
            raise UsageError(
                f"the label of {self.where(index)} is {label}, but the classes run from 0 to "
                f"{self.classes - 1}."
            )
        out["label"][...] = label.item()

    def store(self, name: str, values: Array, target: Array) -> Array:
        target[...] = values
        exact = values.dtype == target.dtype or target.dtype.kind in "fc"
        if not exact and not np.array_equal(target, values):
            raise UsageError(
                f"{name} has {values.dtype} values that {target.dtype} cannot hold. Give every "
                "sample the same type; for integers beyond 32 bits, set JAX_ENABLE_X64=1."
            )
        return target

    def where(self, index: int) -> str:
        return next(iter(self.columns.values())).where(index)


def image_fields(size: Shape, channels: int, pixels: np.dtype[Any], labelled: bool) -> Fields:
    label: Fields = {"label": ((), np.dtype("i4"))} if labelled else {}
    return {"image": ((*size, channels), pixels), **label}


_load = functools.cache(plugins.load)
