"""Which samples a batch holds: a function of the seed, a counter and the storage layout.

The order comes from a hash, which unlike a generator no NumPy version changes.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

AUGMENTATION, _ORDER, _BLOCKS, _STRATA = range(4)
_ODD_CONSTANT = np.uint64(0x9E3779B97F4A7C15)
_STRETCH = 1 << 16
_FEISTEL_ROUNDS = 6
_GOLDEN_RATIO = 0.6180339887498949
_MOST_LANES, _USUAL_LANES = 64, 8


@dataclass(frozen=True, eq=False)
class Blocks:
    """Storage that reads in blocks, `window` of which fit in memory."""

    edges: Indices
    window: int
    in_lanes: bool = True  # Runs that format version 1 started keep its single stream.


def hashed(*parts: int | NDArray[np.integer]) -> NDArray[np.uint64]:
    """SplitMix64's mixer, over parts that broadcast."""
    return _mixed(np.zeros(1, np.uint64), *parts)


def _mixed(state: NDArray[np.uint64], *parts: int | NDArray[np.integer]) -> NDArray[np.uint64]:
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
    places = np.arange(number * _STRETCH, min((number + 1) * _STRETCH, samples))
    return _permuted(places, samples, seed, _ORDER, epoch)


def _permuted(places: Indices, counts: int | Indices, *key: int | Indices) -> Indices:
    """Where a shuffle of `counts` things sends each place. All the arguments broadcast."""
    # A Feistel network permutes the next power of four; what lands outside goes round again.
    values = places.astype(np.uint64)
    limits = np.broadcast_to(counts, values.shape).astype(np.uint64)
    halves = ((np.frexp(limits - np.uint64(1))[1] + 1) // 2).astype(np.uint64)
    keys = np.broadcast_to(hashed(*key), values.shape)
    outside = np.arange(len(values))
    while len(outside):
        half, own_keys = halves[outside], keys[outside]
        mask = (np.uint64(1) << half) - np.uint64(1)
        left, right = values[outside] >> half, values[outside] & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_mixed(own_keys, turn, right) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= limits[outside]]
    return values.astype(np.int64)


