"""Where each leaf of a payload lies in one flat buffer. It depends on shapes alone."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bspmpi.loaders.worker import ALIGNMENT

Array = NDArray[Any]

SMALL_LEAF_BYTES = 128 << 10


class Layout:
    """A payload as a few blocks: each large leaf where it lies, and the small ones packed."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], dtype: np.dtype[Any], result_type: np.dtype[Any]
    ) -> None:
        self.shapes, self.dtype, self.result_type = shapes, dtype, result_type
        sizes = [math.prod(shape) for shape in shapes]
        is_small = [size * dtype.itemsize < SMALL_LEAF_BYTES for size in sizes]
        self._large = [index for index, small in enumerate(is_small) if not small]
        self._small = [index for index, small in enumerate(is_small) if small]
        self._packed = np.empty(sum(sizes[index] for index in self._small), dtype)

        self._leaf_spans: dict[int, slice] = {}
        self._block_spans: list[slice] = []
        self.size, unit = 0, ALIGNMENT // dtype.itemsize
        for members in (*([index] for index in self._large), self._small):
            start = self.size = -(-self.size // unit) * unit
            for index in members:
                self._leaf_spans[index] = slice(self.size, self.size + sizes[index])
                self.size += sizes[index]
            self._block_spans.append(slice(start, self.size))
        self.nbytes = self.size * result_type.itemsize  # of the result

    def blocks(self, leaves: Sequence[Array]) -> list[Array]:
        if self._small:
            np.concatenate([leaves[index].ravel() for index in self._small], out=self._packed)
        return [*(leaves[index].ravel() for index in self._large), self._packed]

    def leaves(self, flat: Array) -> list[Array]:
        return [flat[self._leaf_spans[n]].reshape(shape) for n, shape in enumerate(self.shapes)]

    def stacked(self, flat: Array, rows: int) -> tuple[list[Array], list[Array]]:
        """The blocks and the leaves of a buffer for so many payloads, each with a row for each.

        A block's rows lie together, so that JAX can read a large leaf in place.
        """
        spans = self._block_spans
        blocks = [flat[rows * x.start : rows * x.stop].reshape(rows, -1) for x in spans]
        leaves = dict(zip(self._large, blocks, strict=False))
        for index in self._small:
            span, start = self._leaf_spans[index], spans[-1].start
            leaves[index] = blocks[-1][:, span.start - start : span.stop - start]
        return blocks, [leaves[n].reshape(rows, *shape) for n, shape in enumerate(self.shapes)]

    def parts(self, span: slice) -> list[tuple[int, slice, slice]]:
        """Each block that meets the span: its index, and the overlap in it and in the buffer."""
        found = []
        for index, block in enumerate(self._block_spans):
            start, stop = max(span.start, block.start), min(span.stop, block.stop)
            if start < stop:
                inside = slice(start - block.start, stop - block.start)
                found.append((index, inside, slice(start, stop)))
        return found

    def buckets(self, most_bytes: int) -> list[tuple[int, slice, slice]]:
        """Parts that cover the payload, each within one block."""
        return [
            part
            for block in self._block_spans
            for span in split_within(block, most_bytes // self.dtype.itemsize)
            for part in self.parts(span)
        ]


def split_evenly(span: slice, count: int) -> list[slice]:
    length = span.stop - span.start
    edges = [span.start + length * index // count for index in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def split_within(span: slice, longest: int) -> list[slice]:
    return split_evenly(span, max(1, -(-(span.stop - span.start) // longest)))


def raw(array: Array) -> Array:
    """The bytes of an array, which MPI can send whatever its type."""
    return array.view(np.uint8)


def aligned_bytes(count: int) -> Array:
    memory = np.zeros(count + ALIGNMENT, np.uint8)
    skip = -memory.ctypes.data % ALIGNMENT
    return memory[skip : skip + count]


class Pool:
    """Result buffers, by their turn in a program. Programs never overlap, so they share them."""

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self._allocate = allocate
        self._buffers: dict[int, Array] = {}

    def take(self, slot: int, layout: Layout, rows: int = 1) -> Array:
        count = layout.nbytes * rows
        if slot not in self._buffers or self._buffers[slot].size < count:
            self._buffers[slot] = self._allocate(max(count, 1))
        return self._buffers[slot][:count].view(layout.result_type)
