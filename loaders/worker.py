"""The loader process: fills the slot that it is asked to, and answers in the same order."""

import ctypes
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import cv2

from bspmpi.errors import JobError
from bspmpi.loaders.slots import map_slots

_PR_SET_PDEATHSIG = 1


def serve(rank: "Connection") -> None:
    streams = [(batches, map_slots(fd, batches.fields())) for batches, fd in rank.recv()]
    while True:
        stream, slot, counter = rank.recv()
        batches, slots = streams[stream]
        try:
            batches.fill(counter, slots[slot])
        except JobError as error:
            rank.send((stream, error))
        except Exception:
            rank.send((stream, traceback.format_exc().rstrip()))
        else:
            rank.send((stream, None))


if __name__ == "__main__":
    # Die with the rank, even when stuck in a read.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    cv2.setNumThreads(1)
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
