"""What `prepare` is about to write."""

from dataclasses import dataclass, field, replace

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array, Column, InMemory, Split
from bspmpi.loaders.sampler import hashed


@dataclass(frozen=True)
class Part:
    """These rows of these columns."""

    columns: Split
    rows: Array

    @classmethod
    def of(cls, columns: Split) -> "Part":
        return cls(columns, np.arange(next(iter(columns.values())).count))

    @classmethod
    def of_images(cls, images: Column, labels: Array) -> "Part":
        return cls.of({"images": images, "labels": InMemory("labels", labels.astype(np.int64))})


@dataclass(frozen=True)
class Collection:
    parts: dict[str, Part]
    class_names: tuple[str, ...] = ()  # empty for plain arrays
    varied: bool = False  # whether the images' sizes differ
    flip: bool = True
    notes: list[str] = field(default_factory=list)

    def holding_out(self, fraction: float, seed: int) -> "Collection":
        if "val" in self.parts:
            raise UsageError("the data has a validation split already. Leave out --val-fraction.")
        train = self.parts["train"]
        labels = train.columns["labels"].take(train.rows) if self.class_names else 0 * train.rows
        order = np.lexsort((hashed(seed, train.rows), labels))
        # Every so many in class order, so that each class gives its share.
        held = np.zeros(len(order), bool)
        held[order] = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
        if held.all() or not held.any():
            raise UsageError(
                f"--val-fraction {fraction} of {len(held)} samples leaves a split empty."
            )
        rows = {"train": train.rows[~held], "val": train.rows[held]}
        return replace(self, parts={split: replace(train, rows=own) for split, own in rows.items()})
