"""Arrays in HDF5 files. Plain and gzip storage is read past the library, which is much faster."""

import functools
import glob
import importlib
import io
import itertools
import math
import operator
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np
from h5py import h5l, h5s, h5t, h5z

from bspmpi.errors import UsageError
from bspmpi.loaders import names
from bspmpi.loaders.dataset import Array, Piece, Shape, Stamp
from bspmpi.loaders.sources import conventions
from bspmpi.loaders.sources.splits import ATTRIBUTES, Catalogue

MOST_ARRAYS = 1000
LFS_POINTER = b"version https://git-lfs"
_OPEN_FILES = 128
_MOST_CHUNKS_IN_A_FILE, _MOST_CHUNKS_LISTED = 1 << 16, 1 << 22
_DEEPEST_VIRTUAL, _SPARE_FILES = 8, 64
_OWN_FILTERS = ((), (h5z.FILTER_DEFLATE,), (h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE))

_PREPARE = "Convert it with: python -m bspmpi.data prepare {path} OUT.h5"
_SAVE = (
    "which bspmpi does not read. Load it in Python, save its inputs and labels with "
    "numpy.savez('data.npz', x=inputs, y=labels), and run: python -m bspmpi.data prepare "
    "data.npz OUT.h5"
)
_OTHER_FORMATS = {
    LFS_POINTER: "is a Git LFS pointer, not the data. Run `git lfs pull`.",
    b"PK": f"is a zip or .npz file. Unpack a zip file first. {_PREPARE}",
    b"\x93NUMPY": f"is a .npy file. {_PREPARE}. If its labels lie beside it, give their folder.",
    b"MATLAB 5": f"is a MATLAB 5 file, not HDF5 as version 7.3 is. {_PREPARE}",
    b"CDF": "is a NetCDF 3 file, not HDF5. Convert it with: nccopy -k nc4 {path} OUT.nc",
    b"PAR1": f"is a Parquet table, {_SAVE}",
    b"ARROW1": f"is an Arrow table, {_SAVE}",
}


def head_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise UsageError(f"cannot open {path}: {error}") from None


def other_format(path: Path) -> str | None:
    """A message that says what a file is and what to do, if it is of a known kind but not HDF5."""
    head = head_of(path)
    for start, text in _OTHER_FORMATS.items():
        if head.startswith(start):
            return f"{path} {text.format(path=path)}"
    if {".csv", ".tsv"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        return f"{path} is a CSV table, {_SAVE}"
    return None


def open_file(path: Path) -> h5py.File:
    try:
        # HDF5 would lock even to read, which fails on some cluster file systems.
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if not head_of(path):
            raise UsageError(f"{path} is empty.") from None
        if "truncated" in str(error):
            raise UsageError(f"{path} is cut short. Copy or download it again.") from None
        if h5py.is_hdf5(path):
            raise UsageError(f"cannot open {path}: {error}") from None
    raise UsageError(other_format(path) or f"{path} is not an HDF5 file.")


def catalogue(path: Path) -> Catalogue:
    """All that is needed to check and to read the file's arrays, so that it is opened once."""
    stamp = Stamp.of(path)  # First, so that a change during what follows is noticed too.
    with open_file(path) as file:
        try:
            walk = _Walk()
            found = list(itertools.islice(walk.datasets(file, b"", set()), MOST_ARRAYS + 1))
            if len(found) > MOST_ARRAYS:
                raise UsageError(
                    f"{path} holds over {MOST_ARRAYS:,} arrays. Store samples along the first "
                    "axis of a few arrays, or read it with your own --data file.py:function."
                )
            by_matlab = bool(file.userblock_size) and head_of(path).startswith(b"MATLAB 7.3")
            pieces: list[Piece] = []
            for key, dataset in found:
                if not conventions.is_axis(dataset):
                    piece = HdfPiece.of(stamp, key, dataset, by_matlab)
                    pieces += conventions.fields_of(conventions.unpacked(piece, dataset.attrs))
            linked = {*walk.linked, *(Path(x.path) for piece in pieces for x in piece.stamps)}
            pieces, unused = conventions.in_fuel_splits(path, file, pieces)
            facts = {name: file.attrs[name] for name in ATTRIBUTES if name in file.attrs}
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"{path} is damaged: {error}") from None
    return Catalogue(path, pieces, facts, unused, linked)


