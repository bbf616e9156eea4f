"""The loader process: it runs the calls that its rank sends, and fills batches in shared memory."""

import ctypes
import math
import mmap
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import cv2
import numpy as np

from bspmpi import timeline
from bspmpi.cluster.children import Refusal
from bspmpi.cluster.memory import keep_freed_memory
from bspmpi.cluster.signals import guarded_output
from bspmpi.errors import JobError, UsageError
from bspmpi.loaders.crops import RANDOM_NUMBERS
from bspmpi.loaders.dataset import Array
from bspmpi.loaders.sampler import AUGMENTATION, Indices, Sampler, uniform
from bspmpi.loaders.views import Fields, View

SLOTS = 4  # Two may be held by steps in flight, one by a copy to a GPU, and one filled ahead.
ALIGNMENT = 64  # JAX reads memory that is aligned like this in place.

_PR_SET_PDEATHSIG = 1


def map_slots(descriptor: int, fields: Fields) -> list[dict[str, Array]]:
    offsets, stride = {}, 0
    for name, (shape, dtype) in fields.items():
        offsets[name] = stride
        stride += (math.prod(shape) * dtype.itemsize // ALIGNMENT + 1) * ALIGNMENT
    os.ftruncate(descriptor, SLOTS * stride)
    memory = mmap.mmap(descriptor, SLOTS * stride)
    return [
        {
            name: np.ndarray(shape, dtype, memory, slot * stride + offsets[name])
            for name, (shape, dtype) in fields.items()
        }
        for slot in range(SLOTS)
    ]


class Batches:
    def __init__(self, view: View, sampler: Sampler) -> None:
        self.view, self.sampler = view, sampler
        self._stored = view.stored
        blocked = (column.block_edges for column in self._stored if column.block_edges)
        self._edges = np.array(next(blocked, ()))

    @property
    def fields(self) -> Fields:
        rows = self.sampler.local_size
        return {name: ((rows, *shape), dtype) for name, (shape, dtype) in self.view.fields.items()}

    def fill(
        self, counter: int, batch: dict[str, Array], worker: int = 0, workers: int = 1
    ) -> None:
        """Fills the rows that fall to this one of the rank's loader processes."""
        if self.view.train:
            open_rows = self.sampler.open_rows(counter) if self.sampler.blocks else None
            for column in self._stored:
                column.keep_blocks(open_rows)
        indices = self.sampler.indices(counter)
        rows = self._own_rows(indices, worker, workers)
        try:
            self._read(indices[rows], self.sampler.place(counter)[0], batch, rows)
        finally:  # After the reading, and also as the true cause of whatever that raised.
            columns = self.view.columns.values()
            for stamp in {x for column in columns for x in column.stamps(indices[rows])}:
                stamp.check()

    def _read(self, indices: Indices, epoch: int, batch: dict[str, Array], rows: Indices) -> None:
        view = self.view
        if view.crop or view.transform or view.draws:
            seed = self.sampler.seed
            numbers = uniform(
                seed, AUGMENTATION, epoch, indices[:, None], np.arange(RANDOM_NUMBERS)
            )
            for row, index, own in zip(rows, indices.tolist(), numbers.tolist(), strict=True):
                out = {name: array[row, ...] for name, array in batch.items()}
                view.write(index, view.sample(index, seed, epoch), own, out)
        elif len(rows):
            for name, array in batch.items():
                array[rows] = view.take(name, indices)

    def _own_rows(self, indices: Indices, worker: int, workers: int) -> Indices:
        if workers == 1 or not len(self._edges):
            return np.arange(worker, len(indices), workers)
        # By block, so that just one process unpacks each.
        return np.flatnonzero(np.searchsorted(self._edges, indices, "right") % workers == worker)


_streams: dict[int, tuple[Batches, list[dict[str, Array]], int, int]] = {}


def attach(memory: int, batches: Batches, worker: int, workers: int) -> None:
    _streams[memory] = (batches, map_slots(memory, batches.fields), worker, workers)


def fill(memory: int, slot: int, counter: int) -> None:
    batches, slots, worker, workers = _streams[memory]
    started = time.perf_counter()
    batches.fill(counter, slots[slot], worker, workers)
    timeline.add("training batch" if batches.view.train else "validation batch", started)


def serve(descriptor: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Even when stuck in a read.
    keep_freed_memory()
    cv2.setNumThreads(1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    answer: tuple[object, JobError | str | None]
    rank = Connection(descriptor)
    # The rank writes to the same output, and stops the run when it finds that it cannot.
    with suppress(EOFError, ConnectionError), guarded_output(lambda _: None):
        sys.argv = rank.recv()
        while True:
            function, arguments = rank.recv()
            try:
                answer = (function(*arguments), None)
            except JobError as error:
                answer = (None, error)
            except Refusal as refusal:
                answer = (None, UsageError(str(refusal)))
            except (Exception, SystemExit):
                answer = (None, traceback.format_exc().rstrip())
            rank.send(answer)
