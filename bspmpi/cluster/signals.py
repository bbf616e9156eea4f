"""What signals do: ask a run to save and stop, or end a command that is stuck."""

import math
import os
import select
import signal
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any

from bspmpi.errors import JobError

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
        if threading.current_thread() is threading.main_thread():
            self._previous |= {number: signal.signal(number, self._note) for number in numbers}
            signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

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


if TYPE_CHECKING:
    from bspmpi.cluster.watchdog import Watchdog


def heed_signals(watchdog: "Watchdog") -> None:
    # A KeyboardInterrupt that is raised inside JAX's garbage collection hook is swallowed.
    signal.signal(signal.SIGINT, lambda *_: watchdog.fail(KeyboardInterrupt()))
    numbers, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
    threading.Thread(target=_listen, args=(numbers, watchdog), name="signals", daemon=True).start()


def _listen(numbers: int, watchdog: "Watchdog") -> None:
    received, deadline = b"", None
    while received.count(signal.SIGINT) < 2:
        seconds_left = deadline and max(deadline - time.monotonic(), 0)
        if not any(select.select([numbers], [], [], seconds_left)):
            watchdog.fail(
                JobError("the job was told to stop, and did not. Earlier checkpoints stand.")
            )
        received += os.read(numbers, 64)
        if not deadline and signal.SIGTERM in received:
            patience = min(max(watchdog.stall_timeout, _LEAST_SECONDS_TO_STOP), 1e6)
            deadline = time.monotonic() + patience
    watchdog.fail(KeyboardInterrupt())
