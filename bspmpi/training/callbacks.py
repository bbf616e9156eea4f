"""Gives a script's callbacks each line of metrics, and the weights only if they ask for them."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from bspmpi.cluster.ranks import Cluster
from bspmpi.errors import UsageError
from bspmpi.training.fit import Callback, Progress

Weights = Callable[[], tuple[Any, Any]]  # gives `params` and the model's state

_POLL_SECONDS = 0.002
_NOTHING = np.empty(0, np.uint8)
_READ = 32000  # a tag that no transport uses


class Callbacks:
    """All ranks make the same calls, though a script may give its callbacks to only some."""

    def __init__(self, cluster: Cluster, callbacks: Sequence[Callback]) -> None:
        self._cluster, self._callbacks = cluster, callbacks
        self.exist = cluster.any(bool(callbacks))

    def call(self, lines: Sequence[dict[str, Any]], weights: Weights) -> bool:
        """True if one asks to finish. A rank can call `weights` alone, at any time."""
        return self._cluster.any(self._own_answer(lines, weights))

    def call_on_demand(self, lines: Sequence[dict[str, Any]], weights: Weights) -> bool:
        """For `weights` that all ranks must call together, if any callback reads them.

        A thread stands by to do so, since another rank's callback may be waiting for the reader's.
        """
        cluster, over = self._cluster, threading.Event()
        side = cluster.side_channel("callbacks")
        asking: list[MPI.Request] = []

        def stand_by() -> Any:
            while not side.comm.Iprobe(tag=_READ):
                if over.wait(_POLL_SECONDS):
                    return None
            return weights()

        @functools.cache
        def read() -> tuple[Any, Any]:
            if over.is_set():
                raise UsageError(
                    "a Progress's params and state were read after its callback had returned. The "
                    "ranks have to exchange them first, so read them inside the callback."
                )
            asking.extend(side.comm.Isend(_NOTHING, rank, _READ) for rank in range(cluster.size))
            with cluster.watchdog.waiting_for("the other ranks' weights"):
                return answer.result()  # type: ignore[no-any-return]

        answer = cluster.in_background(cluster.channel, stand_by)
        with cluster.using(side):  # A callback may use an Exchanger while the thread exchanges.
            try:
                finish = self._own_answer(lines, read)
                counts = cluster.total({"finish": finish, "readers": bool(asking)})
                with cluster.watchdog.waiting_for("the other ranks"):
                    if readers := int(counts["readers"]):
                        answer.result()  # Under nccl, a reader may be done before this has begun.
                    heard = [side.comm.Irecv(_NOTHING, tag=_READ) for _ in range(readers)]
                    cluster.wait([*asking, *heard], math.inf)
            finally:
                over.set()
        answer.result()
        return bool(counts["finish"])

    def _own_answer(self, lines: Sequence[dict[str, Any]], weights: Weights) -> bool:
        answers = [
            callback(Progress(line["split"], line["step"], line, self._cluster.rank, weights))
            for line in lines
            for callback in self._callbacks
        ]
        return any(map(_is_true, answers))


def _is_true(answer: Any) -> bool:
    """Only a real True counts: a lambda may hand back what `file.write` returned."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))
