"""One rank's batches of one split. This is what the loader process runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Split
from bspmpi.loaders.hdf5 import Array
from bspmpi.loaders.images import Crop
from bspmpi.loaders.sampler import Sampler

Fields = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]

_NARROWER = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


@dataclass(frozen=True)
class Batches:
    split: Split
    sampler: Sampler
    crop: Crop | None  # None: the arrays as they are
    wide: bool  # whether JAX keeps 64-bit types

    def fields(self) -> Fields:
        count = self.sampler.local_size
        if self.crop:
            shape = (count, *self.crop.size, self.split["images"].shape[3])
            return {"image": (shape, np.dtype("u1")), "label": ((count,), np.dtype("i4"))}
        return {
            name: ((count, *array.shape[1:]), self._on_device(array.dtype))
            for name, array in self.split.items()
        }

    def fill(self, counter: int, batch: dict[str, Array]) -> None:
        indices = self.sampler.indices(counter)
        if not self.crop:
            for name, array in self.split.items():
                batch[name][...] = values = array.take(indices)
                if values.dtype.kind in "iu" and not np.array_equal(batch[name], values):
                    raise UsageError(
                        f"{array.name} in {array.path} holds integers beyond 32 bits, which JAX "
                        "would wrap round. Set JAX_ENABLE_X64=1, or number them from 0."
                    )
            return
        batch["label"][...] = self.split["labels"].take(indices)
        numbers = self.sampler.uniform(counter, indices, Crop.RANDOM_NUMBERS).tolist()
        for index, own, out in zip(indices.tolist(), numbers, batch["image"], strict=True):
            self.crop.apply(self.split["images"][index], own, out)

    def _on_device(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(dtype.name if self.wide else _NARROWER.get(dtype.name, dtype.name))
