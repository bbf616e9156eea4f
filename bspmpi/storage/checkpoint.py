"""The checkpoint file: plain HDF5, one dataset a leaf, each with a checksum."""

import json
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.files import replacing
from bspmpi.loaders.dataset import Array
from bspmpi.loaders.spec import DataSpec
from bspmpi.storage import version1
from bspmpi.training.config import RunConfig
from bspmpi.trees import checksum

FORMAT_VERSION = 2
FOLDER = "checkpoints"  # within a run's


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Header:
    """What the run is, and how far it has come."""

    step: int
    config: RunConfig
    data: DataSpec
    progress: dict[str, Any]  # the log's and the monitor's
    version: int = FORMAT_VERSION  # of the file that it came from

    @property
    def is_resumable(self) -> bool:
        return not self.progress.get("weights_only")


@contextmanager
def writing(path: Path, header: Header) -> Iterator[h5py.File]:
    # Through a Python file, a full disk is an ordinary OSError, and HDF5 takes no lock.
    with replacing(path) as partial, partial.open("w+b") as raw, h5py.File(raw, "w") as file:
        file.attrs.update(
            format_version=FORMAT_VERSION, step=header.step, ranks=header.config.ranks
        )
        file.attrs["config"] = json.dumps(header.config.to_table())
        file.attrs["data"] = json.dumps(header.data.to_json())
        file.attrs["progress"] = json.dumps(header.progress)
        yield file
        file.attrs["arrays"] = len(_datasets(file))


def add(file: h5py.File, arrays: dict[str, Array]) -> None:
    for name, array in arrays.items():
        # HDF5 has no bfloat16 or float8; float32 holds them exactly.
        stored = array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
        file.create_dataset(name, data=stored).attrs["crc32"] = checksum(stored)


def verify(path: Path) -> Header:
    """Reads the whole file, one array at a time."""
    with _opened(path) as file:
        datasets = _datasets(file)
        if len(datasets) != file.attrs["arrays"]:
            raise Damaged("arrays are missing")
        for name, dataset in datasets.items():
            if checksum(dataset[...]) != dataset.attrs["crc32"]:
                raise Damaged(f"/{name} fails its checksum")
    return read_header(path)


def read_header(path: Path) -> Header:
    """The paths in it are those of the project that the file now lies in."""
    parent = path.absolute().parent
    folder = parent.parent if parent.name == FOLDER else None
    with _opened(path) as file:
        facts, version = file.attrs, int(file.attrs["format_version"])
        if version == 1:
            config, data = version1.read_header(facts, read(path, None, "normalisation"), folder)
        else:
            config = RunConfig.from_table(json.loads(facts["config"]), folder)
            data = DataSpec.from_json(json.loads(facts["data"]))
        return Header(int(facts["step"]), config, data, json.loads(facts["progress"]), version)


def read(
    path: Path, parts: list[str] | None, under: str = "", but: Container[str] = ()
) -> dict[str, Array]:
    """The arrays of these parts, or of all, at the top level or in the group `under`."""
    with h5py.File(path, "r", locking=False) as file:
        return {
            name: item[...]
            for name, item in _datasets(file.get(under or "/", {})).items()
            if (parts is None or name.split("/")[0] in parts) and name not in but
        }


def read_one(path: Path, name: str, preferred_group: str) -> dict[str, Array]:
    """Empty if there is no such array, in that group or at the top level."""
    with h5py.File(path, "r", locking=False) as file:
        item = file.get(f"{preferred_group}/{name}", file.get(name))
        return {name: item[...]} if isinstance(item, h5py.Dataset) else {}


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if "format_version" not in file.attrs:
                raise Damaged("it has no format_version")
            if file.attrs["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer bspmpi. Upgrade to read it.")
            yield file
    except (OSError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise Damaged(str(error)) from None


def _datasets(group: h5py.Group) -> dict[str, h5py.Dataset]:
    found: dict[str, Any] = {}
    if group:
        group.visititems(found.__setitem__)
    return {name: item for name, item in found.items() if isinstance(item, h5py.Dataset)}
