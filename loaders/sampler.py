"""Which samples a batch holds, and their random numbers: functions of the seed and a counter."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ORDER, _AUGMENTATION = 0, 1
_ODD_CONSTANT = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Sampler:
    """Training drops each epoch's last, partial batch; validation pads it."""

    samples: int
    batch_size: int  # global
    seed: int
    rank: int
    ranks: int
    train: bool

    @property
    def local_size(self) -> int:
        return self.batch_size // self.ranks

    @property
    def batches(self) -> int:
        """In one epoch."""
        whole, rest = divmod(self.samples, self.batch_size)
        return whole + bool(rest and not self.train)

    def indices(self, counter: int) -> Indices:
        if not self.train:
            return self._positions(counter) % self.samples
        epoch, batch = divmod(counter, self.batches)
        return _order(self.samples, self.seed, epoch)[self._positions(batch)]

    def real(self, counter: int) -> NDArray[np.bool_]:
        """Which of a validation batch's samples are not padding."""
        return self._positions(counter) < self.samples

    def uniform(self, counter: int, indices: Indices, count: int) -> NDArray[np.float64]:
        """Numbers in [0, 1) for each sample, which hang on the sample and epoch, not the rank."""
        keys = (self.seed, _AUGMENTATION, counter // self.batches)
        return (_hash(*keys, indices[:, None], np.arange(count)) >> np.uint64(11)) / 2.0**53

    def _positions(self, batch: int) -> Indices:
        first = batch * self.batch_size + self.rank * self.local_size
        return np.arange(first, first + self.local_size)


@functools.lru_cache(maxsize=1)
def _order(samples: int, seed: int, epoch: int) -> Indices:
    return np.argsort(_hash(seed, _ORDER, epoch, np.arange(samples)))


def _hash(*parts: int | Indices) -> NDArray[np.uint64]:
    """SplitMix64's mixer. Unlike NumPy's generators, it cannot change between versions."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + (np.atleast_1d(part).astype(np.uint64) + np.uint64(1)) * _ODD_CONSTANT
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
        state ^= state >> np.uint64(31)
    return state
