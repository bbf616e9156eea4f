"""The checkpoint file: plain HDF5, one dataset a leaf, each with a checksum."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.files import replacing
from bspmpi.loaders.columns import Array
from bspmpi.training.state import checksum

FORMAT_VERSION = 1
_JSON_ATTRIBUTES = ("options", "identity", "classifier", "progress")


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Header:
    step: int
    ranks: int
    options: dict[str, Any]
    identity: dict[str, Any]  # enough to tell another rule or data set from this run's
    classifier: dict[str, Any] | None  # what using a classifier takes, besides its weights
    progress: dict[str, Any]  # the recorder's


@contextmanager
def writing(path: Path, header: Header) -> Iterator[h5py.File]:
    # Through a Python file, a full disk is an ordinary OSError, and HDF5 takes no lock.
    with replacing(path) as partial, partial.open("w+b") as raw, h5py.File(raw, "w") as file:
        file.attrs.update(format_version=FORMAT_VERSION, step=header.step, ranks=header.ranks)
        for name in _JSON_ATTRIBUTES:
            file.attrs[name] = json.dumps(getattr(header, name))
        yield file
        file.attrs["arrays"] = len(_datasets(file))


def add(file: h5py.File, arrays: dict[str, Array]) -> None:
    for name, array in arrays.items():
        # HDF5 has no bfloat16 or float8; float32 holds them exactly.
        stored = array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
        file.create_dataset(name, data=stored).attrs["crc32"] = checksum(stored)


def verify(path: Path) -> Header:
    """Reads the whole file, one array at a time."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            facts = file.attrs
            if facts["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer bspmpi. Upgrade to read it.")
            datasets = _datasets(file)
            if len(datasets) != facts["arrays"]:
                raise Damaged("arrays are missing")
            for name, dataset in datasets.items():
                if checksum(dataset[...]) != dataset.attrs["crc32"]:
                    raise Damaged(f"/{name} fails its checksum")
            texts = (json.loads(facts[name]) for name in _JSON_ATTRIBUTES)
            return Header(int(facts["step"]), int(facts["ranks"]), *texts)
    except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise Damaged(str(error)) from None


def read(path: Path, parts: list[str], under: str = "") -> dict[str, Array]:
    """The arrays of these top-level parts, or of those in the group `under`."""
    with h5py.File(path, "r", locking=False) as file:
        datasets = _datasets(file.get(under or "/", {}))
        return {name: item[...] for name, item in datasets.items() if name.split("/")[0] in parts}


def _datasets(group: h5py.Group) -> dict[str, h5py.Dataset]:
    found: dict[str, Any] = {}
    if group:
        group.visititems(found.__setitem__)
    return {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)}