class _Walk:
    """Follows links, unlike `visititems`, but enters a group just once for each split."""

    def __init__(self) -> None:
        self.linked: set[Path] = set()
        self._entered: set[tuple[Any, str | None]] = set()

    def datasets(
        self, group: h5py.Group, prefix: bytes, above: set[Any]
    ) -> Iterator[tuple[bytes, h5py.Dataset]]:
        links, above = group.id.links, {*above, group.id}
        kinds = {name: links.get_info(name).type for name in group.id}
        # Hard links come first, so that a group goes by its own name.
        for name in sorted(kinds, key=lambda name: kinds[name] != h5l.TYPE_HARD):
            key, item = prefix + b"/" + name, _followed(group, name, kinds[name])
            if kinds[name] == h5l.TYPE_EXTERNAL:
                self.linked.update(_found_from(group, os.fsdecode(links.get_val(name)[0])))
            if isinstance(item, h5py.Dataset) and item.shape:
                yield key, item
            # MATLAB and PyTables keep their own records in such groups.
            elif isinstance(item, h5py.Group) and not name.startswith((b"#", b"_i_")):
                visit = item.id, names.without_split(_shown(key))[0]
                if item.id not in above and visit not in self._entered:
                    self._entered.add(visit)
                    yield from self.datasets(item, key, above)


def _followed(group: h5py.Group, name: bytes, kind: int) -> Any:
    try:
        return group[name]
    except KeyError:
        if kind == h5l.TYPE_HARD:
            raise
    target = group.id.links.get_val(name)
    place = b" in ".join(target[::-1]) if kind == h5l.TYPE_EXTERNAL else target
    raise UsageError(
        f"{_shown(name)} in {_home(group)} is a link to {_shown(place)}, which cannot be opened. "
        "Put that back, or delete the link."
    )


def _shown(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _home(item: h5py.Group | h5py.Dataset) -> Path:
    """The file that holds it, which a link may have led to."""
    return Path(os.fsdecode(h5py.h5f.get_name(item.id))).absolute()


def _found_from(item: h5py.Group | h5py.Dataset, name: str) -> list[Path]:
    """The file that HDF5 takes a name in that item's file for, if there is one."""
    home, path = _home(item), Path(name)
    if name == ".":
        return [home]
    bare = Path(path.name) if path.is_absolute() else path
    places = (home.parent / path, home.parent / bare, bare, home.resolve().parent / bare)
    return [place for place in places if place.is_file()][:1]


def missing_part(dataset: h5py.Dataset, stamps: list[Stamp], depth: int = 0) -> str | None:
    """What HDF5 would make up zeros for. The other files that it draws on are added to `stamps`."""
    if dataset.is_virtual:
        return _missing_source(dataset, stamps, depth)
    stamps += (Stamp.of(name) for name, *_ in dataset.external or ())
    if chunks := dataset.chunks:
        complete = dataset.id.get_num_chunks() >= math.prod(_grid(dataset.shape, chunks))
    else:
        complete = dataset.id.get_storage_size() or not dataset.size
    if complete:
        return None
    return (
        "was never written, in whole or in part. Finish writing it. If the rest is meant to be "
        "the fill value, write that too: array[...] = array[...]"
    )


def _missing_source(dataset: h5py.Dataset, stamps: list[Stamp], depth: int) -> str | None:
    if depth > _DEEPEST_VIRTUAL:
        return "draws on itself. Correct the virtual data set."
    plist, mapped = dataset.id.get_create_plist(), 0
    wanted: dict[tuple[str, str], list[tuple[h5s.SpaceID, int]]] = {}
    for index in range(plist.get_virtual_count()):
        name, key = plist.get_virtual_filename(index), plist.get_virtual_dsetname(index)
        place = plist.get_virtual_vspace(index)
        count = None if _is_unlimited(place) else place.get_select_npoints()
        mapped += dataset.size if count is None else count
        if "%b" in name + key:  # A pattern: HDF5 ends the array where the sources end.
            pattern = glob.escape(name).replace("%b", "*")
            found = glob.glob(pattern, root_dir=_home(dataset).parent)  # noqa: PTH207
            stamps += (Stamp.of(_home(dataset).parent / x) for x in found)
            continue
        selections = wanted.setdefault((name.replace("%%", "%"), key), [])
        if count:
            selections.append((plist.get_virtual_srcspace(index), count))

    faults = []
    for (name, key), selections in wanted.items():
        if not (paths := _found_from(dataset, name)):
            faults.append(f"draws on {name}, which is missing. Put it back.")
            continue
        stamps.append(Stamp.of(paths[0]))
        try:
            with open_file(paths[0]) as file:
                fault = _lacking_in(file.get(key), selections, stamps, depth)
        except UsageError as error:
            fault = f"cannot be read: {error}"
        if fault:
            faults.append(f"draws on {key} in {paths[0]}, which {fault}")
    if mapped < dataset.size:
        faults.append("is a virtual data set, and part of it has no source. Map all its rows.")
    # HDF5 keeps every source open, and reads zeros in place of one that it cannot open.
    files, (limit, _) = len(set(stamps)), resource.getrlimit(resource.RLIMIT_NOFILE)
    if files + _SPARE_FILES > limit:
        faults.append(
            f"draws on {files:,} files, too many for the limit of {limit:,} open files. Raise it "
            "with `ulimit -n`, or pass those files as --data."
        )
    return next(iter(faults), None)


def _lacking_in(
    source: Any, selections: list[tuple[h5s.SpaceID, int]], stamps: list[Stamp], depth: int
) -> str | None:
    if not isinstance(source, h5py.Dataset):
        return "is missing. Put it back."
    stamps.append(Stamp.of(_home(source)))
    if not all(_holds(source, *selection) for selection in selections):
        return f"is {source.shape}, not the shape that was mapped. Map it again."
    return missing_part(source, stamps, depth + 1)


def _is_unlimited(space: h5s.SpaceID) -> bool:
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5s.UNLIMITED in part for part in space.get_regular_hyperslab())


