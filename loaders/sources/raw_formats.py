"""IDX, CIFAR, NumPy and MATLAB 5 files, as arrays that lie at an offset in a file."""

import gzip
import math
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from bspmpi import plugins
from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Array, Dataset, Piece, Split
from bspmpi.loaders.sources import HDF5_SUFFIXES, files_under, theano
from bspmpi.loaders.sources.conventions import fields_of
from bspmpi.loaders.sources.hdf5 import LFS_POINTER, head_of, other_format
from bspmpi.loaders.sources.splits import Catalogue, gather

_IDX_NAME = re.compile(
    r".*idx\d[-_.]?(ubyte|byte|short|int|float|double)(\.gz)?|.*\.idx(\.gz)?", re.IGNORECASE
)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_CIFAR_10, _CIFAR_100 = r"(data_batch_\d+|test_batch)\.bin", r"(train|test)\.bin"
_CIFAR_IMAGE = (3, 32, 32)


@dataclass(frozen=True)
class _Mapped(Piece):
    file: Path  # `path`, or an unpacked copy of it
    offset: int
    strides: tuple[int, ...] | None = None
    order: Any = "C"

    def read(self, start: int, stop: int, axis: int) -> Array:
        # Mapped anew each time, so that the pages read do not pile up in this process.
        memory = np.memmap(self.file, mode="r")
        whole: Array = np.ndarray(
            self.shape, self.dtype, memory, self.offset, self.strides, self.order
        )
        return np.array(whole[start:stop] if axis == 0 else whole[..., start:stop])


def open_raw(path: Path, scratch: Path) -> Dataset | None:
    """None if it is in none of these formats. Compressed files are unpacked into `scratch`."""
    if plugins.names_a_file(str(path)):
        return None
    # A file of an IDX or CIFAR set stands for the set.
    files = sorted((path if path.is_dir() else path.parent).glob("[!.]*"), key=names.naturally)

    def matching(pattern: Any) -> list[Path]:
        found = [file for file in files if re.fullmatch(pattern, file.name) and file.is_file()]
        return _with_data(found) if path.is_dir() or path in found else []

    try:
        if path.is_dir() and (archives := matching(r"(?i).*\.npz")):
            return gather(str(path), [_npz(file, scratch) for file in archives], path)
        if idx := matching(_IDX_NAME):
            plain = [file for file in idx if file.with_suffix("") not in idx or not file.suffix]
            pieces = [_idx(file, scratch) for file in plain]
            return gather(str(path), [Catalogue(path, pieces)])
        if batches := matching(_CIFAR_10):
            return _cifar(path, batches, 1, "batches.meta.txt")
        if batches := matching(_CIFAR_100):
            return _cifar(path, batches, 2, "fine_label_names.txt")
        if arrays := _array_files(path):
            return gather(str(path), [_reader_for(x)(x, scratch) for x in arrays], path)
    except (EOFError, zlib.error, zipfile.BadZipFile, gzip.BadGzipFile, struct.error) as error:
        raise UsageError(f"{path} is damaged or cut short: {error}") from None
    if matching(r"data_batch_1|train") and matching(r"batches\.meta|meta"):
        raise UsageError(f"{path} is CIFAR's Python version, a pickle. Get the binary version.")
    return None


def _with_data(files: list[Path]) -> list[Path]:
    for file in files:
        if head_of(file).startswith(LFS_POINTER):
            raise UsageError(other_format(file))
    return files


def _array_files(path: Path) -> list[Path]:
    """NumPy's and MATLAB 5's. Beside HDF5 files or .hkl batches, they are not the data."""
    if theano.batch_folders(path):
        return []
    files = files_under(path, (*HDF5_SUFFIXES, ".npy", ".npz"))
    for file in files:
        if file.suffix.lower() not in (".npy", ".npz") and not _is_matlab_5(file):
            return []
    return _with_data(files)


def _is_matlab_5(path: Path) -> bool:
    return head_of(path).startswith(b"MATLAB 5")


def _reader_for(path: Path) -> Callable[[Path, Path], Catalogue]:
    return {".npy": _npy, ".npz": _npz}.get(path.suffix.lower(), _matlab_5)


