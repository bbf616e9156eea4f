"""Where each rank's stepping time goes, for times.jsonl and for the epoch line."""

from collections import deque
from collections.abc import Callable

import numpy as np

from bspmpi.cluster.ranks import Cluster
from bspmpi.storage import records
from bspmpi.text import duration, speed

_FEWEST_COMPARED, _STEPS_COMPARED = 3, 200
_SLOW_RATIO, _SLOW_SECONDS = 1.3, 0.003


class TimeSplit:
    def __init__(
        self, cluster: Cluster, splits_compute: bool, write: Callable[[records.Line], None]
    ) -> None:
        self._cluster, self._splits_compute, self._write = cluster, splits_compute, write
        self._parts = records.TIME_PARTS[:4] if splits_compute else ("load", records.UNSPLIT)
        self._unlogged, self._epoch = np.zeros((2, len(self._parts)))
        self._work: deque[float] = deque(maxlen=_STEPS_COMPARED)
        self._usual_work = np.zeros(1)

    def worked(self, seconds: float) -> None:
        """One step's time, less what it spent waiting for other ranks and exchanging."""
        self._work.append(seconds)

    def spent(self, stepping: float, load: float, wait: float, exchange: float) -> None:
        shared = (wait, exchange) if self._splits_compute else ()
        self._unlogged += (load, stepping - load - sum(shared), *shared)

    def log(self, step: int) -> None:
        """All ranks call this."""
        if not self._unlogged.any():
            return
        # The median, so that a single hiccup names nobody.
        work = np.median(self._work) if len(self._work) >= _FEWEST_COMPARED else 0
        each = self._cluster.gather(np.append(self._unlogged, work))
        self._unlogged[:] = 0
        seconds, self._usual_work = each[:, :-1], each[:, -1]
        self._epoch += seconds.mean(0)
        parts = dict(zip(self._parts, seconds.round(6).T.tolist(), strict=True))
        self._write({"step": step, "hosts": self._cluster.hosts, **parts})

    def end_epoch(self, step: int, samples: int) -> tuple[str, str]:
        """All ranks call this. Rank 0 gets the epoch's pace, and a word on any slow rank."""
        self.log(step)
        if not (total := self._epoch.sum()):  # Its steps were all in an earlier launch.
            return "", ""
        shares = zip(self._parts, self._epoch / total, strict=True)
        split = ", ".join(f"{name} {share:.0%}" for name, share in shares)
        self._epoch[:] = 0
        return f"{speed(samples / total)}  {duration(total)}: {split}", self._slow_rank()

    def _slow_rank(self) -> str:
        work = self._usual_work
        rank = int(work.argmax())
        usual = np.median(np.delete(work, rank)) if len(work) > 1 else work[rank]
        if work[rank] < max(_SLOW_RATIO * usual, usual + _SLOW_SECONDS):
            return ""
        return (
            f"rank {rank} on {self._cluster.hosts[rank]} is slow: {1000 * work[rank]:,.0f} ms a "
            f"step, against {1000 * usual:,.0f}"
        )
