"""A rank's handle on its loader processes. All reading of data happens in them."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from multiprocessing import Pipe
from typing import Any, TypeVar

from bspmpi.cluster import children
from bspmpi.cluster.launcher import environment_for_children
from bspmpi.cluster.memory import nameless_file
from bspmpi.errors import JobError
from bspmpi.loaders import worker
from bspmpi.loaders.dataset import Array
from bspmpi.loaders.sampler import Sampler
from bspmpi.loaders.views import View
from bspmpi.loaders.worker import SLOTS, Batches, map_slots

T = TypeVar("T")
Watch = Callable[[str], AbstractContextManager[Callable[[], None]]]
"""Wraps a wait for the named loader, and yields a check that raises to give the wait up."""

_RANKS_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
_STREAMS = 2
_CHECK_MILLISECONDS = 100


def read_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Each item, once the next `count` have been made."""
    made: deque[T] = deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    yield from made


def _unwatched(_name: str) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(lambda: None)


class _Process:
    def __init__(self, name: str, memories: list[int], watch: Watch) -> None:
        self._name, self._watch = name, watch
        self._pipe, theirs = Pipe()
        # It shares the rank's process group, and inherits this mask from its first instruction.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _RANKS_SIGNALS)
        # A fresh interpreter: forking after MPI_Init is unsafe, and spawning re-runs __main__.
        code = (
            # This comes first, since a parallel h5py imports MPI.
            f"import {children.__name__} as children; children.become_loader(); "
            f"import {worker.__name__} as loader; loader.serve({theirs.fileno()})"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            pass_fds=[theirs.fileno(), *memories],
            stdin=subprocess.DEVNULL,
            env={
                "OMP_NUM_THREADS": "1",
                "OPENCV_LOG_LEVEL": "SILENT",  # A broken image is reported once, by name.
                **environment_for_children(),
                "PYTHONPATH": os.pathsep.join(sys.path),
                "HDF5_USE_FILE_LOCKING": "FALSE",  # A user's code may open the same file.
                "JAX_PLATFORMS": "cpu",  # A user's data set may share a file with the model.
            },
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        self._answers = select.poll()
        self._answers.register(self._pipe, select.POLLIN)
        self._send(children.script_arguments())

    def ask(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._send((function, arguments))

    def _send(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except ConnectionError:
            raise self.death() from None

    def answer(self) -> Any:
        try:
            with self._watch(self._name) as check:
                while not self._answers.poll(_CHECK_MILLISECONDS):
                    check()
                result, fault = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self.death() from None
        if isinstance(fault, str):
            raise JobError(f"{self._name} failed:\n{fault}")
        if fault:
            raise fault
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def is_dead(self) -> bool:
        return self._process.poll() is not None

    def death(self) -> JobError:
        status = self._process.wait()
        cause = f"killed by {signal.Signals(-status).name}" if status < 0 else f"status {status}"
        return JobError(f"{self._name} died ({cause}).")


class Loader:
    """Each process fills its share of every batch, so their number changes no batch."""

    def __init__(self, owner: str, processes: int = 1, watch: Watch = _unwatched) -> None:
        name = f"the loader of {owner} on {socket.gethostname()}"
        self._memories = [nameless_file() for _ in range(_STREAMS)]
        self._unused = list(self._memories)
        self._processes = [_Process(name, self._memories, watch) for _ in range(processes)]
        self._asked: deque[Stream] = deque()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs the function in a loader process."""
        return self._called(self._processes[:1], function, arguments)[0]

    def call_each(self, function: Callable[[], T]) -> list[T]:
        return self._called(self._processes, function, ())

    def _called(
        self, processes: list[_Process], function: Callable[..., T], arguments: Any
    ) -> list[T]:
        while self._asked:
            self.receive()
        for process in processes:
            process.ask(function, *arguments)
        return [process.answer() for process in processes]

    def stream(self, view: View, sampler: Sampler) -> "Stream":
        memory, batches = self._unused.pop(), Batches(view, sampler)
        for number, process in enumerate(self._processes):
            process.ask(worker.attach, memory, batches, number, len(self._processes))
        for process in self._processes:
            process.answer()
        return Stream(self, memory, batches)

    def death(self) -> JobError | None:
        return next((process.death() for process in self._processes if process.is_dead()), None)

    def reuse(self, memory: int) -> None:
        self._unused.append(memory)

    def ask_for(self, stream: "Stream", slot: int, counter: int) -> None:
        for process in self._processes:
            process.ask(worker.fill, stream.memory, slot, counter)
        self._asked.append(stream)

    def receive(self) -> None:
        """Waits for the next filled slot, of whichever stream."""
        for process in self._processes:
            process.answer()
        self._asked.popleft().filled += 1

    def close(self) -> None:
        for process in self._processes:
            process.close()
        for memory in self._memories:
            os.close(memory)


class Stream:
    """One split's batches, in order. JAX reads a slot in place, so the rank must give it back."""

    def __init__(self, loader: Loader, memory: int, batches: Batches) -> None:
        self.filled, self.sampler = 0, batches.sampler
        self._loader, self.memory, self._slots = loader, memory, map_slots(memory, batches.fields)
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

    def close(self) -> None:
        """Lets another stream have its memory."""
        self.start(range(0))
        self._loader.reuse(self.memory)

    def peek(self) -> dict[str, Array]:
        while not self.filled:
            self._loader.receive()
        return self._slots[self._asked[0]]

    def take(self) -> dict[str, Array]:
        batch = self.peek()
        self.filled -= 1
        self._held.append(self._asked.popleft())
        return batch

    def __iter__(self) -> Iterator[dict[str, Array]]:
        """Takes the remaining batches. The reader must hold fewer than all the slots."""
        while self._asked:
            yield self.take()

    def release(self) -> None:
        """Gives back the oldest batch taken, once the outputs of the step that read it exist."""
        slot = self._held.popleft()
        if (counter := next(self._counters, None)) is not None:
            self._loader.ask_for(self, slot, counter)
            self._asked.append(slot)
