"""A data set as it is stored: splits of named columns, with no meaning given to any.

A column only describes its array, so it can be sent to any process, which opens it on first use.
"""

import bisect
import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from bspmpi.errors import UsageError
from bspmpi.text import listed

Array = NDArray[Any]
Shape = tuple[int, ...]

WINDOW_BYTES = 512 << 20
"""How much of a column that reads in blocks is held in memory, to be shuffled."""
_SMALL_BYTES = 32 << 20
_SCAN_BYTES = 16 << 20
_MOST_BLOCKS = 1 << 17


class Stamp(NamedTuple):
    """A file as it was when the data was opened."""

    path: str
    state: tuple[int, int, int] | None

    @classmethod
    def of(cls, path: Path | str) -> "Stamp":
        return cls(str(Path(path).absolute()), _state_of(path))

    def check(self) -> None:
        if _state_of(self.path) != self.state:
            raise UsageError(
                f"{self.path} was changed, replaced or removed while it was being read. Put the "
                "data back as it was and pass --resume, or start again on the new data."
            )


def _state_of(path: Path | str) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (It runs for each file of each batch.)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


class Column(ABC):
    name: str
    count: int
    shape: Shape  # of one sample
    dtype: np.dtype[Any]
    costly = False  # whether reading any of a sample's arrays runs the user's code for them all

    @abstractmethod
    def __getitem__(self, index: int) -> Array: ...

    @abstractmethod
    def where(self, index: int) -> str:
        """A sample's place, for messages."""

    def take(self, indices: Array) -> Array:
        samples = [self[index] for index in indices.tolist()]
        for index, sample in zip(indices.tolist(), samples, strict=True):
            if sample.shape != self.shape:
                raise UsageError(f"{self.where(index)} has shape {sample.shape}, not {self.shape}.")
        return np.stack(samples)

    def scan(self) -> Iterator[Array]:
        """All the samples in order, some at a time."""
        step = max(1, min(_SCAN_BYTES // max(self.sample_bytes, 1), 256))
        for start in range(0, self.count, step):
            yield self.take(np.arange(start, min(start + step, self.count)))

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored(self) -> "Stored | None":
        """The files underneath, if it has any."""
        return None

    @property
    def origin(self) -> str:
        """Its first file, for messages."""
        return str(self.stored.pieces[0].path) if self.stored else "the data"

    @property
    def from_matlab(self) -> bool:
        """Whether its axes are stored in the reverse of the order that MATLAB shows."""
        return bool(self.stored and self.stored.pieces[0].from_matlab)

    def stamps(self, indices: Array) -> set[Stamp]:
        """Of the files that those samples come from."""
        return self.stored.stamps(indices) if self.stored else set()

    def shards(self) -> "Sequence[Column]":
        """Its parts, a file each."""
        return [self]

    def shard_lengths(self) -> dict[Path, int]:
        stored = self.stored
        return {piece.path: piece.shape[stored.axis] for piece in stored.pieces} if stored else {}

    def __str__(self) -> str:
        return f"{self.name} {(self.count, *self.shape)} {type_name(self.dtype)}"


def type_name(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "O" and not is_text(dtype):
        return "of varying length"
    return "text" if is_text(dtype) else dtype.name


def varying_type(dtype: np.dtype[Any]) -> Any:
    """What h5py's values of varying length are made of, if it is such a type."""
    return dtype.metadata.get("vlen") if dtype.metadata else None


def is_text(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "SU" or varying_type(dtype) in (str, bytes)


class InMemory(Column):
    def __init__(self, name: str, values: Array, read_from: Sequence[Stamp] = ()) -> None:
        self.name, self.values, self.dtype = name, values, values.dtype
        self._read_from = read_from
        self.count, self.shape = len(values), values.shape[1:]

    def __getitem__(self, index: int) -> Array:
        return self.values[index, ...]

    def take(self, indices: Array) -> Array:
        return self.values.take(indices, axis=0)

    def scan(self) -> Iterator[Array]:
        yield self.values

    def stamps(self, indices: Array) -> set[Stamp]:
        return set(self._read_from)

    def where(self, index: int) -> str:
        return f"sample {index} of {self.name}"


class Zeros(Column):
    """Stands in for labels that are not needed."""

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count, self.shape, self.dtype = name, count, (), np.dtype("i4")

    def __getitem__(self, index: int) -> Array:
        return np.zeros((), self.dtype)

    def where(self, index: int) -> str:
        return f"sample {index}"


class Transposed(Column):
    """Each sample with its axes reversed."""

    def __init__(self, source: Column) -> None:
        self.name, self.count, self.dtype = source.name, source.count, source.dtype
        self.source, self.shape = source, source.shape[::-1]

    def __getitem__(self, index: int) -> Array:
        return np.ascontiguousarray(self.source[index].T)

    @property
    def stored(self) -> "Stored | None":
        return self.source.stored

    def where(self, index: int) -> str:
        return self.source.where(index)


@dataclass(frozen=True)
class Piece(ABC):
    """One array in one file."""

    path: Path
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None  # None where its bytes lie in one run
    stamps: tuple[Stamp, ...] = field(default=(), kw_only=True)  # of each file that it draws on
    fault: str | None = field(default=None, kw_only=True)  # why it must not be used
    from_matlab: bool = field(default=False, kw_only=True)

    @abstractmethod
    def read(self, start: int, stop: int, axis: int) -> Array:
        """That stretch of the axis, which is the first or the last."""


class Stored(Column):
    """Pieces joined along their first or last axis. A block is the least that can be read."""

    def __init__(self, name: str, pieces: Sequence[Piece], axis: int = 0) -> None:
        self.name, self.pieces, self.axis = name, pieces, axis
        self.dtype = pieces[0].dtype
        types = {piece.dtype for piece in pieces}
        if all(dtype.kind in "biuf" for dtype in types):
            self.dtype = np.result_type(*types)
        self.shape = _without(pieces[0].shape, axis)
        self._starts = [0, *np.cumsum([piece.shape[axis] for piece in pieces]).tolist()]
        self.count = self._starts[-1]
        self._blocks: dict[int, Array] = {}
        self._keeps_blocks = False

    @property
    def stored(self) -> "Stored":
        return self

    def along_last_axis(self) -> "Stored":
        return Stored(self.name, self.pieces, axis=-1)

    def shards(self) -> Sequence[Column]:
        return [Stored(self.name, [piece], self.axis) for piece in self.pieces]

    def stamps(self, indices: Array) -> set[Stamp]:
        numbers = np.unique(np.searchsorted(self._start_array, indices, "right") - 1)
        return {stamp for number in numbers.tolist() for stamp in self.pieces[number].stamps}

    def check_pieces(self) -> None:
        first = self.pieces[0]
        for piece in self.pieces:
            if piece.fault:
                raise UsageError(piece.fault)
            alike = _family(piece.dtype) == _family(first.dtype) or self._may_be_labels
            if _without(piece.shape, self.axis) != self.shape or not alike:
                raise UsageError(
                    f"{self.name} is {first.shape} {type_name(first.dtype)} in {first.path}, but "
                    f"{piece.shape} {type_name(piece.dtype)} in {piece.path}. Shards must agree."
                )
            if piece.from_matlab != first.from_matlab:
                raise UsageError(
                    f"MATLAB wrote only one of {first.path} and {piece.path}, so their axes may "
                    "be in different orders. Write all the shards in one way."
                )

    @functools.cached_property
    def _may_be_labels(self) -> bool:
        """Labels mean the same in any type of number, whereas the scale of pixels depends on it."""
        lengths = [length for length in self.shape if length > 1]
        if any(piece.dtype.kind not in "biuf" for piece in self.pieces) or len(lengths) > 1:
            return False
        filled = (piece for piece in self.pieces if piece.shape[self.axis])
        return not lengths or all(np.isin(x.read(0, 1, self.axis), (0, 1)).all() for x in filled)

    def where(self, index: int) -> str:
        piece, start = self._piece_at(index)
        return f"sample {index - start} of {piece.name or self.name} in {piece.path}"

    @functools.cached_property
    def block_edges(self) -> list[int] | None:
        """None if any sample can be read alone."""
        lengths = [self._block_length(piece) for piece in self.pieces]
        if max(lengths) <= 1:
            return None
        # Very many chunks are read several at a time, which bounds the tables of blocks.
        pairs = zip(self.pieces, lengths, strict=True)
        chunks = sum(piece.shape[self.axis] // length for piece, length in pairs)
        return self.edges_every(chunks // _MOST_BLOCKS + 1)

    def edges_every(self, chunks: int) -> list[int]:
        lengths = [chunks * self._block_length(piece) for piece in self.pieces]
        spans = zip(self._starts, self._starts[1:], lengths, strict=False)
        return [*(edge for span in spans for edge in range(*span)), self.count]

    @property
    def outgrows_window(self) -> bool:
        return bool(self.block_edges) and self.count * self.sample_bytes > WINDOW_BYTES

    def __getitem__(self, index: int) -> Array:
        if (edges := self.block_edges) is None:
            return np.asarray(self._read(index, index + 1, index)[0])
        block = bisect.bisect(edges, index) - 1
        if block not in self._blocks:
            if not self._keeps_blocks:
                self._blocks.clear()
            self._blocks[block] = self._read(edges[block], edges[block + 1], index)
        return np.asarray(self._blocks[block][index - edges[block]])

    def take(self, indices: Array) -> Array:
        if self.count * self.sample_bytes <= _SMALL_BYTES:
            return self._whole.take(indices, axis=0)
        return super().take(indices)

    def scan(self) -> Iterator[Array]:
        for piece, first in zip(self.pieces, self._starts, strict=False):
            block, count = self._block_length(piece), piece.shape[self.axis]
            step = block * max(1, _SCAN_BYTES // max(block * self.sample_bytes, 1))
            for start in range(first, first + count, step):
                yield self._read(start, min(start + step, first + count), start)

    def keep_blocks(self, rows: tuple[Array, Array] | None) -> None:
        """Keeps the blocks that meet these sorted starts and stops, or all of them if they fit."""
        self._keeps_blocks = rows is not None or not self.outgrows_window
        if rows is None or not self.outgrows_window:
            return
        assert self.block_edges
        edges, (starts, stops) = self.block_edges, (part.tolist() for part in rows)
        for block in list(self._blocks):
            if bisect.bisect_left(starts, edges[block + 1]) == bisect.bisect(stops, edges[block]):
                del self._blocks[block]

    def __getstate__(self) -> dict[str, Any]:
        return {**{k: v for k, v in vars(self).items() if k != "_whole"}, "_blocks": {}}

    @functools.cached_property
    def _whole(self) -> Array:
        return np.concatenate(list(self.scan()))

    @functools.cached_property
    def _start_array(self) -> Array:
        return np.array(self._starts)

    def _block_length(self, piece: Piece) -> int:
        if self.dtype.kind == "O":  # Each value lies elsewhere in the file, whatever the chunks.
            return 1
        if piece.chunks:
            return piece.chunks[self.axis]
        return 1 if self.axis == 0 else max(piece.shape[-1], 1)

    def _piece_at(self, index: int) -> tuple[Piece, int]:
        number = bisect.bisect(self._starts, index) - 1
        return self.pieces[number], self._starts[number]

    def _read(self, start: int, stop: int, wanted: int) -> Array:
        piece, first = self._piece_at(start)
        try:
            values = piece.read(start - first, stop - first, self.axis)
        except OSError as error:
            for stamp in piece.stamps:
                stamp.check()
            raise UsageError(f"cannot read {self.where(wanted)}: {error}") from None
        if self.dtype.kind in "biuf":
            values = values.astype(self.dtype, copy=False)
        return values if self.axis == 0 else _last_axis_first(values)


def _family(dtype: np.dtype[Any]) -> object:
    if is_text(dtype):
        return "text"
    return {"i": "whole", "u": "whole", "f": "float"}.get(dtype.kind, dtype.str)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[1:] if axis == 0 else shape[:-1]


def _last_axis_first(values: Array) -> Array:
    if values.dtype != np.uint8:
        return np.ascontiguousarray(np.moveaxis(values, -1, 0))
    # In bands that fit the cache, OpenCV is twenty times as fast as NumPy.
    matrix, band = values.reshape(-1, values.shape[-1]), 2048
    turned = np.empty(matrix.shape[::-1], np.uint8)
    for row in range(0, len(matrix), band):
        turned[:, row : row + band] = cv2.transpose(matrix[row : row + band])
    return turned.reshape(values.shape[-1], *values.shape[:-1])


@dataclass(frozen=True)
class Split:
    arrays: dict[str, Column]
    class_names: tuple[str, ...] = ()  # the data's own list
    class_values: tuple[str, ...] = ()  # the source's labels, where `prepare` has numbered them

    def __str__(self) -> str:
        return listed([str(column) for column in self.arrays.values()], "; ")


@dataclass(frozen=True)
class Dataset:
    name: str
    splits: dict[str, Split]  # any of `train`, `val` and `test`
    notes: tuple[str, ...] = ()  # what was taken for what, where that is not plain
    unsplit: bool = False  # whether nothing named its one split, which is called `train`
    layout: str | None = None  # of the images, where the format fixes it
    flip: bool | None = None  # whether a mirrored image keeps its label, where the data says
    shift: int | None = None  # the most pixels that an image may be moved by
    short_side: int | None = None  # that `prepare` shrank JPEGs to
    demo: bool = False
    opened: frozenset[Path] = frozenset()  # also files that only links or unused arrays lead to

    def title_of(self, split: str) -> str:
        if self.unsplit:
            return self.name
        word = {"train": "training", "val": "validation"}.get(split, split)
        return f"the {word} split of {self.name}"

    def files(self) -> set[Path]:
        """Every file that it reads from."""
        columns = (column for split in self.splits.values() for column in split.arrays.values())
        return {*self.opened, *(path for column in columns for path in column.shard_lengths())}


def as_text(values: Array) -> list[str]:
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]


def evenly_spaced(count: int, most: int) -> list[int]:
    chosen: list[int] = np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
    return chosen
