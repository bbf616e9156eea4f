"""Turns a signal or the time limit into a request to stop, which travels with the next exchange."""

import math
import signal
import threading
import time
from types import FrameType
from typing import Any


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
