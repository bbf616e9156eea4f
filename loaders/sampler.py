"""Which samples a batch holds: a function of the seed, a counter and the storage layout.

The order comes from a hash, which unlike a generator no NumPy version changes.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

AUGMENTATION, _ORDER, _BLOCKS, _STRATA = range(4)
_ODD_CONSTANT = np.uint64(0x9E3779B97F4A7C15)
_STRETCH = 1 << 16
_FEISTEL_ROUNDS = 6


@dataclass(frozen=True, eq=False)
class Blocks:
    """Storage that reads in blocks, `window` of which fit in memory."""

    edges: Indices
    window: int


def hashed(*parts: int | NDArray[np.integer]) -> NDArray[np.uint64]:
    """SplitMix64's mixer, over parts that broadcast."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + (np.atleast_1d(part).astype(np.uint64) + np.uint64(1)) * _ODD_CONSTANT
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
        state ^= state >> np.uint64(31)
    return state


def uniform(*parts: int | NDArray[np.integer]) -> NDArray[np.float64]:
    return (hashed(*parts) >> np.uint64(11)) / 2.0**53


def shuffled(samples: int, seed: int, epoch: int, start: int, stop: int) -> Indices:
    """Part of a full shuffle, in memory that does not grow with the data."""
    first, last = start // _STRETCH, (stop - 1) // _STRETCH
    stretches = [_stretch(samples, seed, epoch, number) for number in range(first, last + 1)]
    whole = stretches[0] if first == last else np.concatenate(stretches)
    return whole[start - first * _STRETCH : stop - first * _STRETCH]


@functools.lru_cache(maxsize=2)
def _stretch(samples: int, seed: int, epoch: int, number: int) -> Indices:
    if samples <= _STRETCH:
        return np.argsort(hashed(seed, _ORDER, epoch, np.arange(samples)))
    # A Feistel network permutes the next power of four; what lands outside goes round again.
    half = np.uint64(((samples - 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = np.arange(number * _STRETCH, min((number + 1) * _STRETCH, samples), dtype=np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (hashed(seed, _ORDER, epoch, turn, right) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= samples]
    return values.astype(np.int64)


@functools.lru_cache(maxsize=1)
def block_shuffled(blocks: Blocks, seed: int, epoch: int) -> Indices:
    """Blocks enter a sliding window one at a time, and their samples scatter over it.

    Any window has a block from each part of the file, so data sorted by class is well mixed.
    """
    count, window = len(blocks.edges) - 1, blocks.window
    strata = np.arange(count) * window // count
    sizes = np.bincount(strata)
    turns = np.empty(count)
    within = np.lexsort((hashed(seed, _BLOCKS, epoch, np.arange(count)), strata))
    turns[within] = np.arange(count) - (np.cumsum(sizes) - sizes)[strata]
    moments = (turns + uniform(seed, _STRATA, epoch, strata)) / sizes[strata]
    places = np.argsort(np.argsort(moments)) + 0.5

    keys = np.repeat(places, np.diff(blocks.edges))
    keys += window * (uniform(seed, _ORDER, epoch, np.arange(len(keys))) - 0.5)
    # Folded back at both ends, or an epoch would begin and end on a single block.
    return np.argsort(count - np.abs(count - np.abs(keys)), kind="stable")


@dataclass(frozen=True)
class Sampler:
    """Training drops each epoch's last, partial batch; validation pads it."""

    samples: int
    batch_size: int  # global
    seed: int
    rank: int
    ranks: int
    train: bool
    blocks: Blocks | None = None
    micro_batches: int = 1  # that a rank's batch must divide into

    @property
    def local_size(self) -> int:
        """With any padding, where the batch does not divide among the ranks."""
        return -(-self.batch_size // (self.ranks * self.micro_batches)) * self.micro_batches

    def first_of(self, rank: Any) -> Any:
        """The place in the global batch of that rank's first sample."""
        return (
            rank * (self.batch_size // self.ranks)
            + rank * (self.batch_size % self.ranks) // self.ranks
        )

    def count_of(self, rank: Any) -> Any:
        return self.first_of(rank + 1) - self.first_of(rank)

    @property
    def batches(self) -> int:
        """In one epoch."""
        whole, rest = divmod(self.samples, self.batch_size)
        return whole + bool(rest and not self.train)

    def place(self, counter: int) -> tuple[int, int]:
        """The epoch, and the position in it of this rank's first sample."""
        epoch, batch = divmod(counter, self.batches)
        return epoch, batch * self.batch_size + self.first_of(self.rank)

    def indices(self, counter: int) -> Indices:
        epoch, start = self.place(counter)
        stop = start + self.count_of(self.rank)
        if not self.train:
            return np.minimum(np.arange(start, stop), self.samples - 1)
        if (order := self.block_order(epoch)) is not None:
            own = order[start:stop]
        else:
            own = shuffled(self.samples, self.seed, epoch, start, stop)
        return own if len(own) == self.local_size else np.resize(own, self.local_size)

    def block_order(self, epoch: int) -> Indices | None:
        return block_shuffled(self.blocks, self.seed, epoch) if self.blocks else None

    def real(self, counter: int) -> NDArray[np.bool_]:
        """Which of a validation batch's samples are not padding."""
        return self.place(counter)[1] + np.arange(self.local_size) < self.samples
