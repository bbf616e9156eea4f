"""The loader process: runs the calls that its rank sends, and answers in the same order."""

import ctypes
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import cv2

from bspmpi import timeline
from bspmpi.cluster.allocator import keep_freed_memory
from bspmpi.errors import JobError
from bspmpi.loaders.batches import Batches
from bspmpi.loaders.columns import Array
from bspmpi.loaders.slots import map_slots

_PR_SET_PDEATHSIG = 1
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
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    answer: tuple[object, JobError | str | None]
    rank = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments = rank.recv()
            try:
                answer = (function(*arguments), None)
            except JobError as error:
                answer = (None, error)
            except Exception:
                answer = (None, traceback.format_exc().rstrip())
            rank.send(answer)
