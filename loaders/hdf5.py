"""Arrays in HDF5 files, read a few samples at a time."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from bspmpi.errors import UsageError

Array = NDArray[Any]


def open_file(path: Path) -> h5py.File:
    if not path.is_file():
        raise UsageError(f"there is no data file {path}. Check the path.")
    try:
        # HDF5 would lock even to read, which fails on some cluster file systems.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        raise UsageError(f"{path} is not a whole HDF5 file: {error}") from None


@dataclass(frozen=True)
class StoredArray:
    """Where an array is. It opens its file on first use, in whichever process that is."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, path: Path, dataset: h5py.Dataset) -> "StoredArray":
        return cls(path.absolute(), dataset.name, dataset.shape, dataset.dtype)

    def __getitem__(self, index: int | slice) -> Array:
        try:
            return np.asarray(_opened(self)[index])
        except OSError as error:
            raise UsageError(f"cannot read {self.name}[{index}] in {self.path}: {error}") from None

    def take(self, indices: Array) -> Array:
        if isinstance(stored := _opened(self), np.ndarray):
            return stored.take(indices, axis=0)
        return np.stack([self[index] for index in indices.tolist()])


@functools.cache
def _opened(array: StoredArray) -> Any:
    """A memory map where the layout allows one: it is many times faster than HDF5's own reads."""
    dataset = open_file(array.path)[array.name]
    if (offset := dataset.id.get_offset()) is None or dataset.file.userblock_size:
        return dataset
    return np.asarray(np.memmap(dataset.file.filename, array.dtype, "r", offset, array.shape))
