"""Signals and failed output: they ask a run to save and stop, or end a stuck command."""

import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import TYPE_CHECKING, Any, TextIO

from bspmpi.errors import JobError

if TYPE_CHECKING:
    from bspmpi.cluster.watchdog import Watchdog

_LEAST_SECONDS_TO_STOP = 60


def hold_warning() -> None:
    """Keeps SIGUSR1 pending until it is caught. MPI_Init puts in a handler that would drop it."""
    if threading.current_thread() is threading.main_thread():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


class Stop:
    def __init__(self) -> None:
        hold_warning()
        self.started, self.limit = time.perf_counter(), math.inf
        self._received: set[int] = set()
        self._previous: dict[int, Any] = {}

    def catch(self, *numbers: signal.Signals) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in numbers:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                # nohup set this, but MPI's UCX layer has since made it turn on a debug log.
                signal.signal(number, signal.SIG_IGN)
            else:
                self._previous[number] = signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def output_failed(self, error: OSError) -> None:
        if signal.SIGPIPE not in self._received:
            self._received.add(signal.SIGPIPE)
            print(f"cannot write the output ({error.strerror}), so stopping.", file=sys.stderr)

    def signalled(self) -> bool:
        return bool(self._received)

    def wanted(self) -> bool:
        return self.signalled() or time.perf_counter() - self.started > self.limit

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)


class _GuardedStream:
    """A text stream whose write errors go to a function, and are not raised."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream, self._on_error = stream, on_error

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            self._on_error(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_error(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def guarded_output(on_error: Callable[[OSError], None]) -> Iterator[None]:
    """A closed pipe or a full disk cannot make `print` raise, whoever calls it."""
    stdout, stderr = sys.stdout, sys.stderr  # Each is None if it was closed at start-up.
    with (
        redirect_stdout(stdout and _GuardedStream(stdout, on_error)),
        redirect_stderr(stderr and _GuardedStream(stderr, on_error)),
    ):
        yield


def heed_signals(watchdog: "Watchdog") -> None:
    # A KeyboardInterrupt that is raised inside JAX's garbage collection hook is swallowed.
    signal.signal(signal.SIGINT, lambda *_: watchdog.fail(KeyboardInterrupt()))
    numbers, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
    threading.Thread(target=_listen, args=(numbers, watchdog), name="signals", daemon=True).start()


def _listen(numbers: int, watchdog: "Watchdog") -> None:
    received, deadline = b"", None
    while received.count(signal.SIGINT) < 2:
        seconds_left = None if deadline is None else max(deadline - time.monotonic(), 0)
        if not any(select.select([numbers], [], [], seconds_left)):
            watchdog.fail(
                JobError("the job was told to stop, and did not. Earlier checkpoints stand.")
            )
        received += os.read(numbers, 64)
        if deadline is None and signal.SIGTERM in received:
            patience = min(max(watchdog.stall_timeout, _LEAST_SECONDS_TO_STOP), 1e6)
            deadline = time.monotonic() + patience
    watchdog.fail(KeyboardInterrupt())
