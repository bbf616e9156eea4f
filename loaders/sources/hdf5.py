"""Arrays in HDF5 files. Plain and gzip storage is read past the library, which is much faster."""

import functools
import importlib
import io
import itertools
import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np
from h5py import h5s, h5t, h5z

from bspmpi.errors import UsageError
from bspmpi.loaders.dataset import Array, Piece
from bspmpi.loaders.sources.splits import ATTRIBUTES, Catalogue

MOST_ARRAYS = 1000
_OPEN_FILES = 128
_OTHER_FORMATS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    b"PK": "is a zip or .npz file. Convert it with: python -m bspmpi.data prepare",
}


def open_file(path: Path) -> h5py.File:
    try:
        with path.open("rb") as file:
            head = file.read(32)
        if h5py.is_hdf5(path):
            # HDF5 would lock even to read, which fails on some cluster file systems.
            return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "truncated" in str(error):
            raise UsageError(f"{path} is cut short. Copy or download it again.") from None
        raise UsageError(f"cannot open {path}: {error}") from None
    known = (text for start, text in _OTHER_FORMATS.items() if head.startswith(start))
    raise UsageError(f"{path} {next(known, 'is not an HDF5 file') if head else 'is empty'}.")


def catalogue(path: Path) -> Catalogue:
    with open_file(path) as file:
        try:
            found = list(itertools.islice(_datasets(file, "", {file.id}), MOST_ARRAYS + 1))
            if len(found) > MOST_ARRAYS:
                raise UsageError(
                    f"{path} holds over {MOST_ARRAYS:,} arrays. Store samples along the first "
                    "axis of a few arrays, or read it with your own --data file.py:function."
                )
            pieces: list[Piece] = [HdfPiece.of(path, *entry) for entry in found]
        except (OSError, KeyError, RuntimeError) as error:
            raise UsageError(f"{path} is damaged: {error}") from None
        facts = {name: file.attrs[name] for name in ATTRIBUTES if name in file.attrs}
    return Catalogue(path, pieces, facts)


def _datasets(group: h5py.Group, prefix: str, seen: set[Any]) -> Iterator[tuple[str, Any]]:
    """Unlike `visititems`, this follows links."""
    for name in group:
        item = group[name]
        if isinstance(item, h5py.Dataset) and item.shape:
            yield f"{prefix}/{name}", item
        elif isinstance(item, h5py.Group) and item.id not in seen and not name.startswith("#"):
            yield from _datasets(item, f"{prefix}/{name}", {*seen, item.id})


