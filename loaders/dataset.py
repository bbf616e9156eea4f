"""A data set as it is stored: splits of named columns, with no meaning given to any.

A column only describes its array, so it can be sent to any process, which opens it on first use.
"""

import bisect
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    def __init__(self, name: str, values: Array) -> None:
        self.name, self.values, self.dtype = name, values, values.dtype
        self.count, self.shape = len(values), values.shape[1:]

    def __getitem__(self, index: int) -> Array:
        return self.values[index, ...]

    def take(self, indices: Array) -> Array:
        return self.values.take(indices, axis=0)

    def scan(self) -> Iterator[Array]:
        yield self.values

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


@dataclass(frozen=True)
class Piece(ABC):
    """One array in one file."""

    path: Path
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    chunks: Shape | None  # None where its bytes lie in one run

    @abstractmethod
    def read(self, start: int, stop: int, axis: int) -> Array:
        """That stretch of the axis, which is the first or the last."""

    def is_all_written(self) -> bool:
        return True


class Stored(Column):
    """Pieces joined along their first or last axis. A block is the least that can be read."""

    def __init__(self, name: str, pieces: Sequence[Piece], axis: int = 0) -> None:
        self.name, self.pieces, self.axis = name, pieces, axis
        self.dtype = pieces[0].dtype
        if all(_both_whole(piece.dtype, self.dtype) for piece in pieces):
            self.dtype = np.result_type(*{piece.dtype for piece in pieces})
        self.shape = _without(pieces[0].shape, axis)
        self._starts = [0, *np.cumsum([piece.shape[axis] for piece in pieces]).tolist()]
        self.count = self._starts[-1]
        self._blocks: dict[int, Array] = {}
        self._last_use: Array | None = None
        self._keeps_all = False

    @property
    def stored(self) -> "Stored":
        return self

    def along_last_axis(self) -> "Stored":
        return Stored(self.name, self.pieces, axis=-1)

    def shards(self) -> Sequence[Column]:
        return [Stored(self.name, [piece], self.axis) for piece in self.pieces]

    def check_all_written(self) -> None:
        for piece in self.pieces:
            if not piece.is_all_written():
                raise UsageError(f"part of {piece.name} in {piece.path} was never written.")

    def check_pieces(self) -> None:
        first = self.pieces[0]
        for piece in self.pieces:
            same_type = (
                is_text(piece.dtype)
                if is_text(self.dtype)
                else piece.dtype == self.dtype or _both_whole(piece.dtype, self.dtype)
            )
            if _without(piece.shape, self.axis) != self.shape or not same_type:
                raise UsageError(
                    f"{self.name} is {first.shape} {type_name(first.dtype)} in {first.path}, but "
                    f"{piece.shape} {type_name(piece.dtype)} in {piece.path}. Shards must agree."
                )

    def where(self, index: int) -> str:
        piece, start = self._piece_at(index)
        return f"sample {index - start} of {piece.name or self.name} in {piece.path}"

    @functools.cached_property
    def block_edges(self) -> list[int] | None:
        """None if any sample can be read alone."""
        lengths = [self._block_length(piece) for piece in self.pieces]
        if max(lengths) <= 1:
            return None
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
            if self._last_use is None and not self._keeps_all:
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

    def follow(self, order: Array | None) -> None:
        """Keeps each block until its last sample in `order` is past, or for good if all fit."""
        self._keeps_all = not self.outgrows_window
        if order is not None and self.outgrows_window:
            assert self.block_edges
            positions = np.empty_like(order)
            positions[order] = np.arange(len(order))
            self._last_use = np.maximum.reduceat(positions, self.block_edges[:-1])
            self._blocks.clear()

    def forget_before(self, position: int) -> None:
        if self._last_use is not None:
            for block in [block for block in self._blocks if self._last_use[block] < position]:
                del self._blocks[block]

    def __getstate__(self) -> dict[str, Any]:
        return {**{k: v for k, v in vars(self).items() if k != "_whole"}, "_blocks": {}}

    @functools.cached_property
    def _whole(self) -> Array:
        return np.concatenate(list(self.scan()))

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
            raise UsageError(f"cannot read {self.where(wanted)}: {error}") from None
        if _both_whole(values.dtype, self.dtype):
            values = values.astype(self.dtype, copy=False)
        return values if self.axis == 0 else _last_axis_first(values)


def _both_whole(one: np.dtype[Any], other: np.dtype[Any]) -> bool:
    return one.kind in "iu" and other.kind in "iu"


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

    def title_of(self, split: str) -> str:
        if self.unsplit:
            return self.name
        word = {"train": "training", "val": "validation"}.get(split, split)
        return f"the {word} split of {self.name}"

    def files(self) -> set[Path]:
        columns = (column for split in self.splits.values() for column in split.arrays.values())
        return {path for column in columns for path in column.shard_lengths()}


def as_text(values: Array) -> list[str]:
    return [
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]


def evenly_spaced(count: int, most: int) -> list[int]:
    chosen: list[int] = np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
    return chosen
