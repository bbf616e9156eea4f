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
from bspmpi.loaders.dataset import Array
from bspmpi.trees import checksum

FORMAT_VERSION = 1
_JSON_ATTRIBUTES = ("options", "identity", "classifier", "progress", "data")


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Header:
    step: int
    ranks: int
    options: dict[str, Any]
    identity: dict[str, Any]  # enough to tell another rule or data set from this run's
    classifier: dict[str, Any] | None  # what using a classifier takes, besides its weights
    progress: dict[str, Any]  # the recorder's and the monitor's
    data: dict[str, Any]  # what the model was told of its data, and how the images were stored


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
            if "format_version" not in facts:
                raise Damaged("it has no format_version")
            if facts["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer bspmpi. Upgrade to read it.")
            datasets = _datasets(file)
            if len(datasets) != facts["arrays"]:
                raise Damaged("arrays are missing")
            for name, dataset in datasets.items():
                if checksum(dataset[...]) != dataset.attrs["crc32"]:
                    raise Damaged(f"/{name} fails its checksum")
            stored = {"data": "{}", **facts}  # 0.1.0 did not write it.
            texts = (json.loads(stored[name]) for name in _JSON_ATTRIBUTES)
            return Header(int(facts["step"]), int(facts["ranks"]), *texts)
    except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise Damaged(str(error)) from None


def read(path: Path, parts: list[str] | None, under: str = "") -> dict[str, Array]:
    """The arrays of these parts, or of all, at the top level or in the group `under`."""
    with h5py.File(path, "r", locking=False) as file:
        return {
            name: item[...]
            for name, item in _datasets(file.get(under or "/", {})).items()
            if parts is None or name.split("/")[0] in parts
        }


def _datasets(group: h5py.Group) -> dict[str, h5py.Dataset]:
    found: dict[str, Any] = {}
    if group:
        group.visititems(found.__setitem__)
    return {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)}
