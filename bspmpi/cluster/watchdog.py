"""Ends the whole job, with one report, when any rank fails or waits too long."""

import atexit
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from mpi4py import MPI

from bspmpi.errors import JobError

DEFAULT_STALL_TIMEOUT = 600.0
_POLL_SECONDS = 0.1
_RANK_ZERO_GRACE_SECONDS = 3.0


class Watchdog:
    """Reports go through rank 0, which prints the first, so a fault on N ranks is shown once."""

    def __init__(self) -> None:
        self.stall_timeout = DEFAULT_STALL_TIMEOUT
        self.before_abort: Callable[[], None] | None = None
        self._comm = MPI.COMM_WORLD.Dup()
        self._wait: tuple[str, float] | None = None
        self._ending = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._close)
        # A script may call MPI.Finalize itself, which first deletes this attribute.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._close()), None)

    def at(self, phase: str, step: int | None = None) -> None:
        self._phase = phase

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        outer, self._wait = self._wait, (what, time.monotonic())
        try:
            yield
        finally:
            self._wait = outer

    def fail(self, error: BaseException) -> NoReturn:
        status, report = self._describe(error)
        if self._comm.rank != 0:
            self._comm.isend((status, report), dest=0)
            time.sleep(_RANK_ZERO_GRACE_SECONDS)
        self._abort(status, report)

    def _describe(self, error: BaseException) -> tuple[int, str]:
        if isinstance(error, JobError):
            return error.status, f"error: {error}"
        if isinstance(error, KeyboardInterrupt):
            return 1, "error: interrupted."
        trace = "".join(traceback.format_exception(error)).rstrip()
        return 1, f"error: {self._whoami()} failed:\n{trace}"

    def _whoami(self) -> str:
        return f"rank {self._comm.rank} on {socket.gethostname()}"

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            if self._comm.rank == 0 and (message := self._comm.improbe()):
                self._abort(*message.recv())
            wait = self._wait
            if wait and time.monotonic() - wait[1] > self.stall_timeout:
                self.fail(
                    JobError(
                        f"{self._whoami()} waited over {self.stall_timeout:g} s for {wait[0]}. "
                        "If that is normal for this job, raise --stall-timeout."
                    )
                )

    def _abort(self, status: int, report: str) -> NoReturn:
        self._ending.acquire()  # Never released: a second thread with a report waits here.
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        with suppress(OSError, ValueError):
            print(report, file=sys.stderr, flush=True)
        time.sleep(_POLL_SECONDS)  # The launcher drops output that it has not yet forwarded.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's own notice adds nothing.
        MPI.COMM_WORLD.Abort(status)
        os._exit(status)  # MPICH's Abort may return.

    def _close(self) -> None:
        self._closed.set()
        self._thread.join()