class _Lanes:
    """An epoch's order, in which each range of places in the global batch has its own blocks.

    So a rank unpacks only the blocks of the lanes that its part of the batch lies in. The blocks
    are put in a row, which is cut into a stretch for each lane. A span is a block, or the part of
    one on one side of a cut. A lane goes through its stretch in rounds, one for each span, and
    each round mixes an equal share of that span and of its neighbours.
    """

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int) -> None:
        self._edges, self._seed, self._epoch = blocks.edges, seed, epoch
        self._batches = int(blocks.edges[-1]) // batch_size
        # A lane mixes five blocks or more, unless that would leave few lanes; then three.
        lanes = max(blocks.window // 5, min(blocks.window // 3, _USUAL_LANES)) or blocks.window
        lanes = 1 << (min(lanes, batch_size, _MOST_LANES).bit_length() - 1)
        self._reach = (min(blocks.window // lanes, 31) - 1) // 2
        self._firsts = np.arange(lanes + 1) * batch_size // lanes

        row = self._row_of_blocks()
        block_starts = np.concatenate([[0], np.cumsum(np.diff(blocks.edges)[row])])
        cuts = self._firsts * self._batches
        span_edges = np.union1d(block_starts[block_starts < cuts[-1]], cuts)
        slots = np.searchsorted(block_starts, span_edges[:-1], "right") - 1
        self._blocks, self._lengths = row[slots], np.diff(span_edges)
        self._skipped = span_edges[:-1] - block_starts[slots]
        self._lane_edges = np.searchsorted(span_edges, cuts)

        rounds = np.arange(len(slots))
        sizes = sum(stop - start for _, start, stop in self._shares(rounds))
        self._round_edges = np.concatenate([[0], np.cumsum(sizes)])
        self._ahead: tuple[tuple[int, int, int], Indices] | None = None

    def indices(self, batch: int, start: int, stop: int) -> Indices:
        """The samples at those places of a global batch."""
        # Many batches are worked out at once, since each pass over an array has a fixed cost.
        together = max(_STRETCH // 4 // max(stop - start, 1), 1)
        first = batch - batch % together
        if not self._ahead or self._ahead[0] != (first, start, stop):
            batches = np.arange(first, min(first + together, self._batches))
            positions = self._positions(batches[:, None], np.arange(start, stop))
            samples = self._samples(positions.ravel()).reshape(positions.shape)
            self._ahead = (first, start, stop), samples
        own: Indices = self._ahead[1][batch - first]
        return own

    def open_blocks(self, batch: int, start: int, stop: int) -> Indices:
        """The blocks that those places are working through."""
        rounds = np.unique(self._round_at(self._positions(batch, np.arange(start, stop))))
        first, last = (x[:, None] for x in self._lane_around(rounds))
        near = rounds[:, None] + np.arange(-self._reach, self._reach + 1)
        return np.unique(self._blocks[np.clip(near, first, last - 1)])

    def _row_of_blocks(self) -> Indices:
        """At any time the lanes are spaced evenly over the file, and each one leaps about in it.

        So data that is sorted by class is mixed, in the global batch and in each lane.
        """
        count, lanes = len(self._edges) - 1, len(self._firsts) - 1
        slots, lane_edges = np.arange(count), self._firsts * count // self._firsts[-1]
        lane = np.searchsorted(lane_edges, slots, "right") - 1
        turn = np.where(lane % 2, lane_edges[lane + 1] - 1 - slots, slots - lane_edges[lane])
        blur = uniform(self._seed, _BLOCKS, self._epoch, slots) / (lanes * (2 * self._reach + 1))
        spots = uniform(self._seed, _STRATA, self._epoch) + lane / lanes + turn * _GOLDEN_RATIO
        return np.argsort(np.argsort((spots + blur) % 1, kind="stable"))

    def _positions(self, batch: int | Indices, places: Indices) -> Indices:
        """In the rounds of all lanes, laid end to end."""
        lane = np.searchsorted(self._firsts, places, "right") - 1
        first, last = self._firsts[lane], self._firsts[lane + 1]
        taken = batch * (last - first) + places - first
        # Every other lane runs backwards, so that two which share a block need it at one time.
        return np.where(lane % 2, last * self._batches - 1 - taken, first * self._batches + taken)

    def _round_at(self, positions: Indices) -> Indices:
        return np.searchsorted(self._round_edges, positions, "right") - 1

    def _lane_around(self, rounds: Indices) -> tuple[Indices, Indices]:
        lane = np.searchsorted(self._lane_edges, rounds, "right") - 1
        return self._lane_edges[lane], self._lane_edges[lane + 1]

    def _shares(self, rounds: Indices) -> Iterator[tuple[Indices, Indices, Indices]]:
        """Each span that the rounds draw on, with the start and the stop of their share of it."""
        first, last = self._lane_around(rounds)
        count, shares = last - first, 2 * self._reach + 1
        for offset in range(-self._reach, self._reach + 1):
            # Folded back at both ends, or an epoch would begin and end on a single block.
            place = (rounds - first + offset) % (2 * count)
            span = first + np.where(place < count, place, 2 * count - 1 - place)
            share = self._reach + np.where(place < count, offset, -offset)
            length = self._lengths[span]
            yield span, length * share // shares, length * (share + 1) // shares

    def _samples(self, positions: Indices) -> Indices:
        seed, epoch, rounds = self._seed, self._epoch, self._round_at(positions)
        first, last = self._round_edges[rounds], self._round_edges[rounds + 1]
        rest = _permuted(positions - first, last - first, seed, _ORDER, epoch, rounds)
        blocks, places = np.empty_like(rest), np.empty_like(rest)
        for span, start, stop in self._shares(rounds):
            here = (rest >= 0) & (rest < stop - start)
            blocks[here] = self._blocks[span[here]]
            places[here] = (self._skipped[span] + start + rest)[here]
            rest -= stop - start
        first, last = self._edges[blocks], self._edges[blocks + 1]
        return first + _permuted(places, last - first, seed, _BLOCKS, epoch, blocks)


class _SingleStream:
    """Format version 1's order: blocks enter one sliding window, and samples scatter over it."""

    def __init__(self, blocks: Blocks, batch_size: int, seed: int, epoch: int) -> None:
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
        self._order = np.argsort(count - np.abs(count - np.abs(keys)), kind="stable")
        self._batch_size = batch_size
        batches = np.empty_like(self._order)
        batches[self._order] = np.arange(len(batches)) // batch_size
        self._first_use = np.minimum.reduceat(batches, blocks.edges[:-1])
        self._last_use = np.maximum.reduceat(batches, blocks.edges[:-1])

    def indices(self, batch: int, start: int, stop: int) -> Indices:
        return self._order[batch * self._batch_size :][start:stop]

    def open_blocks(self, batch: int, start: int, stop: int) -> Indices:
        return np.flatnonzero((self._first_use <= batch) & (batch <= self._last_use))


@functools.lru_cache(maxsize=1)
def _block_order(blocks: Blocks, batch_size: int, seed: int, epoch: int) -> _Lanes | _SingleStream:
    return (_Lanes if blocks.in_lanes else _SingleStream)(blocks, batch_size, seed, epoch)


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
        if self.blocks:
            order = _block_order(self.blocks, self.batch_size, self.seed, epoch)
            own = order.indices(counter % self.batches, *self._own_places)
        else:
            own = shuffled(self.samples, self.seed, epoch, start, stop)
        return own if len(own) == self.local_size else np.resize(own, self.local_size)

    def open_rows(self, counter: int) -> tuple[Indices, Indices]:
        """The starts and stops, in order, of the blocks that this rank should have in memory."""
        assert self.blocks
        epoch, batch = divmod(counter, self.batches)
        order = _block_order(self.blocks, self.batch_size, self.seed, epoch)
        numbers = order.open_blocks(batch, *self._own_places)
        return self.blocks.edges[numbers], self.blocks.edges[numbers + 1]

    @property
    def _own_places(self) -> tuple[int, int]:
        return self.first_of(self.rank), self.first_of(self.rank + 1)

    def real(self, counter: int) -> NDArray[np.bool_]:
        """Which of a validation batch's samples are not padding."""
        return self.place(counter)[1] + np.arange(self.local_size) < self.samples
