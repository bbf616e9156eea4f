"""Theano-MPI's and theano_alexnet's folders of hickle batches, read as HDF5, never unpickled."""

import dataclasses
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Column, Dataset, InMemory, Split, Stamp, Stored
from bspmpi.loaders.images import Images
from bspmpi.loaders.sources.hdf5 import (
    LFS_POINTER,
    HdfPiece,
    head_of,
    missing_part,
    open_file,
    other_format,
)

# What `prepare` adds.
CLASS_NAMES, CLASS_VALUES = "labels/class_names.txt", "labels/class_values.txt"
FLIP, NO_FLIP = "misc/flip", "misc/no_flip"


@dataclass(frozen=True)
class _Batch(HdfPiece):
    def dataset_in(self, file: h5py.File) -> h5py.Dataset:
        return _images_in(file)


def batch_folders(path: Path) -> list[Path]:
    folders = [path, *sorted(path.iterdir())] if path.is_dir() else []
    return [folder for folder in folders if folder.is_dir() and any(folder.glob("[!.]*.hkl"))]


def open_folder(path: Path) -> Dataset:
    """The folder that holds `labels/`, or one of the batch folders in it."""
    folders = batch_folders(path)
    if folders[0] == path:
        chosen, path = path.absolute(), path.absolute().parent
    else:
        training = [folder for folder in folders if names.split_in(folder.name) == "train"]
        if len(training) != 1:
            raise UsageError(
                f"{path} has batches in {', '.join(folder.name for folder in folders)}. "
                "Pass the folder to train on as --data."
            )
        (chosen,) = training
    split = names.split_in(chosen.name) or "train"
    by_split = {split: chosen}
    for other in ("val", "test") if split == "train" else ():
        if found := _folder_for(other, chosen):
            by_split[other] = found
    notes = [f"Theano-MPI batches in {' and '.join(x.name for x in by_split.values())}"]
    class_names, class_values = (_lines(path / name) for name in (CLASS_NAMES, CLASS_VALUES))
    splits = {}
    for split, folder in by_split.items():
        arrays = _arrays(folder, path / "labels" / f"{split}_labels.npy", notes)
        splits[split] = Split(arrays, class_names, class_values or names.values_for(class_names))
    flip = None
    if (path / FLIP).exists() or (path / NO_FLIP).exists():
        flip = (path / FLIP).exists()
    return Dataset(str(path), splits, tuple(notes), layout="NHWC", flip=flip)


def _folder_for(split: str, train: Path) -> Path | None:
    """Of several, the one that is named like the training folder."""
    found = [x for x in batch_folders(train.parent) if names.split_in(x.name) == split]
    rest = names.without_split(train.name)[1]
    found = [x for x in found if names.without_split(x.name)[1] == rest] or found
    if len(found) > 1:
        choices = ", ".join(folder.name for folder in found)
        raise UsageError(f"{train.parent} has {choices}. Move all but the one to use.")
    if not found or (split == "test" and not (train.parent / "labels/test_labels.npy").exists()):
        return None
    return found[0]


def _lines(path: Path) -> tuple[str, ...]:
    return tuple(path.read_text(encoding="utf-8").splitlines()) if path.exists() else ()


def _arrays(folder: Path, labels_path: Path, notes: list[str]) -> dict[str, Column]:
    files = sorted(folder.glob("[!.]*.hkl"), key=lambda file: names.naturally(file.name))
    # Opening ImageNet's 10,008 files would take minutes on a cluster. Each is checked when read.
    first, last = _describe(files[0]), _describe(files[-1])
    alike = [dataclasses.replace(first, path=x.absolute(), stamps=(Stamp.of(x),)) for x in files]
    pieces = [*alike[:-1], last]
    images = Stored("images", pieces, axis=-1)
    images.check_pieces()
    stamp = Stamp.of(labels_path)
    if stamp.state and head_of(labels_path).startswith(LFS_POINTER):
        raise UsageError(other_format(labels_path))
    try:
        labels = np.load(labels_path, allow_pickle=False).ravel()
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"cannot read the labels {labels_path}: {error}") from None
    # A last, partial batch was never written, so its labels are left over.
    if len(labels) < images.count:
        raise UsageError(
            f"{folder} holds {images.count:,} images, but {labels_path} {len(labels):,} labels."
        )
    if surplus := len(labels) - images.count:
        notes.append(f"the last {surplus:,} of {labels_path.name} have no images")
    _refuse_gaps(files, a_batch_short=len(labels) - images.count >= first.shape[-1])
    return {
        "images": Images(images, "CHWN"),
        "labels": InMemory("labels", labels[: images.count], [stamp]),
    }


def _refuse_gaps(files: list[Path], a_batch_short: bool) -> None:
    """Labels go by position, so after a missing file every one would be wrong."""
    numbers = [tuple(map(int, re.findall(r"[0-9]+", file.stem))) for file in files]
    if len({len(own) for own in numbers}) > 1:
        raise UsageError(f"the batches in {files[0].parent} are not all numbered the same way.")
    # Numbers may start from 1, unless the labels show that a batch 0 is missing.
    axes = [
        range(0 if a_batch_short and min(axis) == 1 < max(axis) else min(axis), max(axis) + 1)
        for axis in zip(*numbers, strict=True)
    ]
    if len(files) > 1 and any(axis.start > 1 and len(axis) > 1 for axis in axes):
        raise UsageError(f"batches are missing before {files[0]}, so the labels would not match.")
    for file, found, expected in zip(files, numbers, itertools.product(*axes), strict=False):
        if found != expected:
            raise UsageError(f"a batch is missing before {file}, so the labels would not match.")


def _describe(path: Path) -> _Batch:
    stamp = Stamp.of(path)
    with open_file(path) as file:
        images = _images_in(file)
        # With no chunks given, a file is one block, however hickle stored it.
        return _Batch(path.absolute(), "", images.shape, images.dtype, None, stamps=(stamp,))


def _images_in(file: h5py.File) -> h5py.Dataset:
    for name in ("data", "data_0"):  # hickle 1, 4 and 5; hickle 2 and 3
        if isinstance(images := file.get(name), h5py.Dataset) and images.ndim == 4:
            if missing := missing_part(images, []):
                raise UsageError(f"{name} in {file.filename} {missing}")
            return images
    raise UsageError(f"{file.filename} holds no (channel, height, width, sample) array.")
