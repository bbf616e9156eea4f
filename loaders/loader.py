"""A rank's handle on its loader process."""

import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from multiprocessing import Pipe
from typing import Any

from bspmpi.cluster.launcher import environment_for_children
from bspmpi.errors import JobError
from bspmpi.loaders.batches import Batches
from bspmpi.loaders.hdf5 import Array
from bspmpi.loaders.slots import SLOTS, map_slots

Watch = Callable[[str], AbstractContextManager[Any]]

_RANKS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}


class Loader:
    def __init__(self, sources: Sequence[Batches], owner: str, watch: Watch = nullcontext) -> None:
        self._name = f"the loader of {owner} on {socket.gethostname()}"
        self._watch = watch
        memories = [os.memfd_create("bspmpi-slots") for _ in sources]
        self.streams = [
            Stream(self, index, map_slots(memory, source.fields()))
            for index, (source, memory) in enumerate(zip(sources, memories, strict=True))
        ]
        self._pipe, theirs = Pipe()
        # It shares the rank's process group, and inherits this mask from its first instruction.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RANKS_SIGNALS)
        # A fresh interpreter: forking after MPI_Init is unsafe, and spawning re-runs __main__.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "bspmpi.loaders.worker", str(theirs.fileno())],
            pass_fds=[theirs.fileno(), *memories],
            stdin=subprocess.DEVNULL,
            env={
                **environment_for_children(),
                "PYTHONPATH": os.pathsep.join(sys.path),
                "OPENBLAS_NUM_THREADS": "1",
            },
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        self.send(list(zip(sources, memories, strict=True)))
        for memory in memories:
            os.close(memory)

    @property
    def pid(self) -> int:
        return self._process.pid

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def send(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except ConnectionError:
            raise self._death() from None

    def receive(self) -> None:
        """Waits for the next filled slot, of whichever stream."""
        try:
            with self._watch(self._name):
                stream, fault = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        if isinstance(fault, str):
            raise JobError(f"{self._name} failed:\n{fault}")
        if fault:
            raise fault
        self.streams[stream].filled += 1

    def _death(self) -> JobError:
        status = self._process.wait()
        cause = f"killed by {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        return JobError(f"{self._name} died ({cause}).")


class Stream:
    """One split's batches, in order. JAX reads a slot in place, so the rank must give it back."""

    def __init__(self, loader: Loader, index: int, slots: list[dict[str, Array]]) -> None:
        self.filled = 0
        self._loader, self._index, self._slots = loader, index, slots
        self._counters = iter(range(0))
        self._asked: deque[int] = deque()
        self._held: deque[int] = deque()

    def start(self, counters: range) -> None:
        """Reads these batches from now on. No step may still be reading an earlier one."""
        while self._asked:
            self.take()
        self._counters = iter(counters)
        self._held = deque(range(SLOTS))
        for _ in range(SLOTS):
            self.release()

    def peek(self) -> dict[str, Array]:
        while not self.filled:
            self._loader.receive()
        return self._slots[self._asked[0]]

    def take(self) -> dict[str, Array]:
        batch = self.peek()
        self.filled -= 1
        self._held.append(self._asked.popleft())
        return batch

    def release(self) -> None:
        """Gives back the oldest batch taken, once the outputs of the step that read it exist."""
        slot = self._held.popleft()
        if (counter := next(self._counters, None)) is not None:
            self._loader.send((self._index, slot, counter))
            self._asked.append(slot)
