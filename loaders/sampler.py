"""Which samples a batch holds: a function of the seed, a counter and the storage layout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bspmpi.loaders.shuffling import Blocks, Indices, block_shuffled, shuffled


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
    pieces: int = 1  # that a rank's batch must divide into

    @property
    def local_size(self) -> int:
        """With any padding, where the batch does not divide among the ranks."""
        return -(-self.batch_size // (self.ranks * self.pieces)) * self.pieces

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
