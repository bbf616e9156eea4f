"""Lets signals end a command even while its main thread is in compiled code, or stuck."""

import os
import select
import signal
import threading
import time
from typing import TYPE_CHECKING

from bspmpi.errors import JobError

if TYPE_CHECKING:
    from bspmpi.cluster.watchdog import Watchdog

_LEAST_SECONDS_TO_STOP = 60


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