@dataclass(frozen=True)
class HdfPiece(Piece):
    @classmethod
    def of(cls, path: Path, name: str, dataset: h5py.Dataset) -> "HdfPiece":
        for source in dataset.virtual_sources() if dataset.is_virtual else ():
            # HDF5 would read zeros in its place.
            places = (Path(source.file_name), Path(dataset.file.filename).parent / source.file_name)
            if "%" not in source.file_name and not any(place.exists() for place in places):
                raise UsageError(f"{name} in {path} draws on {source.file_name}, which is missing.")
        return cls(path.absolute(), name, dataset.shape, dataset.dtype, dataset.chunks)

    def read(self, start: int, stop: int, axis: int) -> Array:
        return _reader(self).read(start, stop, axis)

    def is_all_written(self) -> bool:
        with open_file(self.path) as file:
            dataset = self.dataset_in(file)
            if not dataset.chunks:
                return bool(dataset.is_virtual or dataset.id.get_storage_size() or not dataset.size)
            needed = math.prod(-(-n // k) for n, k in zip(self.shape, dataset.chunks, strict=True))
            return bool(dataset.id.get_num_chunks() >= needed)

    def dataset_in(self, file: h5py.File) -> h5py.Dataset:
        return file[self.name]


class _Reader:
    def __init__(self, piece: HdfPiece) -> None:
        self._dataset = dataset = piece.dataset_in(open_file(piece.path))
        self._shape, self._dtype, self._chunks = dataset.shape, dataset.dtype, dataset.chunks
        if (self._shape, self._dtype) != (piece.shape, piece.dtype):
            raise OSError(f"it is {self._shape} {self._dtype}, not {piece.shape} {piece.dtype}")
        self._filters = _filters(dataset, piece.path)
        self._memory_type = h5t.py_create(self._dtype)
        self._offset = None
        if self._dtype.kind in "biufc" and dataset.id.get_storage_size() == dataset.nbytes:
            self._offset = dataset.id.get_offset()
            self._file = io.FileIO(dataset.file.filename)

    def read(self, start: int, stop: int, axis: int) -> Array:
        corner, extent = [0] * len(self._shape), list(self._shape)
        corner[axis], extent[axis] = start, stop - start
        origin, shape = tuple(corner), tuple(extent)
        if self._offset is not None and shape[1:] == self._shape[1:]:
            return self._read_rows(origin[0], shape)
        if self._filters[-1:] == [h5z.FILTER_DEFLATE] and self._dtype.kind in "biufc":
            # What is unusual or damaged is left to HDF5, which reads it or says what is wrong.
            with suppress(deflate.DeflateError, OSError, RuntimeError, ValueError):
                return self._inflate(origin, shape)
        # h5py's indexing would add a tenth to the time that a JPEG takes.
        values, selection = np.zeros(shape, self._dtype), self._dataset.id.get_space()
        selection.select_hyperslab(origin, shape)
        self._dataset.id.read(h5s.create_simple(shape), selection, values, self._memory_type)
        return values

    def _read_rows(self, first: int, shape: tuple[int, ...]) -> Array:
        # Not a memory map: a file that shrinks or a server that drops would give SIGBUS.
        assert self._offset is not None
        values = np.empty(shape, self._dtype)
        position = self._offset + first * math.prod(shape[1:]) * values.itemsize
        unread = values.reshape(-1).view(np.uint8).data
        while unread:
            if not (count := os.preadv(self._file.fileno(), [unread], position)):
                raise OSError("the file is cut short")
            unread, position = unread[count:], position + count
        return values

    def _inflate(self, origin: tuple[int, ...], shape: tuple[int, ...]) -> Array:
        """With libdeflate, which is twice as fast as zlib. The origin is a chunk's."""
        chunks, width = self._chunks, self._dtype.itemsize
        if self._filters[:-1] not in ([], [h5z.FILTER_SHUFFLE]) or any(
            map(operator.mod, origin, chunks)
        ):
            raise ValueError
        values = np.empty(shape, self._dtype)
        for corner in itertools.product(*map(range, itertools.repeat(0), shape, chunks)):
            place = tuple(map(operator.add, origin, corner))
            skipped, packed = self._dataset.id.read_direct_chunk(place)
            if skipped:
                raise ValueError
            raw = np.frombuffer(deflate.zlib_decompress(packed, math.prod(chunks) * width), "u1")
            if len(self._filters) == 2 and width > 1:
                raw = raw.reshape(width, -1).T.ravel()
            chunk: Array = raw.view(self._dtype).reshape(chunks)
            if chunks == shape:
                return chunk
            target = values[tuple(slice(at, at + n) for at, n in zip(corner, chunks, strict=True))]
            target[...] = chunk[tuple(map(slice, target.shape))]
        return values


_reader = functools.lru_cache(_OPEN_FILES)(_Reader)


def _filters(dataset: h5py.Dataset, path: Path) -> list[int]:
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index) for index in range(properties.get_nfilters())]
    for code, _, _, name in filters:
        if not h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5z.filter_avail(code):
            raise UsageError(
                f"{dataset.name} in {path} needs the HDF5 filter {code} "
                f"({name.decode(errors='replace').split(';')[0]}). Run `pip install hdf5plugin`."
            )
    return [code for code, *_ in filters]
