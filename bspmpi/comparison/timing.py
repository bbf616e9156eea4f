"""Times things in turn, so that a noisy moment falls on all of them alike."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bspmpi.cluster.ranks import Cluster

_BURST_BYTES = 4e7
_LONGEST_BURST = 30


def burst_for(nbytes: int) -> int:
    """Short exchanges are timed many in a row, since ranks leave a barrier at different times."""
    return int(np.clip(_BURST_BYTES / max(nbytes, 1), 1, _LONGEST_BURST))


def interleaved(
    cluster: Cluster, actions: Sequence[Callable[[], Any]], rounds: int, burst: int = 1
) -> NDArray[np.float64]:
    """Milliseconds on the slowest rank: a row of samples for each action."""
    seconds = np.zeros((len(actions), rounds + 1, burst))
    for turn in range(rounds + 1):
        for index, action in enumerate(actions):
            cluster.barrier()
            for repeat in range(burst):
                started = time.perf_counter()
                action()
                seconds[index, turn, repeat] = time.perf_counter() - started
    slowest: NDArray[np.float64] = np.max(cluster.all_gather(seconds), axis=0)
    # The first round compiles, and touches fresh memory.
    return 1000 * slowest[:, 1:].reshape(len(actions), rounds * burst)