def _holds(source: h5py.Dataset, selection: h5s.SpaceID, count: int) -> bool:
    if selection.get_select_type() == h5s.SEL_ALL:
        return bool(source.size == count)
    last = selection.get_select_bounds()[1]
    return len(last) == source.ndim and all(map(operator.lt, last, source.shape))


def _grid(shape: Shape, chunks: Shape) -> Shape:
    return tuple(-(-length // chunk) for length, chunk in zip(shape, chunks, strict=True))


@dataclass(frozen=True)
class HdfPiece(Piece):
    key: bytes = b""  # its name, which need not be UTF-8
    home: str = ""  # the file that its bytes are in
    offset: int | None = None  # of its bytes, if they can be read as they lie
    filters: tuple[int, ...] | None = None  # of its chunks, if they can be unpacked here

    @classmethod
    def of(cls, stamp: Stamp, key: bytes, dataset: h5py.Dataset, by_matlab: bool) -> "HdfPiece":
        path, name, home = Path(stamp.path), _shown(key), str(_home(dataset))
        stamps = [stamp] if home == stamp.path else [stamp, Stamp.of(home)]
        missing = missing_part(dataset, stamps)
        dtype, chunks, offset = dataset.dtype, dataset.chunks, None
        plain = dtype.kind in "biufc" and dataset.id.get_type() == h5t.py_create(dtype, True)
        if plain and not chunks and dataset.id.get_storage_size() == dataset.nbytes:
            offset = dataset.id.get_offset()
        filters = tuple(_filters(dataset)) if plain and chunks else None
        return cls(
            path,
            name,
            dataset.shape,
            dtype,
            chunks,
            key,
            home,
            offset,
            filters if filters in _OWN_FILTERS else None,
            stamps=tuple(dict.fromkeys(stamps)),
            fault=missing and f"{name} in {path} {missing}",
            from_matlab=by_matlab or "MATLAB_class" in dataset.attrs,
        )

    def read(self, start: int, stop: int, axis: int) -> Array:
        corner, extent = [0] * len(self.shape), list(self.shape)
        corner[axis], extent[axis] = start, stop - start
        origin, shape = tuple(corner), tuple(extent)
        if self.offset is not None and shape[1:] == self.shape[1:]:
            values = np.empty(shape, self.dtype)
            self._fill(values, self.offset + origin[0] * math.prod(shape[1:]) * values.itemsize)
            return values
        if self.filters is not None:
            # What is unusual or damaged is left to HDF5, which reads it or says what is wrong.
            with suppress(deflate.DeflateError, OSError, RuntimeError, ValueError):
                return self._read_chunks(origin, shape)
        # h5py's indexing would add a tenth to the time that a JPEG takes.
        dataset, memory_type = _reader(self)
        values, selection = np.zeros(shape, self.dtype), dataset.get_space()
        selection.select_hyperslab(origin, shape)
        dataset.read(h5s.create_simple(shape), selection, values, memory_type)
        return values

    def dataset_in(self, file: h5py.File) -> h5py.Dataset:
        return file[self.key]

    def _fill(self, values: Array, position: int) -> None:
        # Not a memory map: a file that shrinks or a server that drops would give SIGBUS.
        file, unread = _plain_file(self.home, self.stamps[0]), values.reshape(-1).view("u1").data
        while unread:
            if not (count := os.preadv(file.fileno(), [unread], position)):
                raise OSError("the file is cut short")
            unread, position = unread[count:], position + count

    def _read_chunks(self, origin: Shape, shape: Shape) -> Array:
        chunks = self.chunks
        assert chunks
        if any(map(operator.mod, origin, chunks)):
            raise ValueError
        if chunks == shape:
            return self._chunk(origin)
        values = np.empty(shape, self.dtype)
        for corner in itertools.product(*map(range, itertools.repeat(0), shape, chunks)):
            target = values[tuple(slice(at, at + n) for at, n in zip(corner, chunks, strict=True))]
            chunk = self._chunk(tuple(map(operator.add, origin, corner)))
            target[...] = chunk[tuple(map(slice, target.shape))]
        return values

    def _chunk(self, origin: Shape) -> Array:
        """With libdeflate, which is twice as fast as zlib."""
        assert self.chunks
        if (table := _chunk_table(self)) is None:
            skipped, content = _reader(self)[0].read_direct_chunk(origin)
            raw = np.frombuffer(content, "u1")
        else:
            position, length = table[tuple(map(operator.floordiv, origin, self.chunks))].tolist()
            skipped, raw = not length, np.empty(length, "u1")
            self._fill(raw, position)
        if skipped:
            raise ValueError
        width = self.dtype.itemsize
        if self.filters:
            raw = np.frombuffer(deflate.zlib_decompress(raw, math.prod(self.chunks) * width), "u1")
        if h5z.FILTER_SHUFFLE in (self.filters or ()) and width > 1:
            raw = raw.reshape(width, -1).T.ravel()
        return raw.view(self.dtype).reshape(self.chunks)


@functools.lru_cache(_OPEN_FILES)
def _plain_file(path: str, _as_of: Stamp) -> io.FileIO:
    return io.FileIO(path)


@functools.lru_cache(_OPEN_FILES)
def _reader(piece: HdfPiece) -> tuple[h5py.h5d.DatasetID, h5t.TypeID]:
    dataset = _opened(piece, open_file(piece.path))
    for code, name in _filters(dataset).items():
        if not h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5z.filter_avail(code):
            raise UsageError(
                f"{dataset.name} in {piece.path} needs the HDF5 filter {code} "
                f"({name.decode(errors='replace').split(';')[0]}). Run `pip install hdf5plugin`."
            )
    stored = dataset.id.get_type()
    # PyTables writes booleans as bit fields, which HDF5 does not convert to integers.
    if stored.detect_class(h5t.BITFIELD) and not piece.dtype.hasobject:
        return dataset.id, stored
    return dataset.id, h5t.py_create(piece.dtype)


@functools.cache
def _chunk_table(piece: HdfPiece) -> Array | None:
    """Each chunk's position and length, so that a shard need not be opened again for a sample."""
    assert piece.chunks
    chunks, grid = piece.chunks, _grid(piece.shape, piece.chunks)
    count, tables = math.prod(grid), _chunk_table.cache_info().currsize
    if count > _MOST_CHUNKS_IN_A_FILE or count * tables > _MOST_CHUNKS_LISTED:
        return None
    table = np.zeros((*grid, 2), np.int64)

    def note(chunk: Any) -> None:
        if not chunk.filter_mask:
            place = tuple(map(operator.floordiv, chunk.chunk_offset, chunks))
            table[place] = chunk.byte_offset, chunk.size

    with open_file(piece.path) as file:
        dataset = _opened(piece, file)
        # Releases of HDF5 differ on whether these positions count a user block.
        if dataset.file.userblock_size or not hasattr(dataset.id, "chunk_iter"):
            return None
        dataset.id.chunk_iter(note)
    return table


def _opened(piece: HdfPiece, file: h5py.File) -> h5py.Dataset:
    for stamp in piece.stamps:
        stamp.check()
    dataset = piece.dataset_in(file)
    if (dataset.shape, dataset.dtype) != (piece.shape, piece.dtype):
        raise OSError(f"it is {dataset.shape} {dataset.dtype}, not {piece.shape} {piece.dtype}")
    return dataset


def _filters(dataset: h5py.Dataset) -> dict[int, bytes]:
    """Their names by their codes, in order."""
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(index) for index in range(properties.get_nfilters())]
    return {code: name for code, _, _, name in filters}
