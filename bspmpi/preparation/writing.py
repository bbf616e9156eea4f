"""Writes a collection as a native HDF5 file, or as Theano-MPI's folder of hickle batches."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array
from bspmpi.loaders.sources.splits import FLIP, SHORT_SIDE
from bspmpi.loaders.sources.theano import CLASS_NAMES, NO_FLIP
from bspmpi.preparation.converting import Converter
from bspmpi.preparation.samples import Collection, Part

_WRITE_BYTES = 16 << 20


def write_native(path: Path, collection: Collection, converter: Converter) -> None:
    # Through a Python file, a full disk is an ordinary OSError.
    with path.open("w+b") as raw, h5py.File(raw, "w") as file:
        if collection.class_names:
            names = [name.encode(errors="backslashreplace") for name in collection.class_names]
            file["class_names"] = np.array(names, h5py.string_dtype())
            file.attrs[FLIP] = collection.flip
            if converter.jpeg and converter.size:
                file.attrs[SHORT_SIDE] = converter.size
        for split, part in collection.parts.items():
            for name, column in part.columns.items():
                where, count = f"{split}/{name}", len(part.rows)
                if not collection.class_names or name != "images":
                    step = max(1, _WRITE_BYTES // max(column.sample_bytes, 1))
                    groups = (column.take(part.rows[k : k + step]) for k in range(0, count, step))
                    _fill(file, where, count, groups)
                elif converter.jpeg:
                    dataset = file.create_dataset(where, (count,), h5py.vlen_dtype(np.uint8))
                    for row, content in enumerate(converter.each(column, part.rows, split)):
                        dataset[row] = content
                else:
                    _fill(file, where, count, _stacks(part, converter, split))


def write_hkl(folder: Path, collection: Collection, converter: Converter, batch: int) -> None:
    import hickle  # It is slow to import.

    (folder / "labels").mkdir(parents=True)
    (folder / "misc").mkdir()
    listed = "".join(f"{name}\n" for name in collection.class_names)
    (folder / CLASS_NAMES).write_text(listed, "utf-8", "backslashreplace")
    if not collection.flip:
        (folder / NO_FLIP).touch()
    for split, part in collection.parts.items():
        np.save(folder / f"labels/{split}_labels.npy", part.columns["labels"].take(part.rows))
        batches = folder / f"{split}_hkl_{batch}b"
        batches.mkdir()
        total = np.zeros(())
        for number, images in enumerate(_stacks(part, converter, split, batch)):
            planes = np.ascontiguousarray(images.transpose(3, 1, 2, 0))
            hickle.dump(planes, str(batches / f"{number:04}.hkl"))
            total = total + planes.sum(axis=3)
        if split == "train":
            np.save(folder / "misc/img_mean.npy", (total / len(part.rows)).astype(np.float32))


def is_earlier_hkl(folder: Path) -> bool:
    """Whether it holds nothing that `write_hkl` would not have written."""
    ours = r"labels/(train|val)_labels\.npy|misc/img_mean\.npy|(train|val)_hkl_\d+b/\d+\.hkl"
    files = (str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())
    return all(name in (CLASS_NAMES, NO_FLIP) or re.fullmatch(ours, name) for name in files)


def _stacks(part: Part, converter: Converter, title: str, length: int = 0) -> Iterator[Array]:
    images = converter.each(part.columns["images"], part.rows, title)
    shape = None
    for first in images:
        shape = shape or first.shape
        group = [
            first,
            *itertools.islice(images, max(length or _WRITE_BYTES // first.nbytes, 1) - 1),
        ]
        if any(image.shape != shape for image in group):
            raise UsageError("the images' sizes differ. Pass --size N, or --jpeg.")
        yield np.stack(group)


def _fill(file: h5py.File, name: str, count: int, groups: Iterator[Array]) -> None:
    """Contiguous and uncompressed, so that the loader can read any sample alone."""
    start = 0
    for group in groups:
        if not start:
            dataset = file.create_dataset(name, (count, *group.shape[1:]), group.dtype)
        dataset[start : start + len(group)] = group
        start += len(group)
