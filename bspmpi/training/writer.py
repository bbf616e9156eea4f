"""Writes a checkpoint in a thread of rank 0, while training goes on."""

import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bspmpi import timeline
from bspmpi.errors import JobError
from bspmpi.loaders.dataset import Array
from bspmpi.storage import checkpoint

_MOST_BYTES_WAITING = 2 << 30


class Writer:
    """Arrays arrive in lots, a rank at a time, so memory does not grow with the rank count."""

    def __init__(
        self,
        path: Path,
        header: checkpoint.Header,
        lot_bytes: int,
        excused: set[str],
        before: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        self._path, self._header, self._excused = path, header, excused
        self._before, self._after = before, after
        room = max(2, _MOST_BYTES_WAITING // max(lot_bytes, 1))
        self._lots: queue.Queue[tuple[str, dict[str, Array]] | None] = queue.Queue(room)
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="checkpoint", daemon=True)
        self._thread.start()

    def add(self, group: str, arrays: dict[str, Array]) -> None:
        """The arrays must not change from now on."""
        self._put((group, arrays))

    def end(self) -> None:
        self._put(None)

    def wait(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _put(self, lot: tuple[str, dict[str, Array]] | None) -> None:
        while True:
            self.check()
            try:
                return self._lots.put(lot, timeout=0.1)
            except queue.Full:
                continue

    def _run(self) -> None:
        try:
            started = time.perf_counter()
            self._before()
            with checkpoint.writing(self._path, self._header) as file:
                for group, arrays in iter(self._lots.get, None):
                    if broken := sorted(not_finite(arrays) - self._excused):
                        raise JobError(
                            f"{broken[0]} is not finite after step {self._header.step}, so it "
                            "was not saved."
                        )
                    checkpoint.add(file, {group + name: array for name, array in arrays.items()})
            self._after()
            timeline.add("writing a checkpoint", started)
        except OSError as error:
            self._failure = JobError(
                f"cannot write {self._path}: {error.strerror or error}. Earlier checkpoints stand."
            )
        except BaseException as error:
            self._failure = error


def not_finite(arrays: dict[str, Array]) -> set[str]:
    return {name for name, array in arrays.items() if not np.isfinite(array).all()}