def _unpacked(stream: IO[bytes] | gzip.GzipFile, scratch: Path) -> Path:
    with stream, tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        shutil.copyfileobj(stream, copy)
    return Path(copy.name)


def _npz(path: Path, scratch: Path) -> Catalogue:
    pieces: list[Piece] = []
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            file = _unpacked(archive.open(member), scratch)
            pieces += _npy_pieces(path, member.removesuffix(".npy"), file)
    return Catalogue(path, pieces)


def _npy(path: Path, _scratch: Path) -> Catalogue:
    """The array is named by its file, less any shard's number, or else by its folder."""
    name = re.sub(r"[-_. ]*[0-9]+$", "", names.SHARD_OF.sub("0", path.stem))
    return Catalogue(path, _npy_pieces(path, name or path.absolute().parent.name, path))


def _npy_pieces(path: Path, name: str, file: Path) -> list[Piece]:
    try:
        array = np.lib.format.open_memmap(file, mode="r")  # It never unpickles.
    except ValueError:
        raise UsageError(f"{name} in {path} is pickled or damaged, so it is not read.") from None
    order = "C" if array.flags.c_contiguous else "F"
    piece = _Mapped(path, name, array.shape, array.dtype, None, file, array.offset, None, order)
    return list(fields_of(piece)) if array.ndim else []


def _matlab_5(path: Path, scratch: Path) -> Catalogue:
    """SciPy gives the axes in the order that MATLAB shows."""
    from scipy.io import loadmat, matlab  # It is slow to import.

    try:
        variables = loadmat(path, appendmat=False)
    except (OSError, TypeError, ValueError, IndexError, matlab.MatReadError) as error:
        raise UsageError(f"{path} is damaged or cut short: {error}") from None
    pieces, unused = [], []
    for name, array in variables.items():
        if isinstance(array, np.ndarray) and array.dtype.kind in "biufc" and array.size > 1:
            with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
                np.save(copy, array)
            pieces += _npy_pieces(path, name, Path(copy.name))
        elif not name.startswith("__"):
            unused.append(name)
    if not pieces:
        raise UsageError(
            f"{path} holds no arrays of numbers outside cells, structs and sparse matrices. Save "
            "each array as a full variable of its own."
        )
    return Catalogue(path, pieces, unused=unused)


def _idx(path: Path, scratch: Path) -> Piece:
    file = _unpacked(gzip.GzipFile(path), scratch) if path.suffix == ".gz" else path
    with file.open("rb") as stream:
        zeros, code, axes = struct.unpack(">HBB", stream.read(4))
        if zeros or code not in _IDX_TYPES:
            raise UsageError(f"{path} is not an IDX file.")
        shape, offset = struct.unpack(f">{axes}I", stream.read(4 * axes)), stream.tell()
    dtype = np.dtype(_IDX_TYPES[code])
    if file.stat().st_size < offset + math.prod(shape) * dtype.itemsize:
        raise UsageError(f"{path} is cut short. Copy or download it again.")
    name = f"{names.split_in(path.name) or 'train'}/{'images' if axes > 2 else 'labels'}"
    return _Mapped(path, name, shape, dtype, None, file, offset)


def _cifar(path: Path, files: list[Path], label_bytes: int, names_file: str) -> Dataset:
    """A record is the label, in CIFAR-100 after a coarser one, and then the image's planes."""
    record, byte = label_bytes + math.prod(_CIFAR_IMAGE), np.dtype("u1")
    catalogues = []
    for file in files:
        count, rest = divmod(file.stat().st_size, record)
        if rest or not count:
            raise UsageError(
                f"{file} is cut short: it is no whole number of {record}-byte records."
            )
        strides = (record, 32 * 32, 32, 1)
        images = _Mapped(
            file, "images", (count, *_CIFAR_IMAGE), byte, None, file, label_bytes, strides
        )
        labels = _Mapped(file, "labels", (count,), byte, None, file, label_bytes - 1, (record,))
        catalogues.append(Catalogue(file, [images, labels]))
    listed = files[0].with_name(names_file)
    class_names = tuple(listed.read_text(encoding="utf-8").split()) if listed.exists() else ()
    dataset = gather(str(path), catalogues)
    splits = {name: Split(split.arrays, class_names) for name, split in dataset.splits.items()}
    return replace(dataset, splits=splits, flip=True)
